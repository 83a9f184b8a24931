package standin

import (
	"bytes"
	"net"
	"sync"
	"time"
)

// link is the server's end of a connection over a long distance. It delays what
// the server writes by a whole round trip, which a client cannot tell from half
// of one each way, and which needs no goroutine while nothing is on its way.
type link struct {
	net.Conn
	cluster *Cluster
	// connected is when TCP's own round trip is over. Nothing is read before.
	connected time.Time

	mu    sync.Mutex
	queue []packet
	// sending is set from when a packet is queued until the queue has been sent.
	sending, closed bool
}

// packet has no data if it stands for the end of the connection.
type packet struct {
	due  time.Time
	data []byte
}

func newLink(socket net.Conn, c *Cluster) *link {
	return &link{Conn: socket, cluster: c, connected: time.Now().Add(c.fleet.delay())}
}

func (l *link) Read(p []byte) (int, error) {
	time.Sleep(time.Until(l.connected))
	for {
		if n, err := l.Conn.Read(p); err != nil || !l.cluster.silent.Load() {
			return n, err
		}
	}
}

func (l *link) Write(p []byte) (int, error) {
	if len(p) == 0 || l.cluster.silent.Load() {
		return len(p), nil
	}
	queued, err := l.enqueue(p)
	if err != nil {
		return 0, err
	}
	if !queued {
		return l.Conn.Write(p)
	}
	return len(p), nil
}

// Close takes effect after all that was written.
func (l *link) Close() error {
	queued, err := l.enqueue(nil)
	if err == nil && !queued {
		l.cluster.drop(l)
	}
	return err
}

// enqueue reports false if there is no delay, and nothing to wait behind.
func (l *link) enqueue(data []byte) (bool, error) {
	delay := l.cluster.fleet.delay()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false, net.ErrClosed
	}
	l.closed = data == nil
	if delay == 0 && !l.sending {
		return false, nil
	}
	l.queue = append(l.queue, packet{time.Now().Add(delay), bytes.Clone(data)})
	if !l.sending {
		l.sending = true
		time.AfterFunc(delay, l.send)
	}
	return true, nil
}

// send writes each packet when it is due, until the queue is empty.
func (l *link) send() {
	for p, ok := l.next(); ok; p, ok = l.next() {
		time.Sleep(time.Until(p.due))
		if p.data == nil {
			l.cluster.drop(l)
		} else {
			_, _ = l.Conn.Write(p.data) // The reader notices a broken socket.
		}
	}
}

func (l *link) next() (packet, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) == 0 {
		l.queue, l.sending = nil, false
		return packet{}, false
	}
	p := l.queue[0]
	l.queue = l.queue[1:]
	return p, true
}

// SetWriteDeadline does nothing: it would hit what has been written already.
func (*link) SetWriteDeadline(time.Time) error { return nil }

func (l *link) SetDeadline(t time.Time) error { return l.SetReadDeadline(t) }
