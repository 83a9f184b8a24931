package etcdpool

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/metrics"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Pool holds the connections to any number of clusters, each named by a key. It
// connects to a cluster when first asked for it, and looks after the connection
// in the background from then on. It is safe for concurrent use.
//
// A getter waits for the first connection. After that it costs a map lookup,
// and fails at once while the cluster is down.
type Pool struct {
	options       Options
	settings      *cluster.Settings
	caching       *caching
	ctx           context.Context // ends on Close
	cancel        context.CancelCauseFunc
	subscriptions sync.WaitGroup // added to under mu, until ctx ends
	unregister    sync.Once

	mu      sync.RWMutex
	handles map[types.NamespacedName]*handle
	dormant map[types.NamespacedName]weak.Pointer[handle] // evicted, or not used yet
	// running has each active cluster until it has stopped. A key may have one that
	// lives, and several that are stopping.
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
		metrics.Queues{"ConcurrentDials": settings.Slots.Len, "RefreshQPS": settings.Rereads.Len})
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p := &Pool{
		options: options, settings: settings, caching: caching, running: map[types.NamespacedName][]*activeCluster{},
		handles: map[types.NamespacedName]*handle{}, dormant: map[types.NamespacedName]weak.Pointer[handle]{}, readers: readers{},
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p, nil
}

// LimitBackoff cuts to at most limit each wait before a retry that begins from
// now on. It is for a pool that other code has built: otherwise set
// [Options.Breaker]. It lengthens no wait, and a limit that is not positive lifts it.
func (p *Pool) LimitBackoff(limit time.Duration) { p.settings.BackoffLimit.Store(int64(limit)) }

// lookup returns a cluster's handle if the pool holds it, and otherwise nil.
func (p *Pool) lookup(key types.NamespacedName) *handle {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.handles[key]
}

// handle returns a cluster's handle, adding it if need be.
func (p *Pool) handle(key types.NamespacedName) (*handle, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.currentHandle(key)
	if h == nil {
		h = newHandle(p, key)
	}
	return h, h.start(remoteerr.APIServer)
}

// reserveHandle returns a cluster's handle, and leaves a new one dormant.
func (p *Pool) reserveHandle(key types.NamespacedName) *handle {
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.currentHandle(key)
	if h == nil {
		h = newHandle(p, key)
		h.makeDormant()
	}
	return h
}

// currentHandle is anyHandle for one that has not ended.
func (p *Pool) currentHandle(key types.NamespacedName) *handle {
	if h := p.handles[key]; h != nil {
		h.dropIfEnded() // Its callers may hear of its end before the pool does.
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
