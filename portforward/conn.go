package portforward

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

const (
	chunkSize = upgrade.ChunkSize
	// causeWait is how long the far end gets to say why the tunnel is ending.
	causeWait = time.Second
)

// chunks lends buffers for as long as bytes are in flight, so that an idle
// tunnel holds none.
var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// conn is a stream as a net.Conn.
//
// A timeout in the middle of a frame would ruin the stream, so deadlines never
// reach the socket. Instead one goroutine receives for the life of the tunnel,
// another lives for each send, and a deadline only ends the wait for them.
type conn struct {
	stream        stream
	local, remote net.Addr
	closeSocket   func() error

	readDeadline, writeDeadline deadline

	// The receiver offers bytes on offered, and Read answers on taken with how
	// many it copied.
	offered chan []byte
	taken   chan int

	// writeMu keeps the chunks of one Write together.
	writeMu sync.Mutex
	// sent holds the result of the last send, and is empty during one.
	sent chan error

	ended chan struct{} // Closed when the receiver has stopped.
	cause error         // Why it stopped. Set before ended is closed.

	closeOnce sync.Once
	closed    chan struct{}
}

func newConn(socket net.Conn, s stream, to podAddr) *conn {
	c := &conn{
		stream:      s,
		local:       socket.LocalAddr(),
		remote:      to,
		closeSocket: sync.OnceValue(socket.Close),
		offered:     make(chan []byte),
		taken:       make(chan int),
		sent:        make(chan error, 1),
		ended:       make(chan struct{}),
		closed:      make(chan struct{}),
	}
	c.sent <- nil
	go func() {
		c.cause = s.receive((*inbox)(c))
		if c.cause != io.EOF { //nolint:errorlint // Only the bare value is an orderly end.
			c.cause = to.target().Failure(c.cause)
		}
		_ = c.closeSocket()
		s.Wait()
		close(c.ended)
	}()
	return c
}

// inbox is the receiver's side of a conn.
type inbox conn

// Write blocks until Read has taken all of p.
func (in *inbox) Write(p []byte) (int, error) {
	n := 0
	for n < len(p) {
		select {
		case in.offered <- p[n:]:
			n += <-in.taken
		case <-in.closed:
			return n, net.ErrClosed
		}
	}
	return n, nil
}

func (c *conn) Read(p []byte) (int, error) {
	timeout := c.readDeadline.passed()
	if err := c.interrupted("read", timeout); err != nil || len(p) == 0 {
		return 0, err
	}
	select {
	case data := <-c.offered:
		n := copy(p, data)
		c.taken <- n
		return n, nil
	case <-c.ended:
	case <-c.closed:
	case <-timeout:
	}
	if err := c.interrupted("read", timeout); err != nil {
		return 0, err
	}
	return 0, c.cause
}

// Write returns once the socket has taken p. After a timeout the count includes
// the chunk in flight, which is still delivered.
func (c *conn) Write(p []byte) (int, error) {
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
			err := c.stream.send(chunk[:size])
			chunks.Put(chunk)
			c.sent <- err
		}()
	}
}

// explain replaces the error of a send with the reason why the tunnel ended,
// which may still be on its way through the receiver.
func (c *conn) explain(sendErr error, timeout <-chan struct{}) error {
	if sendErr == nil {
		return nil
	}
	select {
	case <-c.ended:
	case <-c.closed:
	case <-timeout:
	case <-time.After(causeWait): // The receiver is stuck behind unread bytes.
	}
	switch {
	case isClosed(c.closed):
		return c.opError("write", net.ErrClosed)
	case !isClosed(c.ended):
		return c.opError("write", sendErr)
	case c.cause == io.EOF: //nolint:errorlint // Only the bare value is an orderly end.
		return c.opError("write", errPodClosed)
	default:
		return c.cause
	}
}

var errPodClosed = errors.New("the pod closed the connection")

// interrupted returns an error if the conn is closed or the deadline has passed.
func (c *conn) interrupted(op string, timeout <-chan struct{}) error {
	switch {
	case isClosed(c.closed):
		return c.opError(op, net.ErrClosed)
	case isClosed(timeout):
		return c.opError(op, os.ErrDeadlineExceeded)
	default:
		return nil
	}
}

func (c *conn) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: c.remote, Err: err}
}

// Close closes the socket underneath TLS and sends no farewell, which a stuck
// peer could block. It waits for the conn's goroutines, and may be repeated.
func (c *conn) Close() error {
	c.closeOnce.Do(func() {
		close(c.closed)
		_ = c.closeSocket()
		<-c.ended
		<-c.sent
		c.sent <- net.ErrClosed
		c.readDeadline.set(time.Time{})
		c.writeDeadline.set(time.Time{})
	})
	return c.closeSocket()
}

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }

func (c *conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadline(&c.readDeadline, t) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.writeDeadline, t) }

func (c *conn) setDeadline(d *deadline, t time.Time) error {
	if isClosed(c.closed) {
		return c.opError("set", net.ErrClosed)
	}
	d.set(t)
	return nil
}
