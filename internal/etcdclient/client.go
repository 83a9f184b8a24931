// Package etcdclient carries callers' calls to a cluster's etcd. It implements clientv3's interfaces on the pool's
// connections, with calls that fail over, and watches and keep-alives that resume.
package etcdclient

import (
	"context"
	"fmt"
	"maps"
	"sync/atomic"
	"time"
	"weak"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Options are what the etcd calls of all clusters share. etcdpool.Options explains them.
type Options struct {
	EtcdTimeout time.Duration
	Budget      cluster.Budget
	Backoff     func(failures int) time.Duration
}

// Client makes the etcd calls of one cluster.
type Client struct {
	cluster *cluster.Cluster
	options *Options
	// Scope names the cluster and the target in errors that concern no particular member.
	Scope rules.Scope
	// stubs holds the Stubs of each node. The map is replaced, never changed. Stubs are quick to make and take 5 KiB
	// each, so the pointers are weak: Stubs last only while callers use them.
	stubs atomic.Pointer[map[string]weak.Pointer[Stubs]]
}

// Resolver finds a cluster's current Client. Callers' clients hold a Resolver, so they keep working after an eviction.
type Resolver func() (*Client, error)

// New returns the client of a cluster.
func New(c *cluster.Cluster, options *Options) *Client {
	client := &Client{cluster: c, options: options, Scope: c.Scope(remoteerr.Etcd)}
	client.stubs.Store(&map[string]weak.Pointer[Stubs]{})
	return client
}

// Nodes returns the sorted names of the members' nodes. It waits until the members are known.
func (c *Client) Nodes(ctx context.Context) ([]string, error) {
	s, err := c.cluster.Members(ctx)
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
	if hint.Redial.In(ctx) {
		if err := c.cluster.Redial(ctx, node); err != nil {
			return nil, err
		}
	}
	l, err := c.cluster.Member(ctx, node, nil)
	if err != nil {
		if failure, ok := remoteerr.Find(err); ok && failure.Reason == remoteerr.Timeout && c.cluster.IsStillDialling(node) {
			failure.Err = fmt.Errorf("%w: %w", hint.ErrStillDialling, failure.Err)
		}
		return nil, err
	}
	if r := hint.ResumptionIn(ctx); r != nil {
		if err := l.Conn.Etcd.Resume(ctx, r); err != nil {
			return nil, l.Scope.Wrap(err)
		}
	}
	if s := (*c.stubs.Load())[node].Value(); s != nil {
		return s, nil
	}
	s, err := newStubs(c.options, resolve, node)
	if err != nil {
		return nil, err
	}
	// If two callers get here at once, one entry may be lost. That is harmless: its stubs are made again later.
	stubs := maps.Clone(*c.stubs.Load())
	maps.DeleteFunc(stubs, func(_ string, s weak.Pointer[Stubs]) bool { return s.Value() == nil })
	stubs[node] = weak.Make(s)
	c.stubs.Store(&stubs)
	return s, nil
}

// begin waits for a connection to a node's member, or to a voter that is not in tried, and borrows the connection.
func (c *Client) begin(ctx context.Context, node string, tried []state.ID) (*cluster.Call, error) {
	for {
		l, err := c.cluster.Member(ctx, node, tried)
		if err != nil {
			return nil, err
		}
		if call := l.Begin(); call != nil {
			return call, nil
		}
	}
}

// Stubs are the parts of a client for one node, or for any voter, that all
// callers share.
type Stubs struct {
	options  *Options
	resolve  Resolver
	node     string
	grpc     *grpc.ClientConn
	renewers renewers

	KV          clientv3.KV
	Cluster     clientv3.Cluster
	Auth        clientv3.Auth
	Lease       clientv3.Lease // its KeepAlive and Close are never called: see [Lease]
	Maintenance clientv3.Maintenance
}

// silent is a client that has no connection. clientv3's constructors need a client, from which they take a logger.
var silent = clientv3.NewCtxClient(context.Background())

func newStubs(options *Options, resolve Resolver, node string) (*Stubs, error) {
	s := &Stubs{options: options, resolve: resolve, node: node}
	// etcd's generated code takes a *grpc.ClientConn, not an interface. This ClientConn never dials, and is closed at
	// once. It only carries the interceptors, which gRPC still calls on a closed connection.
	var err error
	s.grpc, err = grpc.NewClient("passthrough:///etcd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(s.invoke), grpc.WithStreamInterceptor(s.openStream))
	if err != nil {
		return nil, fmt.Errorf("building an etcd client: %w", err)
	}
	_ = s.grpc.Close()

	s.KV = clientv3.NewKVFromKVClient(pb.NewKVClient(s.grpc), silent)
	s.Cluster = clientv3.NewClusterFromClusterClient(pb.NewClusterClient(s.grpc), silent)
	s.Auth = clientv3.NewAuthFromAuthClient(pb.NewAuthClient(s.grpc), silent)
	s.Lease = clientv3.NewLeaseFromLeaseClient(pb.NewLeaseClient(s.grpc), silent, 0)
	s.Maintenance = clientv3.NewMaintenanceFromMaintenanceClient(pb.NewMaintenanceClient(s.grpc), silent)
	if node == state.AnyVoter {
		s.Maintenance = routedMaintenance{Maintenance: s.Maintenance, voters: s}
	}
	return s, nil
}

func (s *Stubs) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	c, err := s.resolve()
	if err != nil {
		return err
	}
	return c.invoke(ctx, s.node, etcdconn.Unary{Method: method, Request: request, Reply: reply, Options: options})
}

func (s *Stubs) openStream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	request := etcdconn.Stream{Desc: desc, Method: method, Options: options}
	for _, option := range options {
		if r, ok := option.(resumable); ok {
			return r.open(ctx, s.node, request)
		}
	}
	c, err := s.resolve()
	if err != nil {
		return nil, err
	}
	return c.openBounded(ctx, s.node, request)
}

// resumable returns the call option for streams that begin now. If the cluster has ended for good, such streams fail at
// once with the reason why it ended.
func (s *Stubs) resumable() resumable {
	c, err := s.resolve()
	if err != nil {
		ended, cancel := context.WithCancelCause(context.Background())
		cancel(err)
		return resumable{history: ended}
	}
	return resumable{client: c, history: c.cluster.EtcdHistory()}
}
