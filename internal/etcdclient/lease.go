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

	once  sync.Once
	open  context.Context // ends on Close; made on first use
	close context.CancelFunc
}

func (l *Lease) init() {
	l.once.Do(func() { l.open, l.close = context.WithCancel(context.Background()) })
}

// Close ends the keep-alives, and returns nil.
func (l *Lease) Close() error {
	l.init()
	l.close()
	return nil
}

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
	l.init()
	out := make(chan *clientv3.LeaseKeepAliveResponse, clientv3.LeaseResponseChSize)
	now := l.Stubs.resumable()
	for _, life := range []context.Context{l.open, now.history} {
		if life.Err() != nil {
			close(out)
			return out, context.Cause(life)
		}
	}
	shared := l.Stubs.renewers.acquire(l.Stubs.grpc, now, requiresLeader(ctx))
	ctx, cancel := task.Until(ctx, l.open)
	end := func() {
		cancel()
		l.Stubs.renewers.release(shared)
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

// renewers are shared by all the clients of one [Stubs], so that any number of keep-alives use a single stream on the
// server. A renewer lasts from the start of its first keep-alive to the end of its last.
type renewers struct {
	mu     sync.Mutex
	active map[renewerKey]*renewer
}

type renewerKey struct {
	history context.Context
	// requiresLeader gives the keep-alives that require a leader a different renewer from the others. When clientv3
	// ends the keep-alives that require a leader, it mixes up the contexts of the remaining keep-alives for the same
	// lease.
	requiresLeader bool
}

// renewer renews leases on one stream. Its lessor, a clientv3.Lease, does the renewing. The renewer is also the
// pb.LeaseClient on which the lessor opens that stream.
type renewer struct {
	pb.LeaseClient
	closeAtEnd func()
	key        renewerKey
	option     resumable
	lessor     clientv3.Lease
	end        context.CancelFunc
	stream     atomic.Pointer[renewalStream] // the latest, or nil
	users      int                           // guarded by renewers.mu
}

// acquire returns the renewer for a keep-alive. The caller must release the renewer when the keep-alive ends.
func (r *renewers) acquire(conn *grpc.ClientConn, now resumable, requiresLeader bool) *renewer {
	key := renewerKey{history: now.history, requiresLeader: requiresLeader}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.active == nil {
		r.active = map[renewerKey]*renewer{}
	}
	if r.active[key] == nil {
		r.active[key] = newRenewer(conn, now, key)
	}
	r.active[key].users++
	return r.active[key]
}

func (r *renewers) release(used *renewer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	used.users--
	if used.users == 0 {
		delete(r.active, used.key)
		used.end()
	}
}

func newRenewer(conn *grpc.ClientConn, now resumable, key renewerKey) *renewer {
	life, end := context.WithCancel(now.history)
	r := &renewer{LeaseClient: pb.NewLeaseClient(conn), key: key, option: now, end: end}
	r.lessor = clientv3.NewLeaseFromLeaseClient(r, silent, now.client.options.EtcdTimeout)
	r.closeAtEnd = sync.OnceFunc(func() { context.AfterFunc(life, func() { _ = r.lessor.Close() }) })
	return r
}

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

// renewNow sends a renewal, so that a new keep-alive gets its first response at once. Left to itself, the lessor would
// send the renewal after up to half a second, or up to a third of the TTL if another client is already renewing the
// same lease.
func (r *renewer) renewNow(id clientv3.LeaseID) {
	if stream := r.stream.Load(); stream != nil {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // If this fails, the lessor renews later.
	}
}

// renewalStream is a keep-alive stream that serializes sends. Both the lessor and renewNow send on it, and gRPC does
// not allow concurrent sends.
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
