package etcdclient

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Lease is one caller's clientv3.Lease. Like a [Watcher], it need not be closed.
type Lease struct {
	// Lease is the shared one of Stubs. It serves all but KeepAlive and Close.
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

// KeepAlive gives each lease a clientv3.Lease of its own. A shared one would
// keep its goroutines and its stream until it was closed.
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
	remote := resumableLeaseClient{pb.NewLeaseClient(l.Stubs.grpc), now}
	lessor := clientv3.NewLeaseFromLeaseClient(remote, silent, now.client.EtcdTimeout)
	in, err := lessor.KeepAlive(ctx, id)
	if err != nil {
		_ = lessor.Close()
		return in, err
	}
	go func() {
		life, cancel := task.Until(l.open, now.history)
		defer cancel()
		context.AfterFunc(life, func() { _ = lessor.Close() })
		defer close(out)
		for response := range in {
			select {
			case out <- response:
			default: // As in clientv3, a slow reader misses responses.
			}
		}
	}()
	return out, nil
}

type resumableLeaseClient struct {
	pb.LeaseClient
	option resumable
}

func (c resumableLeaseClient) LeaseKeepAlive(ctx context.Context, options ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	return c.LeaseClient.LeaseKeepAlive(ctx, append([]grpc.CallOption{c.option}, options...)...)
}
