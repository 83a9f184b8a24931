// Package etcdclient is what callers do with a cluster's etcd: clientv3's
// interfaces on the pool's connections, with calls that fail over and watches
// and keep-alives that resume.
package etcdclient

import (
	"context"
	"maps"
	"sync/atomic"
	"weak"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/recheck"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Client makes the etcd calls of one cluster.
type Client struct {
	*cluster.Cluster
	// Scope is what its failures are about, if they concern no one member.
	Scope rules.Scope
	// stubs are by node. The map is replaced, never changed. They are quick to
	// make and take 5 KiB each, so they last only while callers use them.
	stubs  atomic.Pointer[map[string]weak.Pointer[Stubs]]
	trails trails
}

// Resolver finds a cluster's current Client. Callers' clients hold one, so they
// outlive an eviction.
type Resolver func() (*Client, error)

// New returns the client of a cluster.
func New(c *cluster.Cluster) *Client {
	client := &Client{Cluster: c, Scope: c.Scope(remoteerr.Etcd), trails: trails{byStream: map[context.Context]*trail{}}}
	client.stubs.Store(&map[string]weak.Pointer[Stubs]{})
	return client
}

// Nodes returns the sorted nodes of the members, once the route has named them.
func (c *Client) Nodes(ctx context.Context) ([]string, error) {
	s, err := c.Members(ctx)
	if err != nil {
		return nil, err
	}
	nodes, refusal := s.Nodes()
	if refusal != nil {
		return nil, refusal
	}
	return nodes, nil
}

// Stubs waits until a node's member, or [state.AnyVoter], is connected, and
// returns the stubs for it.
func (c *Client) Stubs(ctx context.Context, resolve Resolver, node string) (*Stubs, error) {
	if recheck.Marked(ctx) {
		if err := c.Redial(ctx, node); err != nil {
			return nil, err
		}
	}
	if _, err := c.Member(ctx, node, nil); err != nil {
		return nil, err
	}
	if s := (*c.stubs.Load())[node].Value(); s != nil {
		return s, nil
	}
	s, err := newStubs(c.Settings, resolve, node)
	if err != nil {
		return nil, err
	}
	// If two callers get here at once, one's stubs are only made again later.
	stubs := maps.Clone(*c.stubs.Load())
	maps.DeleteFunc(stubs, func(_ string, s weak.Pointer[Stubs]) bool { return s.Value() == nil })
	stubs[node] = weak.Make(s)
	c.stubs.Store(&stubs)
	return s, nil
}

// begin waits for a connection to a node's member, or to a voter that is not
// among those tried, and borrows it.
func (c *Client) begin(ctx context.Context, node string, tried []state.ID) (*cluster.Call, error) {
	for {
		l, err := c.Member(ctx, node, tried)
		if err != nil {
			return nil, err
		}
		if call := l.Begin(); call != nil {
			return call, nil
		}
	}
}
