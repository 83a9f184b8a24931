package etcdclient

import (
	"context"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Lease is one caller's clientv3.Lease. Like a [Watcher], it need not be closed.
type Lease struct {
	// Lease is Stubs.Lease, which all callers share. It serves every method except the keep-alives and Close.
	clientv3.Lease
	Stubs *Stubs

	closer closer
}

// Close ends the keep-alives, and returns nil.
func (l *Lease) Close() error { return l.closer.Close() }

// KeepAliveOnce renews a lease within the call's budget. Without that limit, clientv3 would keep asking a member that
// has no leader until the context ends.
func (l *Lease) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	ctx = l.Stubs.options.Budget.Begin(ctx)
	bounded, cancel := l.Stubs.options.Budget.Clock.WithTimeout(ctx, cluster.Allow(ctx, task.Never))
	defer cancel()
	return l.Lease.KeepAliveOnce(bounded, id)
}

// KeepAlive renews a lease on the stream that all clients of the same stubs share.
func (l *Lease) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	out := make(chan *clientv3.LeaseKeepAliveResponse, clientv3.LeaseResponseChSize)
	now := l.Stubs.resumable()
	for _, life := range []context.Context{l.closer.open(), now.history} {
		if life.Err() != nil {
			close(out)
			return out, context.Cause(life)
		}
	}
	shared, release := l.Stubs.renewers.acquire(streamKey{now.history, requiresLeader(ctx)}, func() *renewer { return newRenewer(l.Stubs.grpc, now) })
	ctx, cancel := task.Until(ctx, l.closer.open())
	end := func() {
		cancel()
		release()
	}
	in, err := shared.keepAlive(ctx, id)
	if err != nil {
		end()
		return in, err
	}
	go shared.renewNow(id) // This goroutine ends when the stream does, at the latest.
	go func() {
		defer close(out)
		defer end()
		for response := range in {
			select {
			case out <- response:
			default: // As in clientv3, a slow reader misses responses.
			}
		}
	}()
	return out, nil
}

// renewer is a clientv3.Lease, and the pb.LeaseClient under it.
type renewer struct {
	pb.LeaseClient
	closeAtEnd func()
	option     resumable
	lessor     clientv3.Lease
	cancel     context.CancelFunc
	stream     atomic.Pointer[renewalStream] // the latest, or nil
}

func newRenewer(conn *grpc.ClientConn, now resumable) *renewer {
	life, cancel := context.WithCancel(now.history)
	r := &renewer{LeaseClient: pb.NewLeaseClient(conn), option: now, cancel: cancel}
	r.lessor = clientv3.NewLeaseFromLeaseClient(r, silent, now.client.options.EtcdTimeout)
	r.closeAtEnd = sync.OnceFunc(func() { context.AfterFunc(life, func() { _ = r.lessor.Close() }) })
	return r
}

func (r *renewer) end() { r.cancel() }

// keepAlive starts a keep-alive, and only then allows the lessor to be closed. In clientv3 v3.6, a Close during the
// lessor's first call of KeepAlive leaves that call's channel open for ever.
func (r *renewer) keepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	defer r.closeAtEnd()
	return r.lessor.KeepAlive(ctx, id)
}

// LeaseKeepAlive opens the lessor's stream.
func (r *renewer) LeaseKeepAlive(ctx context.Context, options ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	inner, err := r.LeaseClient.LeaseKeepAlive(ctx, append([]grpc.CallOption{r.option}, options...)...)
	if err != nil {
		return nil, err
	}
	stream := &renewalStream{Lease_LeaseKeepAliveClient: inner}
	r.stream.Store(stream)
	return stream, nil
}

// renewNow sends a renewal, so that a new keep-alive gets its first response at once. The lessor would take half a
// second, or a third of the TTL if another client is renewing the same lease.
func (r *renewer) renewNow(id clientv3.LeaseID) {
	if stream := r.stream.Load(); stream != nil {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // If this fails, the lessor renews later.
	}
}

// renewalStream lets several goroutines send.
type renewalStream struct {
	pb.Lease_LeaseKeepAliveClient
	// sending is held during a send. A blocked send returns when the stream ends, at the latest.
	sending sync.Mutex
}

func (s *renewalStream) Send(request *pb.LeaseKeepAliveRequest) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	return s.Lease_LeaseKeepAliveClient.Send(request)
}
