package etcdclient

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
)

// Watcher is one caller's clientv3.Watcher. It costs nothing until it is used,
// and holds nothing once its watches have ended, so closing it is optional.
type Watcher struct {
	Stubs *Stubs

	mu      sync.Mutex
	closed  bool
	inner   clientv3.Watcher // nil until it is used
	history context.Context  // the history that inner was made for
}

// Watch implements clientv3.Watcher.
func (w *Watcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	return w.current().Watch(ctx, key, options...)
}

// current returns a watcher for the current history. A watcher for an earlier history needs no Close: it stops by
// itself, after telling its watches why.
func (w *Watcher) current() clientv3.Watcher {
	now := w.Stubs.resumable()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.inner == nil || w.history != now.history && !w.closed {
		now.trails = &trails{byStream: map[string]*trail{}}
		remote := resumableWatchClient{pb.NewWatchClient(w.Stubs.grpc), now}
		w.inner, w.history = clientv3.NewWatchFromWatchClient(remote, silent), now.history
		if w.closed {
			_ = w.inner.Close() // The new watcher has no watches, so this does not block.
		}
	}
	return w.inner
}

// RequestProgress implements clientv3.Watcher.
func (w *Watcher) RequestProgress(ctx context.Context) error {
	w.mu.Lock()
	unused := w.inner == nil
	w.mu.Unlock()
	c, err := w.Stubs.resolve()
	if err != nil || unused { // With no watch so far, clientv3 would open a stream just for this request, and keep it.
		return err
	}
	ctx = c.options.Budget.Begin(ctx)
	if _, err := c.cluster.Member(ctx, w.Stubs.node, nil); err != nil {
		return err
	}
	ctx, cancel := c.cluster.Clock().WithTimeout(ctx, cluster.Allow(ctx, c.options.EtcdTimeout))
	defer cancel()
	err = w.current().RequestProgress(ctx)
	if err != nil && ctx.Err() != nil {
		return cluster.GaveUp(ctx, c.Scope, "the watch stream")
	}
	return err
}

// Close ends the watches, and returns nil.
func (w *Watcher) Close() error {
	w.mu.Lock()
	w.closed = true
	inner := w.inner
	w.mu.Unlock()
	if inner != nil {
		_ = inner.Close() // Its error only repeats the error of a watch that has ended already.
	}
	return nil
}

type resumableWatchClient struct {
	pb.WatchClient
	option resumable
}

func (c resumableWatchClient) Watch(ctx context.Context, options ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	return c.WatchClient.Watch(ctx, append([]grpc.CallOption{c.option}, options...)...)
}
