package etcdconn

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// Borrower is the stateful part of one caller's client: its watches and
// keep-alives. It costs nothing until it is used, and holds nothing once they
// have ended, so closing it is optional.
type Borrower struct {
	stubs *Stubs

	mu      sync.Mutex
	ctx     context.Context // ends on Close; made on first use
	cancel  context.CancelFunc
	watcher clientv3.Watcher
	history context.Context // of the watcher
}

// Borrow readies a zero Borrower.
func (b *Borrower) Borrow(stubs *Stubs) { b.stubs = stubs }

// Stubs returns the shared part of the client.
func (b *Borrower) Stubs() *Stubs { return b.stubs }

// Watcher returns the borrower's clientv3.Watcher.
func (b *Borrower) Watcher() clientv3.Watcher { return watcher{b} }

// Lease returns the borrower's clientv3.Lease.
func (b *Borrower) Lease() clientv3.Lease { return lease{b} }

func (b *Borrower) life() context.Context {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx == nil {
		b.ctx, b.cancel = context.WithCancel(context.Background())
	}
	return b.ctx
}

// Close ends the borrower's watches and keep-alives.
func (b *Borrower) Close() error {
	b.life()
	b.mu.Lock()
	b.cancel()
	w := b.watcher
	b.mu.Unlock()
	if w != nil {
		_ = w.Close() // It repeats the error of a watch that had ended already.
	}
	return nil
}

// currentWatcher returns a watcher for the current history. One of an earlier
// history stops by itself, after telling its watches why.
func (b *Borrower) currentWatcher() clientv3.Watcher {
	closed, now := b.life(), b.stubs.lastingNow()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watcher == nil || b.history != now.history && closed.Err() == nil {
		remote := lastingWatchClient{pb.NewWatchClient(b.stubs.grpc), now}
		b.watcher, b.history = clientv3.NewWatchFromWatchClient(remote, silent), now.history
		if closed.Err() != nil {
			_ = b.watcher.Close()
		}
	}
	return b.watcher
}

type watcher struct{ *Borrower }

func (w watcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	return w.currentWatcher().Watch(ctx, key, options...)
}

func (w watcher) RequestProgress(ctx context.Context) error {
	w.mu.Lock()
	unused := w.watcher == nil
	w.mu.Unlock()
	c, err := w.stubs.resolve()
	if err != nil || unused { // clientv3 would open a stream, and keep it.
		return err
	}
	if _, err := c.choose(ctx, w.stubs.node, nil); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, c.cfg.CallTimeout)
	defer cancel()
	if err = w.currentWatcher().RequestProgress(ctx); ctx.Err() != nil && err != nil {
		return c.GaveUp(ctx, "the watch stream")
	}
	return err
}

type lastingWatchClient struct {
	pb.WatchClient
	mark lasting
}

func (c lastingWatchClient) Watch(ctx context.Context, options ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	return c.WatchClient.Watch(context.WithValue(ctx, lastingKey{}, c.mark), options...)
}
