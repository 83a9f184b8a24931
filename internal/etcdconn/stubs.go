package etcdconn

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// Resolver finds a cluster's current Conn. Clients hold this and no Conn, so
// they outlive one that was closed for being idle.
type Resolver func() (*Conn, error)

// Stubs are the stateless parts of a client for one node, or for any voter.
// All its borrowers share them.
type Stubs struct {
	resolve Resolver
	node    string
	grpc    *grpc.ClientConn
	lease   clientv3.Lease // never asked to keep alive

	KV          clientv3.KV
	Cluster     clientv3.Cluster
	Auth        clientv3.Auth
	Maintenance clientv3.Maintenance
}

// silent gives clientv3's constructors the logger that they insist on.
var silent = clientv3.NewCtxClient(context.Background())

// Stubs waits until a node's member, or any voter, is connected, and returns
// the stubs for it.
func (c *Conn) Stubs(ctx context.Context, resolve Resolver, node string) (*Stubs, error) {
	m, err := c.choose(ctx, node, nil)
	if err != nil {
		return nil, err
	}
	cache := &m.stubs
	if node == AnyVoter {
		cache = &c.voterStubs
	}
	if s := cache.Load(); s != nil {
		return s, nil
	}
	s, err := newStubs(resolve, node)
	cache.Store(s)
	return s, err
}

func newStubs(resolve Resolver, node string) (*Stubs, error) {
	s := &Stubs{resolve: resolve, node: node}
	// etcd's generated code takes a *grpc.ClientConn and no interface. This one
	// only carries interceptors, which it still calls when it is closed.
	var err error
	if s.grpc, err = grpc.NewClient("passthrough:///etcd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(s.invoke), grpc.WithStreamInterceptor(s.openStream)); err != nil {
		return nil, fmt.Errorf("building an etcd client: %w", err)
	}
	_ = s.grpc.Close()

	s.KV = clientv3.NewKVFromKVClient(pb.NewKVClient(s.grpc), silent)
	s.Cluster = clientv3.NewClusterFromClusterClient(pb.NewClusterClient(s.grpc), silent)
	s.Auth = clientv3.NewAuthFromAuthClient(pb.NewAuthClient(s.grpc), silent)
	s.lease = clientv3.NewLeaseFromLeaseClient(pb.NewLeaseClient(s.grpc), silent, 0)
	s.Maintenance = clientv3.NewMaintenanceFromMaintenanceClient(pb.NewMaintenanceClient(s.grpc), silent)
	if node == AnyVoter {
		s.Maintenance = routedMaintenance{Maintenance: s.Maintenance, voters: s}
	}
	return s, nil
}

func (s *Stubs) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	c, err := s.resolve()
	if err != nil {
		return err
	}
	return c.invoke(ctx, s.node, unary{method: method, request: request, reply: reply, options: options})
}

// lasting marks the context of a stream that should survive outages.
type lasting struct {
	conn    *Conn
	history context.Context
}

type lastingKey struct{}

func (s *Stubs) openStream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	r := streamRequest{desc: desc, method: method, options: options}
	if l, ok := ctx.Value(lastingKey{}).(lasting); ok {
		if l.conn == nil {
			return nil, context.Cause(l.history)
		}
		return l.conn.openLasting(ctx, l.history, s.node, r)
	}
	c, err := s.resolve()
	if err != nil {
		return nil, err
	}
	return c.openBounded(ctx, s.node, r)
}

// lastingNow returns the mark for streams that begin now. If the cluster is
// closed, they end at once and say so.
func (s *Stubs) lastingNow() lasting {
	c, err := s.resolve()
	if err != nil {
		ended, cancel := context.WithCancelCause(context.Background())
		cancel(err)
		return lasting{history: ended}
	}
	return lasting{conn: c, history: c.history.current()}
}
