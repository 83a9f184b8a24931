package cluster

import (
	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// circuit is the part of a link that reads the clock, and so cannot be in the
// machine. It lasts as long as the link.
type circuit struct {
	*breaker.Breaker
	lastAnswer task.Stamp
	// latest is the connection that serves, or served last. It is under the
	// cluster's mutex.
	latest *Connection
}

// circuit returns a link's circuit, making it if need be. c.mu must be held.
func (c *Cluster) circuit(link state.ID) *circuit {
	if c.circuits[link] == nil {
		c.circuits[link] = &circuit{Breaker: breaker.New(c.Breaker, nil)}
	}
	return c.circuits[link]
}

// tripped returns the event for an open breaker, or nil. The cluster's mutex
// must be held until the machine has had it, so that no reset comes between.
func (c *circuit) tripped(link state.ID) state.Event {
	if cause := c.Err(); cause != nil {
		return state.Tripped{Link: link, Cause: cause}
	}
	return nil
}

func (c *circuit) countSuccess() {
	if count, err := c.Allow(); err == nil {
		count(nil)
	}
}

// Status returns the machine's view, with what the breakers and callers know.
func (c *Cluster) Status() state.View {
	c.mu.Lock()
	defer c.mu.Unlock()
	view := c.machine.View()
	c.circuit(view.API.ID).describe(&view.API)
	for i := range view.Members {
		c.circuit(view.Members[i].ID).describe(&view.Members[i])
	}
	return view
}

func (c *circuit) describe(l *state.LinkView) {
	if c.latest != nil && c.latest.Etcd != nil {
		l.Issuer = c.latest.Etcd.Issuer()
	}
	l.Failures += c.Failures()
	if answered := c.lastAnswer.Time(); answered.After(l.LastSuccess) {
		l.LastSuccess = answered
	}
	if l.LastSuccess.After(l.LastProbe) {
		l.LastProbe = l.LastSuccess
	}
}
