package etcdclient

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Lease is one caller's clientv3.Lease. Like a [Watcher], it need not be closed.
type Lease struct {
	// Lease is the shared one of Stubs. It serves all but keep-alives and Close.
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

// KeepAliveOnce renews a lease. clientv3 would ask a member that has no leader
// again and again, until the context ends.
func (l *Lease) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	ctx = l.Stubs.settings.WithBudget(ctx)
	bounded, cancel := context.WithTimeout(ctx, cluster.Allow(ctx, task.Never))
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
	go shared.renewNow(id) // It ends with the stream at the latest.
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
