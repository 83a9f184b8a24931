package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/metrics"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Pool holds the connections to any number of clusters, each named by a key. It
// connects to a cluster when first asked for it, and looks after the connection
// in the background from then on. It is safe for concurrent use.
//
// A getter waits for the first connection. After that it costs a map lookup,
// and fails at once while the cluster is down.
type Pool struct {
	options    Options
	settings   *cluster.Settings
	caching    *caching
	ctx        context.Context // ends on Close
	cancel     context.CancelCauseFunc
	running    sync.WaitGroup // one for each active cluster, until it has stopped
	unregister sync.Once

	mu      sync.RWMutex
	handles map[types.NamespacedName]*handle
	dormant map[types.NamespacedName]weak.Pointer[handle] // evicted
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
	collector, err := metrics.Register(options.Metrics, options.MetricsName)
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p := &Pool{
		options: options, settings: options.settings(collector), caching: caching,
		handles: map[types.NamespacedName]*handle{}, dormant: map[types.NamespacedName]weak.Pointer[handle]{}, readers: readers{},
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p, nil
}

// lookup returns a cluster's handle if the pool holds it, and otherwise nil.
func (p *Pool) lookup(key types.NamespacedName) *handle {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.handles[key]
}

// handle returns a cluster's handle, adding it if need be.
func (p *Pool) handle(key types.NamespacedName) (*handle, error) {
	if key.Name == "" {
		return nil, fmt.Errorf("etcdpool: the cluster key %q has no name", key)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.handles[key]; h != nil {
		h.dropIfEnded() // Its callers may hear of its end before the pool does.
	}
	h := p.anyHandle(key)
	if h == nil {
		h = newHandle(p, key)
	}
	return h, h.start(remoteerr.APIServer)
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

// shutdownLimit bounds the wait for a cluster's goroutines. The pool's own stop
// at once; this is for a hook or a handler that does not.
const shutdownLimit = 2 * time.Second

// Forget releases all that the pool holds for a cluster. Calls in progress, and
// the clients given out so far, fail with the reason Closed. A later getter
// starts the cluster afresh.
//
// It blocks until the cluster's goroutines and sockets are gone. If a hook or an
// event handler does not return, it gives up on that one after 2 s.
func (p *Pool) Forget(key types.NamespacedName) {
	var stopping *activeCluster
	p.mu.Lock()
	if h := p.anyHandle(key); h != nil {
		stopping = h.end(closed("the cluster was forgotten"))
	}
	p.mu.Unlock()
	if stopping != nil {
		task.Pause(context.Background(), shutdownLimit, stopping.stopped)
	}
}

// Close forgets all clusters, and makes the getters fail with the reason
// Closed. It blocks as Forget does, for 2 s and 10 ms for each cluster at most.
// It can be called more than once.
func (p *Pool) Close() {
	cause := closed("the pool was closed")
	p.mu.Lock()
	p.cancel(cause)
	limit := shutdownLimit + time.Duration(len(p.handles))*10*time.Millisecond
	for _, h := range p.handles {
		h.end(cause)
	}
	p.mu.Unlock()
	if p.settings.Metrics != nil { // Only once: by now another pool may have the name.
		p.unregister.Do(func() { p.options.Metrics.Unregister(p.settings.Metrics) })
	}

	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		p.running.Wait()
	}()
	task.Pause(context.Background(), limit, stopped)
}

func closed(why string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Closed, errors.New(why))
}
