package tunnel

import (
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

const (
	chunkSize = upgrade.ChunkSize
	// causeWait is how long the far end gets to say why the tunnel is ending.
	causeWait = time.Second
)

// Conn is a tunnel as a net.Conn, with no goroutine or buffer of its own. It suits
// a user such as gRPC, who has one reader that always waits, and one writer. Only
// Read answers pings and reports failures, and a deadline that passes ruins the
// stream. [Conn.Timed] has none of these limits.
type Conn struct {
	net.Conn // the socket
	stream   stream
	remote   podAddr
	close    func() error

	// The reader's own.
	piece io.Reader // nil between pieces
	cause error     // why the pod's bytes have ended
}

func newConn(socket net.Conn, s stream, to podAddr) *Conn {
	return &Conn{Conn: socket, stream: s, remote: to, close: sync.OnceValue(socket.Close)}
}

// await blocks until there is a piece to read, or returns why none will come.
func (c *Conn) await() error {
	if c.piece == nil && c.cause == nil {
		piece, err := c.stream.next()
		c.piece = piece
		if err != nil {
			c.end(err)
		}
	}
	return c.cause
}

func (c *Conn) end(cause error) {
	c.cause = cause
	if cause != io.EOF { //nolint:errorlint // Only the bare value is an orderly end.
		c.cause = c.remote.target().Failure(cause)
	}
	_ = c.close()
	c.stream.Wait()
}

func (c *Conn) Read(p []byte) (n int, err error) {
	for n == 0 && len(p) > 0 {
		if err := c.await(); err != nil {
			return 0, err
		}
		n = c.readPiece(p)
	}
	return n, nil
}

// readPiece leaves a failure to the next await.
func (c *Conn) readPiece(p []byte) int {
	n, err := c.piece.Read(p)
	if err != nil {
		c.piece = nil
	}
	if err != nil && !errors.Is(err, io.EOF) {
		c.end(err)
	}
	return n
}

// Write leaves a failure to Read, which may have the far end's own words for it.
func (c *Conn) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, chunkSize) {
		if c.stream.send(chunk) != nil {
			_ = c.SetReadDeadline(time.Now().Add(causeWait))
			break
		}
	}
	return len(p), nil
}

// Close closes the socket underneath TLS and sends no farewell, which a stuck
// peer could block. It may be repeated.
func (c *Conn) Close() error { return c.close() }

// RemoteAddr is the pod and its port.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }
