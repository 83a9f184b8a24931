package cluster

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Connection is an open connection and the count of its users.
type Connection struct {
	// Exactly one of API and Etcd is set, and transport holds the same value.
	API       *apiconn.Conn
	Etcd      *etcdconn.Conn
	transport transport
	// headStart is nil unless this is an API connection whose head start is still under way.
	headStart atomic.Pointer[headStart]

	// life is the span of the dial's job. The connection closes when life ends.
	life    span
	serving context.Context
	retire  context.CancelFunc
	// users counts the calls on the connection, plus one for the machine until it drains the connection.
	users   atomic.Int32
	latency latency
}

type transport interface {
	Usable() context.Context
	LastRead() time.Time
	Close()
}

// adopt hands the machine a connection that a dial has opened. It reports false if the dial has been cancelled, and the
// caller must then close the connection.
func (c *Cluster) adopt(link state.ID, conn *Connection, result state.Dialled) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	j := c.jobs[result.ID]
	if j == nil {
		return false
	}
	j.conn, conn.life = conn, j.span
	if conn.Etcd != nil {
		c.noteMemberDialled(j)
		c.circuit(link).certificate = conn.Etcd.Certificate()
	}
	conn.serving, conn.retire = context.WithCancel(conn.transport.Usable())
	conn.users.Store(1)

	// These callbacks may fire at once. They need the mutex, which is held here, so the machine still gets the dial's
	// result before it gets Lost or Drained.
	c.whenEnded(conn.serving, func() { c.Send(state.Lost{ID: result.ID}) })
	c.whenEnded(conn.life.ctx, func() {
		conn.transport.Close()
		c.finish(result.ID, state.Drained{ID: result.ID})
	})
	c.step(result)
	return true
}

// whenEnded runs f when ctx has ended. ctx must end no later than the cluster, because Wait waits for f.
func (c *Cluster) whenEnded(ctx context.Context, f func()) {
	c.running.Add(1)
	context.AfterFunc(ctx, func() {
		defer c.running.Done()
		f()
	})
}

// Life returns a context that ends when the connection is closed.
func (conn *Connection) Life() context.Context { return conn.life.ctx }

// Serving returns a context that ends when the connection takes no more calls. A stream that can resume on another
// connection should then end.
func (conn *Connection) Serving() context.Context { return conn.serving }

// Superseded reports whether the connection takes no more calls.
func (conn *Connection) Superseded() bool { return conn.serving.Err() != nil }

// borrow counts one more user of the connection, who must later call giveBack. It counts nothing and reports false if
// the connection takes no more calls.
func (conn *Connection) borrow() bool {
	conn.users.Add(1)
	// The count is raised before this check, and drain marks the connection as superseded before it lowers the count.
	// So if the check passes, the count cannot reach zero and close the connection under this borrower.
	if conn.Superseded() {
		conn.giveBack()
		return false
	}
	return true
}

// borrowIfOpen is like borrow, but reports false only if the connection has closed. If a draining connection loses its
// last user at this very moment, the connection closes anyway, and the new call fails.
func (conn *Connection) borrowIfOpen() bool {
	if conn.life.ctx.Err() != nil {
		return false
	}
	conn.users.Add(1)
	return true
}

func (conn *Connection) giveBack() {
	left := conn.users.Add(-1)
	if left == 0 {
		conn.life.end(nil)
	}
}

// drain stops new calls on the connection, which closes when its last call has ended.
func (conn *Connection) drain() {
	conn.retire()
	conn.giveBack()
}

// latency is a moving average of how long an operation takes. The zero value is ready.
type latency struct {
	average atomic.Int64
	latest  task.Stamp
}

func (l *latency) recent() time.Duration {
	return rules.RecentLatency(time.Duration(l.average.Load()), time.Since(l.latest.Time()))
}

// note adds a sample to the average. It takes no lock, so one of two concurrent samples may be lost.
func (l *latency) note(took time.Duration) {
	l.average.Store(int64(rules.NextLatency(l.recent(), took)))
	l.latest.Touch()
}

// Took notes how long a caller's API request was under way.
func (conn *Connection) Took(d time.Duration) { conn.latency.note(d) }
