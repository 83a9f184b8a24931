package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// stopLimit bounds the wait for a cluster's goroutines. The pool's own stop at
// once; this is for a hook or a handler that does not.
const stopLimit = 2 * time.Second

// Forget releases all that the pool holds for a cluster. Calls in progress, and
// the clients given out so far, fail with the reason Closed. A later getter
// starts the cluster afresh.
//
// It blocks until the cluster's goroutines and sockets are gone. If a hook or an
// event handler does not return, it gives up on that one after 2 s.
func (p *Pool) Forget(key types.NamespacedName) {
	p.mu.Lock()
	if h := p.anyHandle(key); h != nil {
		h.end(closed("the cluster was forgotten"))
	}
	stopping := slices.Clone(p.running[key])
	p.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), stopLimit)
	defer cancel()
	awaitStop(ctx, stopping)
}

// Close is [Pool.Shutdown] for a defer. It waits for 2 s, and 10 ms for each
// cluster, at most, and does not say if something is left then.
func (p *Pool) Close() {
	stopping := p.end()
	ctx, cancel := context.WithTimeout(context.Background(), stopLimit+time.Duration(len(stopping))*10*time.Millisecond)
	defer cancel()
	_ = p.await(ctx, stopping)
}

// Shutdown forgets all clusters, and makes the getters fail with the reason
// Closed. It blocks until the pool's goroutines, sockets and exec plugins are gone.
// Those of etcd watches and keep-alives end as their channels close.
//
// If ctx ends first, the error names a cluster that has not stopped, and wraps
// ctx's. Only a hook or an event handler can hold one up for long. The pool is closed in either case, and
// Shutdown can be called again to go on waiting.
func (p *Pool) Shutdown(ctx context.Context) error { return p.await(ctx, p.end()) }

// end closes the pool, and returns the clusters that have yet to stop.
func (p *Pool) end() []*activeCluster {
	cause := closed("the pool was closed")
	p.mu.Lock()
	p.cancel(cause)
	for _, h := range p.handles {
		h.end(cause)
	}
	stopping := slices.Concat(slices.Collect(maps.Values(p.running))...)
	p.mu.Unlock()
	if p.settings.Metrics != nil { // Only once: by now another pool may have the name.
		p.unregister.Do(func() { p.options.Metrics.Unregister(p.settings.Metrics) })
	}
	return stopping
}

func (p *Pool) await(ctx context.Context, stopping []*activeCluster) error {
	p.subscriptions.Wait() // They run no code of the user's.
	left := awaitStop(ctx, stopping)
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("etcdpool: %d of the clusters have not stopped, such as %s; a hook or an event handler may be blocking: %w",
		len(left), left[0].handle.key, ctx.Err())
}

// awaitStop returns the clusters that have not stopped when ctx ends.
func awaitStop(ctx context.Context, stopping []*activeCluster) (left []*activeCluster) {
	for _, a := range stopping {
		select {
		case <-a.stopped.Done():
		case <-ctx.Done():
		}
	}
	return slices.DeleteFunc(stopping, func(a *activeCluster) bool { return a.stopped.Err() != nil })
}

func closed(why string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Closed, errors.New(why))
}
