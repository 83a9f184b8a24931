package etcdclient

import (
	"context"
	"reflect"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Watcher is one caller's clientv3.Watcher. It costs nothing until it is used,
// and holds nothing once its watches have ended, so closing it is optional.
type Watcher struct {
	Stubs *Stubs

	closer
	running           atomic.Int32
	requestedProgress atomic.Bool
}

// Watch starts a watch on the stream that all clients of the same stubs share.
func (w *Watcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	out := make(chan clientv3.WatchResponse, 1)
	if w.open().Err() != nil {
		close(out)
		return out
	}
	shared, release := w.acquire(ctx)
	ctx, cancel := task.Until(ctx, w.open())
	in, periodic := shared.Watch(ctx, key, options...), asksForProgress(options)
	w.running.Add(1)
	go func() {
		defer close(out)
		defer release()
		defer cancel()
		defer w.running.Add(-1)
		for response := range in {
			if response.IsProgressNotify() && !periodic && !w.requestedProgress.Load() {
				continue // Another client has requested it.
			}
			select {
			case out <- response:
				continue
			case <-ctx.Done():
			case <-shared.history.Done():
			}
			passOnlyError(response, in, out)
		}
	}()
	return out
}

// passOnlyError drains a watch that is ending, and leaves its error in out without waiting for the reader. The error
// takes the place of a response that is still unread.
func passOnlyError(last clientv3.WatchResponse, in clientv3.WatchChan, out chan clientv3.WatchResponse) {
	for response := range in {
		last = response
	}
	if last.Err() == nil {
		return
	}
	select {
	case out <- last:
	case <-out:
		out <- last
	}
}

// asksForProgress reports whether options include WithProgressNotify, for which an Op has no accessor.
func asksForProgress(options []clientv3.OpOption) bool {
	var op clientv3.Op
	for _, apply := range options {
		apply(&op)
	}
	with := op
	clientv3.WithProgressNotify()(&with)
	return reflect.DeepEqual(op, with)
}

// RequestProgress implements clientv3.Watcher.
func (w *Watcher) RequestProgress(ctx context.Context) error {
	c, err := w.Stubs.resolve()
	if err != nil || w.running.Load() == 0 {
		return err
	}
	ctx = c.options.Budget.Begin(ctx)
	if _, err := c.cluster.Member(ctx, w.Stubs.node, nil); err != nil {
		return err
	}
	ctx, cancel := c.cluster.Clock().WithTimeout(ctx, cluster.Allow(ctx, c.options.EtcdTimeout))
	defer cancel()
	shared, release := w.acquire(ctx)
	defer release()
	w.requestedProgress.Store(true)
	err = shared.RequestProgress(ctx)
	if err != nil && ctx.Err() != nil {
		return cluster.GaveUp(ctx, c.Scope, "the watch stream")
	}
	return err
}

// sharedWatcher is a clientv3.Watcher with one stream. It stops by itself when its history ends, after telling its
// watches why.
type sharedWatcher struct {
	clientv3.Watcher
	history context.Context
}

func (w *Watcher) acquire(ctx context.Context) (_ sharedWatcher, release func()) {
	now := w.Stubs.resumable()
	return w.Stubs.watchers.acquire(streamKey{now.history, requiresLeader(ctx)}, func() sharedWatcher {
		now.brokenTrail = new(atomic.Pointer[trail])
		remote := resumableWatchClient{pb.NewWatchClient(w.Stubs.grpc), now}
		return sharedWatcher{clientv3.NewWatchFromWatchClient(remote, silent), now.history}
	})
}

func (s sharedWatcher) end() {
	_ = s.Close() // Its error only repeats the error of a watch that has ended already.
}

type resumableWatchClient struct {
	pb.WatchClient
	option resumable
}

func (c resumableWatchClient) Watch(ctx context.Context, options ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	return c.WatchClient.Watch(ctx, append([]grpc.CallOption{c.option}, options...)...)
}
