package testutil

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A link is one connection through a Relay. Each direction has a reader that
// stamps chunks and a writer that delivers them when due, so latency pipelines.
type link struct {
	relay  *Relay
	client net.Conn
	target string
	setup  time.Duration
	// established is when TCP's handshake would be over. Nothing is sent earlier.
	established time.Time
	ctx         context.Context // ends when the link is cut
	cancel      context.CancelFunc
	hungUp      atomic.Bool

	frozen bool // guarded by relay.mu
}

// A chunk with no data marks the end of its direction.
type chunk struct {
	data []byte
	read time.Time
}

const chunksInFlight = 256

func (l *link) cut() {
	l.cancel()
	_ = l.client.Close()
}

func (l *link) run() {
	var readers sync.WaitGroup
	defer readers.Wait()
	defer l.cut()

	// Reading starts before the dial, to notice a client that gives up.
	requests := make(chan chunk, chunksInFlight)
	readers.Go(func() {
		l.read(l.client, requests)
		l.hungUp.Store(true)
	})
	if _, ok := l.thawed(); !ok || !sleep(l.ctx, l.setup) {
		return
	}
	server, err := new(net.Dialer).DialContext(l.ctx, "tcp", l.target)
	if err != nil {
		if tcp, ok := l.client.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		return
	}
	replies := make(chan chunk, chunksInFlight)
	readers.Go(func() { l.read(server, replies) })
	readers.Go(func() {
		<-l.ctx.Done()
		_ = server.Close()
	})

	var writers sync.WaitGroup
	writers.Go(func() { l.write(server, requests, false) })
	l.write(l.client, replies, true)
	writers.Wait()
}

func (l *link) read(from net.Conn, to chan<- chunk) {
	buf := make([]byte, 32<<10)
	for {
		// A TCP read yields data or an error, never both.
		n, err := from.Read(buf)
		select {
		case to <- chunk{data: bytes.Clone(buf[:n]), read: time.Now()}:
		case <-l.ctx.Done():
			return
		}
		if err != nil {
			return
		}
	}
}

func (l *link) write(to net.Conn, from <-chan chunk, reply bool) {
	for {
		var c chunk
		select {
		case c = <-from:
		case <-l.ctx.Done():
			return
		}
		if !l.deliver(to, c, reply) {
			if reply { // A server that takes no more may have last words, such as a TLS alert.
				l.cut()
			}
			return
		}
		if len(c.data) == 0 {
			closeWrite(to)
			return
		}
	}
}

// deliver reports whether the link is still whole.
func (l *link) deliver(to net.Conn, c chunk, reply bool) bool {
	f, ok := l.thawed()
	if !ok || !sleep(l.ctx, max(time.Until(c.read), time.Until(l.established))+f.delay) {
		return false
	}
	for data := c.data; len(data) > 0; {
		if f, ok = l.thawed(); !ok {
			return false
		}
		if reply && f.dropReplies {
			return true
		}
		n := len(data)
		if f.rate > 0 {
			n = min(n, max(f.rate/20, 1))
			sleep(l.ctx, time.Duration(n)*time.Second/time.Duration(f.rate))
		}
		if _, err := to.Write(data[:n]); err != nil {
			return false
		}
		data = data[n:]
	}
	return true
}

// thawed blocks while the link is frozen, and returns false if it was cut.
func (l *link) thawed() (faults, bool) {
	for {
		l.relay.mu.Lock()
		f, frozen, changed := l.relay.faults, l.frozen, l.relay.changed
		l.relay.mu.Unlock()
		if !frozen {
			return f, l.ctx.Err() == nil
		}
		select {
		case <-changed:
		case <-l.ctx.Done():
			return f, false
		}
	}
}

func closeWrite(conn net.Conn) {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
}
