package stream

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// chunks lends buffers for as long as bytes are in flight, so that an idle
// tunnel holds none.
var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// timed is a tunnel that keeps all the promises of a net.Conn.
//
// A timeout in the middle of a frame would ruin the stream, so deadlines never reach the socket. Instead one goroutine,
// the receiver, reads for the life of the tunnel, and each send has a goroutine of its own. A deadline only ends the
// caller's wait for those goroutines.
type timed struct {
	tunnel *Tunnel

	// received is the reading end of a pipe, into which the receiver writes the pod's bytes. The pipe implements the
	// deadline of Read.
	received      net.Conn
	writeDeadline deadline

	// writeMu keeps the chunks of one Write together.
	writeMu sync.Mutex
	// sent holds the result of the last send, and is empty while a send is under way.
	sent chan error

	// pinger calls ping while the receiver is awaiting the pod's bytes.
	pinger   *time.Timer
	awaiting atomic.Bool

	ended chan struct{} // Closed when the receiver has stopped, and tunnel.cause says why.

	closeOnce sync.Once
	closed    chan struct{}
}

// Timed takes the tunnel over, and returns it as a connection that stays usable after a deadline has passed. The
// connection sends and answers pings by itself, and may be used by any goroutine.
func (c *Tunnel) Timed() net.Conn {
	received, receiver := net.Pipe()
	t := &timed{tunnel: c, received: received, sent: make(chan error, 1), ended: make(chan struct{}), closed: make(chan struct{})}
	t.sent <- nil
	t.pinger = time.AfterFunc(task.Never, t.ping)
	go t.receive(receiver)
	return t
}

func (c *timed) receive(into net.Conn) {
	defer close(c.ended)
	for c.awaitWithPings() == nil {
		chunk := chunks.Get().(*[chunkSize]byte)
		if n := c.tunnel.readPiece(chunk[:]); n > 0 {
			if _, err := into.Write(chunk[:n]); err != nil {
				c.tunnel.end(net.ErrClosed)
			}
		}
		chunks.Put(chunk)
	}
	_ = into.Close()
}

// pingInterval is how long a tunnel is quiet before each ping. The pings keep a load balancer from closing it as idle.
const pingInterval = 5 * time.Second

// awaitWithPings waits for the pod's bytes, and pings meanwhile. Pings are sent only during this wait, and never while
// received bytes are unread. If the far end has already closed its socket, it answers a ping with a TCP reset, and the
// reset would discard the unread bytes.
func (c *timed) awaitWithPings() error {
	c.awaiting.Store(true)
	defer c.awaiting.Store(false)
	c.pinger.Reset(pingInterval)
	defer c.pinger.Stop()
	return c.tunnel.await()
}

func (c *timed) ping() {
	if !c.awaiting.Load() {
		return
	}
	c.pinger.Reset(pingInterval)
	select {
	case err := <-c.sent: // The ping counts as a send, so that Close waits for it.
		if err == nil {
			_ = c.tunnel.channel.ping() // A broken socket shows in the next read.
		}
		c.sent <- err
	default: // A send is under way, so the tunnel is not idle.
	}
}

func (c *timed) Read(p []byte) (int, error) {
	n, err := c.received.Read(p)
	switch {
	case err == nil:
		return n, nil
	case isClosed(c.closed):
		return n, c.opError("read", net.ErrClosed)
	case errors.Is(err, io.EOF):
		return n, c.tunnel.cause
	default:
		return n, c.opError("read", os.ErrDeadlineExceeded)
	}
}

// Write returns once the socket has taken p. After a timeout the count includes
// the chunk in flight, which is still delivered.
func (c *timed) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	timeout := c.writeDeadline.passed()
	if err := c.interrupted("write", timeout); err != nil {
		return 0, err
	}
	for n := 0; ; {
		select {
		case err := <-c.sent:
			if err != nil || n == len(p) {
				c.sent <- err
				return n, c.explain(err, timeout)
			}
		case <-c.closed:
			return n, c.interrupted("write", timeout)
		case <-timeout:
			return n, c.interrupted("write", timeout)
		}
		chunk := chunks.Get().(*[chunkSize]byte)
		size := copy(chunk[:], p[n:])
		n += size
		go func() {
			err := c.tunnel.channel.send(chunk[:size])
			chunks.Put(chunk)
			c.sent <- err
		}()
	}
}

// explain replaces the error of a failed send with the reason why the tunnel ended. The receiver may not have read that
// reason yet, so explain waits for it for up to causeWait.
func (c *timed) explain(sendErr error, timeout <-chan struct{}) error {
	if sendErr == nil {
		return nil
	}
	select {
	case <-c.ended:
	case <-c.closed:
	case <-timeout:
	case <-time.After(causeWait): // The receiver may be blocked on bytes that the caller has not read.
	}
	switch {
	case isClosed(c.closed):
		return c.opError("write", net.ErrClosed)
	case !isClosed(c.ended):
		return c.opError("write", sendErr)
	case c.tunnel.cause == io.EOF: //nolint:errorlint // Only the bare value is an orderly end.
		return c.opError("write", errPodClosed)
	default:
		return c.tunnel.cause
	}
}

var errPodClosed = errors.New("the pod closed the connection")

// interrupted returns an error if the conn is closed or the deadline has passed.
func (c *timed) interrupted(op string, timeout <-chan struct{}) error {
	switch {
	case isClosed(c.closed):
		return c.opError(op, net.ErrClosed)
	case isClosed(timeout):
		return c.opError(op, os.ErrDeadlineExceeded)
	default:
		return nil
	}
}

func (c *timed) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: c.tunnel.remote, Err: err}
}

// Close waits for the goroutines, and may be repeated.
func (c *timed) Close() error {
	c.closeOnce.Do(func() {
		close(c.closed)
		_ = c.received.Close()
		_ = c.tunnel.Close()
		<-c.ended
		<-c.sent
		c.sent <- net.ErrClosed
		c.writeDeadline.set(time.Time{})
	})
	return c.tunnel.Close()
}

func (c *timed) LocalAddr() net.Addr  { return c.tunnel.LocalAddr() }
func (c *timed) RemoteAddr() net.Addr { return c.tunnel.remote }

func (c *timed) SetDeadline(t time.Time) error {
	return cmp.Or(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *timed) SetReadDeadline(t time.Time) error {
	_ = c.received.SetReadDeadline(t) // This fails once the pod's bytes have ended, but then no Read can block.
	return c.interrupted("set", nil)
}

func (c *timed) SetWriteDeadline(t time.Time) error {
	c.writeDeadline.set(t)
	return c.interrupted("set", nil)
}

// deadline is a movable point in time that a select can wait for. The zero
// value never passes.
type deadline struct {
	mu     sync.Mutex
	timer  *time.Timer
	signal chan struct{}
}

// passed returns a channel that is closed when the deadline passes, even if
// the deadline is moved in the meantime.
func (d *deadline) passed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.signal == nil {
		d.signal = make(chan struct{})
	}
	return d.signal
}

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
	if d.signal == nil || isClosed(d.signal) {
		d.signal = make(chan struct{})
	}
	if t.IsZero() {
		return
	}
	wait := time.Until(t)
	if wait <= 0 {
		close(d.signal)
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.timer == timer { // Otherwise the deadline was moved just as the timer fired.
			close(d.signal)
		}
	})
	d.timer = timer
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
