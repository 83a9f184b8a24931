package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// causeWait is how long the far end gets to say why the tunnel is ending.
const causeWait = time.Second

// Tunnel is a port-forward as a net.Conn, with no goroutine or buffer of its own. It suits a user such as gRPC, which
// has one reader that is always waiting, and one writer. Only Read answers pings and reports failures, and a deadline
// that passes ruins the stream. [Tunnel.Timed] has none of these limits.
type Tunnel struct {
	net.Conn // the socket
	channel  podChannel
	remote   podAddr

	// Only the reading goroutine uses the fields below.
	piece io.Reader // nil between pieces
	cause error     // why the pod's bytes have ended
}

// Tunnel opens a port-forward, which the caller must close. ctx bounds only the dial. Tunnel takes over socket, which
// comes from [Dialer.Connect] or is nil. It asks first for the protocol that worked last, and for the other protocol if
// the first is turned down.
func (d *Dialer) Tunnel(ctx context.Context, pod types.NamespacedName, port int, socket *Socket) (*Tunnel, error) {
	to := podAddr{pod: pod, port: port}
	dial := func(useSPDY bool, socket *Socket) (*Tunnel, error) {
		a, open := d.attempt(to.target(), "WebSocket"), to.openWebSocket
		if useSPDY {
			a.protocol, open = "SPDY", to.openSPDY
		}
		a.use(socket)
		return try(ctx, a, open)
	}
	if err := to.validate(); err != nil {
		if socket != nil {
			_ = socket.Close()
		}
		return nil, err
	}
	spdyFirst := d.preferSPDY.Load()
	tunnel, err := dial(spdyFirst, socket)
	if firstErr := err; isDeclined(firstErr) {
		if tunnel, err = dial(!spdyFirst, nil); err == nil {
			d.preferSPDY.Store(!spdyFirst)
		} else if isDeclined(err) {
			err = bothDeclined(firstErr, err)
		}
	}
	if err != nil {
		return nil, d.explain(ctx, to.target(), err)
	}
	return tunnel, nil
}

// await blocks until there is a piece to read, or returns why none will come. A piece is the pod's bytes from one
// WebSocket message or SPDY frame.
func (c *Tunnel) await() error {
	if c.piece == nil && c.cause == nil {
		piece, err := c.channel.next()
		c.piece = piece
		if err != nil {
			c.end(err)
		}
	}
	return c.cause
}

func (c *Tunnel) end(cause error) {
	c.cause = cause
	if cause != io.EOF { //nolint:errorlint // Only the bare value is an orderly end.
		c.cause = c.remote.target().failure(cause)
	}
	_ = c.Close()
	c.channel.awaitPongs()
}

func (c *Tunnel) Read(p []byte) (n int, err error) {
	for n == 0 && len(p) > 0 {
		if err := c.await(); err != nil {
			return 0, err
		}
		n = c.readPiece(p)
	}
	return n, nil
}

// readPiece reads from the current piece. If that fails, the next await returns the error.
func (c *Tunnel) readPiece(p []byte) int {
	n, err := c.piece.Read(p)
	if err != nil {
		c.piece = nil
	}
	if err != nil && !errors.Is(err, io.EOF) {
		c.end(err)
	}
	return n
}

// Write never returns an error. After a failed send, Read gets causeWait to receive the far end's explanation, and then
// reports the failure.
func (c *Tunnel) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, chunkSize) {
		if c.channel.send(chunk) != nil {
			_ = c.SetReadDeadline(time.Now().Add(causeWait))
			break
		}
	}
	return len(p), nil
}

// RemoteAddr is the pod and its port.
func (c *Tunnel) RemoteAddr() net.Addr { return c.remote }

// ErrRefused matches a far end's report that nothing listens on the pod's port.
var ErrRefused = errors.New("nothing listens on the pod's port")

// farEndError is what the container runtime sent on the error channel.
type farEndError string

func newFarEndError(text []byte) farEndError { return farEndError(excerpt(text)) }

func (e farEndError) Error() string { return string(e) }

func (e farEndError) Is(target error) bool {
	text := strings.ToLower(string(e))
	return target == ErrRefused &&
		(strings.Contains(text, "connection refused") || strings.Contains(text, "actively refused")) // The second is Windows.
}

// podChannel carries a tunnel's bytes. All its methods block until they are done or
// the socket is closed.
type podChannel interface {
	// next returns the next piece of the pod's bytes. Call it only when the previous piece is used up. Its error says
	// why the bytes have ended: io.EOF, a farEndError, or the socket's error.
	next() (io.Reader, error)
	// send sends at most chunkSize bytes. Calls must not overlap.
	send(p []byte) error
	// ping sends a ping. The method next discards the far end's answer.
	ping() error
	// awaitPongs returns when no answer to a ping is being sent. Call it after next has failed.
	awaitPongs()
}

// podAddr is the far end of a tunnel.
type podAddr struct {
	pod  types.NamespacedName
	port int
}

const network = "portforward"

func (podAddr) Network() string { return network }

func (a podAddr) String() string { return a.pod.String() + ":" + strconv.Itoa(a.port) }

func (a podAddr) target() target {
	return target{pod: a.pod, subresource: "portforward", what: "port-forward to " + a.String()}
}

func (a podAddr) validate() error {
	if err := checkPod(a.pod); err != nil {
		return fmt.Errorf("portforward: %w", err)
	}
	if a.port < 1 || a.port > math.MaxUint16 {
		return fmt.Errorf("portforward: invalid port %d: it must be from 1 to 65535", a.port)
	}
	return nil
}
