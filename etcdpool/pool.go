package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdclient"
	"github.com/goetcdpool/go-etcdpool/internal/metrics"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Pool holds the connections to any number of clusters, each named by a key. It
// connects to a cluster when first asked for it, and looks after the connection
// in the background from then on. It is safe for concurrent use.
//
// A getter, which is a method that returns a client such as [Pool.Client], waits for the cluster's first connection.
// After that a getter costs a map lookup, and fails at once while the cluster is down.
type Pool struct {
	options       Options
	settings      *cluster.Settings
	api           apiclient.Options
	etcd          etcdclient.Options
	caching       *caching
	backoffLimit  atomic.Int64    // see LimitBackoff
	ctx           context.Context // ends on Close
	cancel        context.CancelCauseFunc
	subscriptions sync.WaitGroup // Subscribe's goroutines; they start only under mu, and not after ctx has ended
	unregister    sync.Once

	mu      sync.RWMutex
	handles map[types.NamespacedName]*handle
	dormant map[types.NamespacedName]weak.Pointer[handle] // evicted, or not used yet
	// running holds each active cluster until its goroutines have stopped. A key may have one live cluster, and several
	// that are stopping.
	running map[types.NamespacedName][]*activeCluster
	readers readers
}

// New returns a pool. It makes no connection yet.
func New(options Options) (*Pool, error) {
	options, err := options.complete()
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	caching, err := newCaching(&options)
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	settings := options.settings()
	settings.Metrics, err = metrics.Register(options.Metrics, options.MetricsName,
		metrics.Queues{"ConcurrentDials": settings.Slots.Len, "RefreshQPS": settings.Rereads.Len}, settings.Clock)
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p := &Pool{
		options: options, settings: settings, caching: caching, running: map[types.NamespacedName][]*activeCluster{},
		handles: map[types.NamespacedName]*handle{}, dormant: map[types.NamespacedName]weak.Pointer[handle]{}, readers: readers{},
	}
	settings.Backoff, caching.Backoff, caching.Budget = p.backoff, p.backoff, settings.Budget
	p.etcd = etcdclient.Options{EtcdTimeout: options.EtcdTimeout, Budget: settings.Budget, Backoff: p.backoff}
	p.api = apiclient.Options{
		APITimeout: options.APITimeout, DialTimeout: options.DialTimeout, ProbeInterval: options.ProbeInterval, ProbeTimeout: options.ProbeTimeout,
		MaxStaleness: options.Cache.MaxStaleness, ReadOwnWrites: options.Cache.ReadOwnWrites,
		MaxResponse: apiclient.Limit{Bytes: options.Limits.ResponseBytes, Option: "Limits.ResponseBytes"},
		MaxList:     apiclient.Limit{Bytes: options.Limits.ListBytes, Option: "Limits.ListBytes"},
		Budget:      settings.Budget, Backoff: p.backoff, UserAgent: options.UserAgent,
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p, nil
}

// LimitBackoff caps the wait before each retry at limit, for waits that begin from now on. It is for a pool that other
// code has built: otherwise set [Options.Breaker]. It never lengthens a wait. A zero or negative limit removes the cap.
func (p *Pool) LimitBackoff(limit time.Duration) { p.backoffLimit.Store(int64(limit)) }

// backoff returns the wait after the nth failure in a row.
func (p *Pool) backoff(n int) time.Duration {
	wait := p.options.Breaker.Backoff(n)
	if limit := time.Duration(p.backoffLimit.Load()); limit > 0 && wait > limit {
		// Go through Backoff instead of returning limit, so that the capped wait still has jitter.
		return breaker.Options{MinBackoff: limit, MaxBackoff: limit}.Backoff(1)
	}
	return wait
}

// lookup returns a cluster's handle if the pool holds it, and otherwise nil.
func (p *Pool) lookup(key types.NamespacedName) *handle {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.handles[key]
}

// handle returns a cluster's handle. It adds the handle and starts the cluster if need be.
func (p *Pool) handle(key types.NamespacedName) (*handle, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.currentHandle(key)
	if h == nil {
		h = newHandle(p, key)
	}
	return h, h.start(remoteerr.APIServer)
}

// reserveHandle returns a cluster's handle without starting the cluster. If it has to add a handle, the new handle is
// dormant: see makeDormant.
func (p *Pool) reserveHandle(key types.NamespacedName) *handle {
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.currentHandle(key)
	if h == nil {
		h = newHandle(p, key)
		h.makeDormant()
	}
	if cause := context.Cause(p.ctx); cause != nil {
		h.end(cause)
	}
	return h
}

// currentHandle is like anyHandle, but first drops a cluster that has ended, so it never returns a forgotten handle.
func (p *Pool) currentHandle(key types.NamespacedName) *handle {
	if h := p.handles[key]; h != nil {
		h.dropIfEnded() // Callers may learn that the cluster has ended before the pool does.
	}
	return p.anyHandle(key)
}

// anyHandle finds a handle, dormant or not, or returns nil. p.mu must be held.
func (p *Pool) anyHandle(key types.NamespacedName) *handle {
	return cmp.Or(p.handles[key], p.dormant[key].Value())
}

// Connect has the pool connect to a cluster's API server now, and stay
// connected however little it is used, until [Pool.Forget]. It does not wait:
// see [Pool.Status] and [Pool.Subscribe].
func (p *Pool) Connect(key types.NamespacedName) error {
	h, err := p.handle(key)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return h.connect()
}

// Refresh has a cluster's Secrets read again now, bypassing caches. It does not
// wait for that, and does nothing for a cluster that the pool does not hold.
func (p *Pool) Refresh(key types.NamespacedName) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.handles[key]; h != nil {
		h.refresh(state.ByRequest)
	}
}

// SecretChanged refreshes the clusters whose credentials are, or would be, in a
// Secret. Call it from a watch on Secrets. It does not block.
func (p *Pool) SecretChanged(secret types.NamespacedName) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range slices.Collect(maps.Keys(p.readers[secret])) {
		h.refresh(state.BySecret)
	}
}

// watchSecrets records which Secrets a cluster reads, unless it has ended.
func (p *Pool) watchSecrets(a *activeCluster, secrets []types.NamespacedName) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a.handle.active.Load() == a {
		p.readers.set(a.handle, secrets)
	}
}

// readers maps each Secret to the handles whose credentials come from it. Several clusters may share a Secret.
type readers map[types.NamespacedName]map[*handle]struct{}

func (r readers) set(h *handle, secrets []types.NamespacedName) {
	for _, secret := range h.secrets {
		delete(r[secret], h)
		if len(r[secret]) == 0 {
			delete(r, secret)
		}
	}
	h.secrets = secrets
	for _, secret := range secrets {
		if r[secret] == nil {
			r[secret] = map[*handle]struct{}{}
		}
		r[secret][h] = struct{}{}
	}
}

// stopLimit bounds the wait for a cluster's goroutines. The pool's own goroutines stop at once, so the limit matters
// only if a user's hook or handler does not return.
const stopLimit = 2 * time.Second

// Forget releases all that the pool holds for a cluster. Calls in progress, and
// the clients given out so far, fail with the reason Closed. A later getter
// starts the cluster afresh.
//
// It blocks until the cluster's goroutines and sockets are gone. If a hook or an event handler does not return, Forget
// stops waiting for it after 2 s.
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

// Close is a form of [Pool.Shutdown] that suits a defer. It waits at most 2 s plus 10 ms for each cluster, and does not
// report whether anything is still running after that.
func (p *Pool) Close() {
	stopping := p.end()
	ctx, cancel := context.WithTimeout(context.Background(), stopLimit+time.Duration(len(stopping))*10*time.Millisecond)
	defer cancel()
	_ = p.await(ctx, stopping)
}

// Shutdown forgets all clusters, and makes the getters fail with the reason Closed. It blocks until the pool's
// goroutines, sockets and exec plugins are gone. The goroutines of etcd watches and keep-alives end as their channels
// close.
//
// If ctx ends first, the error names a cluster that has not stopped, and wraps ctx.Err(). Only a hook or an event
// handler can keep a cluster from stopping for long. The pool is closed in either case, and Shutdown can be called
// again to go on waiting.
func (p *Pool) Shutdown(ctx context.Context) error { return p.await(ctx, p.end()) }

// end closes the pool, and returns the clusters that have yet to stop.
func (p *Pool) end() []*activeCluster {
	cause := closed("the pool was closed")
	p.mu.Lock()
	p.cancel(cause)
	for _, key := range slices.Concat(slices.Collect(maps.Keys(p.handles)), slices.Collect(maps.Keys(p.dormant))) {
		if h := p.anyHandle(key); h != nil {
			h.end(cause)
		}
	}
	stopping := slices.Concat(slices.Collect(maps.Values(p.running))...)
	p.mu.Unlock()
	if p.settings.Metrics != nil { // Unregister only once: by a second call, another pool may have taken the name.
		p.unregister.Do(func() { p.options.Metrics.Unregister(p.settings.Metrics) })
	}
	return stopping
}

func (p *Pool) await(ctx context.Context, stopping []*activeCluster) error {
	p.subscriptions.Wait() // This needs no time limit, because those goroutines run no code of the user's.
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
