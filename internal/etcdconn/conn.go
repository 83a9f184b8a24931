// Package etcdconn is one cluster's connections to its etcd members: one held
// gRPC connection each, and clients that spread calls over them.
package etcdconn

import (
	"cmp"
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Endpoint is where one member is reached: at a pod's port, or at an address.
type Endpoint struct {
	Node    string
	Pod     types.NamespacedName
	Port    int
	Address string
	// ServerName is the name that its certificate must have. If it is empty,
	// only the chain is verified.
	ServerName string
}

// Tunnelled reports whether the way to the member leads through the API server.
func (e Endpoint) Tunnelled() bool { return e.Address == "" }

// Config binds a Conn to its cluster.
type Config struct {
	keeper.Settings
	keeper.Hooks
	Cluster     string
	CallTimeout time.Duration
	DialOptions []grpc.DialOption
	// Dial opens a socket or a tunnel.
	Dial func(context.Context, Endpoint) (net.Conn, error)
	// Gate returns an error while no tunnel can be opened.
	Gate func() *keeper.Error
	// AwaitAPI waits, within bounds, until tunnels can be opened or the gate is shut.
	AwaitAPI func(context.Context)
}

// Conn keeps a connection to each member of one cluster until its context ends.
// Its setters do not block.
type Conn struct {
	keeper.Subject
	cfg     Config
	ctx     context.Context
	changed task.Signal
	leaving sync.WaitGroup // one for each member that has not stopped
	streams atomic.Int64   // callers' watches and keep-alives
	view    atomic.Pointer[view]
	history history

	// proven are the credentials that last opened a link. A new member starts
	// with them, in case the newest do not work.
	proven     atomic.Pointer[kubeconfig.Etcd]
	voterStubs atomic.Pointer[Stubs]

	mu          sync.Mutex // serialises changes of view
	credentials *kubeconfig.Etcd
	moves       int
}

// view is an immutable picture of the members.
type view struct {
	members []*member // sorted by node
	// known is set once the route has named the members. Until then, routeErr
	// may say why it has not.
	known    bool
	routeErr error
	// settled is set once the credentials have been read, with whatever result.
	settled bool
	// withdrawn is why there are no credentials.
	withdrawn *keeper.Error
}

// New returns a Conn that dials once it has credentials and endpoints.
func New(ctx context.Context, cfg Config) *Conn {
	c := &Conn{cfg: cfg, ctx: ctx, Subject: keeper.Subject{Cluster: cfg.Cluster, Target: remoteerr.Etcd}}
	c.view.Store(&view{})
	c.history.begin(c)
	return c
}

// update publishes an edited view, and brings all members in line with it.
func (c *Conn) update(edit func(*view)) {
	c.mu.Lock()
	if c.ctx.Err() != nil {
		c.mu.Unlock()
		return
	}
	old := c.view.Load()
	v := *old
	edit(&v)
	for _, m := range v.members {
		switch {
		case v.withdrawn != nil && (v.withdrawn != old.withdrawn || !slices.Contains(old.members, m)):
			m.Withdraw(v.withdrawn)
		case c.credentials != nil:
			if proven := c.proven.Load(); proven != nil && !slices.Contains(old.members, m) {
				m.offer(proven, c.moves)
			}
			m.offer(c.credentials, c.moves)
		}
	}
	c.view.Store(&v)
	c.mu.Unlock()
	c.Notify()
}

// Notify wakes callers who wait for a member. Call it when the gate has changed.
func (c *Conn) Notify() {
	c.changed.Broadcast()
	c.cfg.OnChange()
}

// Offer hands over the newest credentials.
func (c *Conn) Offer(credentials *kubeconfig.Etcd) {
	c.update(func(v *view) { c.credentials, v.withdrawn, v.settled = credentials, nil, true })
}

// Withdraw takes the credentials away and closes all connections.
func (c *Conn) Withdraw(cause *keeper.Error) {
	blamed := c.Blame(cause)
	c.proven.Store(nil)
	c.update(func(v *view) { c.credentials, v.withdrawn, v.settled = nil, blamed, true })
}

// SetEndpoints names the members. Nodes must be distinct.
func (c *Conn) SetEndpoints(endpoints []Endpoint) {
	c.update(func(v *view) {
		members := make([]*member, len(endpoints))
		for i, endpoint := range endpoints {
			m := v.find(endpoint.Node)
			if m == nil || *m.endpoint.Load() != endpoint && c.proven.Load() != c.credentials {
				m = c.newMember(endpoint.Node)
			}
			members[i] = m
			members[i].endpoint.Store(&endpoint)
		}
		for _, m := range v.members {
			if !slices.Contains(members, m) {
				m.end(m.unknown())
			}
		}
		slices.SortFunc(members, func(a, b *member) int { return cmp.Compare(a.node, b.node) })
		v.members, v.known, v.routeErr = members, true, nil
	})
}

// SetRouteError records why the members cannot be named. Those known stay.
func (c *Conn) SetRouteError(err error) { c.update(func(v *view) { v.routeErr = err }) }

// Moved replaces all tunnels, since the API server is now reached another way.
func (c *Conn) Moved() { c.update(func(*view) { c.moves++ }) }

// Replaced drops all members, with their calls, watches and leases, since the
// route now leads to another cluster. Callers wait for the next SetEndpoints.
func (c *Conn) Replaced() {
	c.update(func(v *view) {
		for _, m := range v.members {
			m.end(m.Errorf(remoteerr.Closed, "the key now names another cluster"))
		}
		v.members, v.known, v.routeErr = nil, false, nil
		c.proven.Store(nil)
	})
	c.history.reset(c, 0)
}

// Retry skips the backoff of tunnelled members that are down.
func (c *Conn) Retry() {
	for _, m := range c.view.Load().members {
		if m.endpoint.Load().Tunnelled() {
			m.Retry()
		}
	}
}

// Current returns the credentials that a connected member uses, or else the
// newest, or nil.
func (c *Conn) Current() *kubeconfig.Etcd {
	for _, m := range c.view.Load().members {
		if m.Held() != nil {
			return m.Keeper.Current().etcd
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.credentials
}

// Busy reports whether a caller has a stream open.
func (c *Conn) Busy() bool { return c.streams.Load() > 0 }

// Wait blocks until all connections are closed. Call it after the Conn's
// context has ended.
func (c *Conn) Wait() {
	c.update(nil) // waits for one that began before the end, and may add members
	c.leaving.Wait()
}

func (v *view) find(node string) *member {
	for _, m := range v.members {
		if m.node == node {
			return m
		}
	}
	return nil
}

// MemberStatus is a snapshot of the connection to one member.
type MemberStatus struct {
	keeper.Status
	Node string
	// ID is what the member last said it was, or 0.
	ID uint64
}

// Status returns a snapshot of the members, and why there may be none.
func (c *Conn) Status() ([]MemberStatus, *keeper.Error) {
	v := c.view.Load()
	members := make([]MemberStatus, len(v.members))
	for i, m := range v.members {
		members[i] = MemberStatus{Status: m.Status(), Node: m.node, ID: m.facts.Load().id}
	}
	if v.withdrawn == nil && !v.known && v.routeErr != nil {
		return members, c.Blame(v.routeErr)
	}
	return members, v.withdrawn
}
