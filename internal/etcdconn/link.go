package etcdconn

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// link is one gRPC connection on one socket. gRPC does not get to dial or to
// shake hands: it would flatten the errors to text, and redial by itself.
type link struct {
	*socket
	member      *member
	credentials *kubeconfig.Etcd
	grpc        *grpc.ClientConn

	// Between open and onLink:
	proof *pb.StatusResponse // nil if the member refused to give its status
	floor int64              // the member's revision before the dial
}

func (m *member) open(ctx context.Context, credentials credentials, lost func(error)) (*link, error) {
	l := &link{member: m, credentials: credentials.etcd, floor: m.revision.Load()}
	raw, err := m.conn.cfg.Dial(ctx, credentials.endpoint)
	if err != nil {
		return nil, m.blame(err)
	}
	if l.socket, err = handshake(ctx, raw, credentials, func(cause error) { lost(m.blame(cause)) }); err != nil {
		_ = raw.Close()
		return nil, m.blame(fmt.Errorf("TLS handshake with etcd: %w", err))
	}

	var used atomic.Bool
	options := append([]grpc.DialOption{
		grpc.WithReadBufferSize(0), // TLS has one
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	}, m.conn.cfg.DialOptions...)
	l.grpc, err = grpc.NewClient("passthrough:///etcd", append(options,
		grpc.WithTransportCredentials(alreadySecure{}),
		grpc.WithIdleTimeout(0),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				lost(keeper.ErrDraining)
				return nil, keeper.ErrDraining
			}
			return l.socket, nil
		}),
	)...)
	if err != nil {
		_ = raw.Close()
		return nil, fmt.Errorf("unusable gRPC options: %w", err)
	}
	if l.proof, err = l.status(ctx); err != nil {
		l.Close()
		return nil, m.blame(fmt.Errorf("asking etcd for its status: %w", err))
	}
	return l, nil
}

// status returns nil, and no error, if the member answers with a refusal, as it
// does for an ordinary user when etcd's own authentication is on.
func (l *link) status(ctx context.Context) (*pb.StatusResponse, error) {
	status, err := pb.NewMaintenanceClient(l.grpc).Status(ctx, &pb.StatusRequest{})
	switch {
	case err == nil:
		return status, nil
	case answered(err):
		return nil, nil //nolint:nilnil // See above.
	default:
		return nil, l.cause(ctx, err)
	}
}

// Probe asks for the member's status. That blocks while the member
// defragments, so if it is slow a health check shows that the link is alive.
func (l *link) Probe(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	pinged := make(chan struct{})
	ping := time.AfterFunc(l.member.conn.cfg.ProbeTimeout/4, func() {
		defer close(pinged)
		l.member.overdue.Store(true)
		_, _ = healthpb.NewHealthClient(l.grpc).Check(ctx, &healthpb.HealthCheckRequest{}) // Any bytes will do.
	})
	status, err := l.status(ctx)
	cancel()
	if !ping.Stop() {
		<-pinged
	}
	if err == nil {
		l.member.overdue.Store(false)
	}
	if status != nil {
		l.member.learn(status)
	}
	return err
}

// cause returns what lies behind an error from gRPC. The result holds no gRPC
// status, which clientv3 would replace or retry.
func (l *link) cause(ctx context.Context, err error) error {
	if broke := l.failure(); broke != nil {
		return l.member.blame(broke)
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.New(describe(err))
}

// Close closes the socket first, so that gRPC has no one to wait for.
func (l *link) Close() {
	_ = l.socket.Close()
	_ = l.grpc.Close()
}
