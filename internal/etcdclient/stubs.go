package etcdclient

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// Stubs are the parts of a client for one node, or for any voter, that all
// callers share.
type Stubs struct {
	settings *cluster.Settings
	resolve  Resolver
	node     string
	grpc     *grpc.ClientConn
	renewers renewers

	KV          clientv3.KV
	Cluster     clientv3.Cluster
	Auth        clientv3.Auth
	Lease       clientv3.Lease // never asked to keep alive, and never closed
	Maintenance clientv3.Maintenance
}

// silent gives clientv3's constructors the logger that they insist on.
var silent = clientv3.NewCtxClient(context.Background())

func newStubs(settings *cluster.Settings, resolve Resolver, node string) (*Stubs, error) {
	s := &Stubs{settings: settings, resolve: resolve, node: node}
	// etcd's generated code takes a *grpc.ClientConn and no interface. This one
	// only carries interceptors, which it still calls when it is closed.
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

// resumable returns the option for streams that begin now. If the cluster has
// ended for good, they end at once and say so.
func (s *Stubs) resumable() resumable {
	c, err := s.resolve()
	if err != nil {
		ended, cancel := context.WithCancelCause(context.Background())
		cancel(err)
		return resumable{history: ended}
	}
	return resumable{client: c, history: c.EtcdHistory()}
}
