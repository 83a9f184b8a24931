package cluster

import (
	"context"
	"maps"
	"time"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Snapshot is a cluster after one step. It never changes. A routine probe makes no new snapshot, so for
// the times of a serving link's probes use [Cluster.Status].
type Snapshot struct {
	state.View
	links    []Link // the API server's link, then the members' links
	outdated chan struct{}
}

// Link is a link as one snapshot shows it.
type Link struct {
	*state.LinkView
	// Conn is nil unless the link is serving.
	Conn    *Connection
	cluster *Cluster
	circuit *circuit
}

// Snapshot returns the latest snapshot.
func (c *Cluster) Snapshot() *Snapshot { return c.snapshot.Load() }

// takeSnapshot builds a snapshot of the machine's present state. It also drops the circuits of members that have left.
// c.mu must be held.
func (c *Cluster) takeSnapshot() *Snapshot {
	s := &Snapshot{View: c.machine.View(), outdated: make(chan struct{})}
	s.links = append(make([]Link, 0, 1+len(s.Members)), c.link(&s.API))
	for i := range s.Members {
		s.links = append(s.links, c.link(&s.Members[i]))
	}
	if len(c.circuits) > len(s.links) {
		maps.DeleteFunc(c.circuits, func(id state.ID, _ *circuit) bool { return s.link(id) == nil })
	}
	return s
}

func (c *Cluster) link(view *state.LinkView) Link {
	l := Link{LinkView: view, cluster: c, circuit: c.circuit(view.ID)}
	if view.Serving() {
		l.Conn = l.circuit.latest
	}
	return l
}

func (s *Snapshot) link(id state.ID) *Link {
	for i := range s.links {
		if s.links[i].ID == id {
			return &s.links[i]
		}
	}
	return nil
}

// Outdated returns a channel that is closed when there is a later snapshot.
func (s *Snapshot) Outdated() <-chan struct{} { return s.outdated }

// APIRefusal returns why a caller should not wait for the API server, or nil.
func (c *Cluster) APIRefusal() *rules.Error {
	s := c.Snapshot()
	if !c.Alive() {
		return Ended(c.life.ctx, s.API.Scope)
	}
	return s.Refusal(&s.API, time.Now())
}

// APILink returns the API server's link if it takes calls, and otherwise nil.
func (s *Snapshot) APILink() *Link { return s.links[0].ifUsable() }

// MemberLink is like APILink, for the member on a node. If node is [state.AnyVoter], it picks the best voter whose link
// is not in tried.
func (s *Snapshot) MemberLink(node string, tried []state.ID) *Link {
	view := s.Choose(node, tried)
	if view == nil {
		return nil
	}
	return s.link(view.ID).ifUsable()
}

// ifUsable returns l if it takes calls, and otherwise nil. It also returns nil if the connection has broken since the
// snapshot was taken, in which case a new snapshot will follow.
func (l *Link) ifUsable() *Link {
	if l.Conn == nil || l.Conn.Superseded() {
		return nil
	}
	return l
}

// EtcdHistory returns a context that ends when the cluster does, or its etcd
// turns out to have been replaced or restored. Its cause says which.
func (c *Cluster) EtcdHistory() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.etcdHistory.ctx
}

// UntilWithdrawn returns a context that ends when the cluster does, or its
// kubeconfig is withdrawn. Its cause says which.
func (c *Cluster) UntilWithdrawn() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tunnels.ctx
}

// circuit holds a link's breaker, the time of its last answer and its latest connection. The breaker and the time stamp
// read the clock, so they cannot be in the machine. A circuit lasts as long as its link.
type circuit struct {
	*breaker.Breaker
	// lastAnswer is when a caller last had an answer, and lastCheck is when a probe or a dial last did.
	lastAnswer, lastCheck task.Stamp
	// latest is the connection that serves, or served last. It is under the
	// cluster's mutex.
	latest *Connection
	// servesSince is when latest began to serve.
	servesSince time.Time
	// certificate is from the latest dial to a member. That dial may be a trial's, so a certificate that etcd has
	// reloaded shows although the old connection still serves. It is under the cluster's mutex.
	certificate state.Certificate
}

// circuit returns a link's circuit, making it if need be. c.mu must be held.
func (c *Cluster) circuit(link state.ID) *circuit {
	if c.circuits[link] == nil {
		c.circuits[link] = &circuit{Breaker: breaker.New(c.settings.Breaker, nil)}
	}
	return c.circuits[link]
}

// tripped returns the Tripped event if the breaker is open, and otherwise nil. Hold the cluster's mutex until the
// machine has received the event, so that the breaker cannot be reset in between.
func (c *circuit) tripped(link state.ID) state.Event {
	if cause := c.Err(); cause != nil {
		return state.Tripped{Link: link, Cause: cause}
	}
	return nil
}

func (c *circuit) countSuccess() {
	c.lastCheck.Touch()
	if count, err := c.Allow(); err == nil {
		count(nil)
	}
}

// Status returns the machine's view, and adds what the machine does not track: the failures that each breaker has
// counted, the time of the last answer to a caller, the age of each connection, and each member's certificate.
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
	l.Certificate, l.ServesSince = c.certificate, c.servesSince
	l.Failures += c.Failures()
	if answered := c.lastAnswer.Time(); answered.After(l.LastSuccess) {
		l.LastSuccess = answered
	}
	if l.LastSuccess.After(l.LastProbe) {
		l.LastProbe = l.LastSuccess
	}
}
