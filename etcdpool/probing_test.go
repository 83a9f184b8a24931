package etcdpool_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestARefusalByANamedMemberSetsOffNoProbe(t *testing.T) {
	t.Parallel()
	var probes atomic.Int32
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.ProbeInterval, o.ProbeTimeout = time.Hour, time.Hour
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				switch read, isRead := request.(*pb.RangeRequest); {
				case read.GetSerializable():
					probes.Add(1)
				case isRead:
					return rpctypes.ErrGRPCNoLeader
				}
				return invoke(ctx, method, request, reply, conn, options...)
			})}
	})
	member := f.allMembers()[0]
	before := probes.Load()
	for range 2 { // Each read is refused many times.
		wantEqual(t, "the member's answer comes through", errors.Is(errOf(member.Get(t.Context(), "key")), rpctypes.ErrNoLeader), true)
		testutil.Must(member.Put(t.Context(), "key", "value"))
	}
	wantEqual(t, "probes", probes.Load()-before, 0)
}

func TestAWatchThatCannotOpenBacksOff(t *testing.T) {
	t.Parallel()
	var opens atomic.Int32
	f := newFixture(t, members(1), noTrials, func(o *etcdpool.Options) {
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainStreamInterceptor(
			func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, grpc.Streamer, ...grpc.CallOption) (grpc.ClientStream, error) {
				opens.Add(1)
				return nil, errors.New("the interceptor refuses")
			})}
	})
	etcd := f.etcd()
	ctx, cancel := context.WithCancel(t.Context())
	watch := inBackground(t, func() error {
		response := <-etcd.Watch(ctx, "key")
		return response.Err()
	})
	testutil.EventuallyEqual(t, "the first attempt", func() bool { return opens.Load() > 0 }, true)
	f.write(20) // Each write takes longer than an attempt does.
	cancel()
	_ = watch() // It ends with or without the context's error.
	wantEqual(t, "attempts", opens.Load(), 1)
}

// etcd's gRPC proxy answers a serializable read that it has seen before from its cache.
func TestNoTwoProbesOfAMemberAreTheSameRequest(t *testing.T) {
	t.Parallel()
	var seen sync.Map
	var probes atomic.Int32
	f := newFixture(t, members(1), watchful, func(o *etcdpool.Options) {
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				if read, ok := request.(*pb.RangeRequest); ok {
					probes.Add(1)
					_, again := seen.LoadOrStore(read.String(), true)
					if again {
						t.Errorf("this was sent before: %v", read)
					}
				}
				return invoke(ctx, method, request, reply, conn, options...)
			})}
	})
	f.etcd()
	awaitAtLeast(t, "probes", &probes, 4)
}
