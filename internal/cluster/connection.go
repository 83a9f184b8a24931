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
	// One of these is set, and transport is the same.
	API       *apiconn.Conn
	Etcd      *etcdconn.Conn
	transport transport
	// headStart is nil unless an API server's dial has one that is not over.
	headStart atomic.Pointer[headStart]

	// life is its dial's. Its end closes the connection.
	life    span
	serving context.Context
	retire  context.CancelFunc
	// users counts the calls on it, and the machine until it lets it drain.
	users   atomic.Int32
	latency latency
}

type transport interface {
	Usable() context.Context
	LastRead() time.Time
	Close()
}

// adopt hands the machine a connection that a dial has opened. It reports false
// if the dial has been cancelled, and the connection is then still the caller's.
func (c *Cluster) adopt(conn *Connection, result state.Dialled) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	j := c.jobs[result.ID]
	if j == nil {
		return false
	}
	j.conn, conn.life = conn, j.span
	conn.serving, conn.retire = context.WithCancel(conn.transport.Usable())
	conn.users.Store(1)

	// Both events need the mutex, so they come after the dial's.
	c.whenEnded(conn.serving, func() { c.Send(state.Lost{ID: result.ID}) })
	c.whenEnded(conn.life.ctx, func() {
		conn.transport.Close()
		c.finish(result.ID, state.Drained{ID: result.ID})
	})
	c.step(result)
	return true
}

// whenEnded runs f when ctx has ended, which it must do with the cluster.
func (c *Cluster) whenEnded(ctx context.Context, f func()) {
	c.running.Add(1)
	context.AfterFunc(ctx, func() {
		defer c.running.Done()
		f()
	})
}

// Life returns a context that ends when the connection is closed.
func (conn *Connection) Life() context.Context { return conn.life.ctx }

// Serving returns a context that ends when the connection takes no more calls.
// A stream that can resume on another should then end.
func (conn *Connection) Serving() context.Context { return conn.serving }

// Superseded reports whether the connection takes no more calls.
func (conn *Connection) Superseded() bool { return conn.serving.Err() != nil }

// borrow reports false if the connection takes no more calls.
func (conn *Connection) borrow() bool {
	conn.users.Add(1)
	// drain retires it before it lets go, so a borrower that has passed this
	// check has been counted in time.
	if conn.Superseded() {
		conn.giveBack()
		return false
	}
	return true
}

// borrowIfOpen reports false if the connection has closed. A draining one that loses its
// last user at this moment closes all the same, and the call then fails.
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

// drain has the connection close when the last call on it has ended.
func (conn *Connection) drain() {
	conn.retire()
	conn.giveBack()
}

// latency is how long something has been taking. The zero value is ready.
type latency struct {
	average atomic.Int64
	latest  task.Stamp
}

func (l *latency) recent() time.Duration {
	return rules.RecentLatency(time.Duration(l.average.Load()), time.Since(l.latest.Time()))
}

// note takes no lock, so if two do it at once, one may be left out.
func (l *latency) note(took time.Duration) {
	l.average.Store(int64(rules.NextLatency(l.recent(), took)))
	l.latest.Touch()
}

// Took notes how long a caller's API request was under way.
func (conn *Connection) Took(d time.Duration) { conn.latency.note(d) }
