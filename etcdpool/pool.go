package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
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
	settings   keeper.Settings
	caching    *caching
	metrics    *metrics // nil if there are none
	unregister sync.Once
	ctx        context.Context
	cancel     context.CancelCauseFunc
	runs       sync.WaitGroup
	secrets    secretIndex
	rereads    rereadBudget
	hub        hub

	mu       sync.RWMutex // also serialises the starting and ending of runs
	clusters map[types.NamespacedName]*cluster
	dormant  map[types.NamespacedName]weak.Pointer[cluster] // evicted
}

// New returns a pool. It makes no connection yet.
func New(options Options) (*Pool, error) {
	options, err := options.complete()
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p := &Pool{
		options:  options,
		settings: options.settings(),
		rereads:  newRereadBudget(options.RefreshQPS),
		hub:      hub{present: map[types.NamespacedName]*presence{}, subscribers: map[*subscriber]struct{}{}},
		clusters: map[types.NamespacedName]*cluster{},
		dormant:  map[types.NamespacedName]weak.Pointer[cluster]{},
	}
	if p.caching, err = newCaching(&p.options); err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	if p.metrics, err = register(p); err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p, nil
}

// lookup returns a cluster if the pool holds it, and otherwise nil.
func (p *Pool) lookup(key types.NamespacedName) *cluster {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.clusters[key]
}

// cluster returns a cluster, adding it if need be.
func (p *Pool) cluster(key types.NamespacedName) (*cluster, error) {
	if c := p.lookup(key); c != nil {
		return c, nil
	}
	if key.Name == "" {
		return nil, fmt.Errorf("etcdpool: the cluster key %q has no name", key)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.anyCluster(key)
	if c == nil {
		c = newCluster(p, key)
	}
	_, err := c.start(remoteerr.APIServer)
	return c, err
}

// anyCluster finds a cluster, dormant or not, or returns nil. p.mu must be held.
func (p *Pool) anyCluster(key types.NamespacedName) *cluster {
	return cmp.Or(p.clusters[key], p.dormant[key].Value())
}

// Connect has the pool connect to a cluster's API server now, and stay
// connected however little it is used, until [Pool.Forget]. It does not wait:
// see [Pool.Status] and [Pool.Subscribe].
func (p *Pool) Connect(key types.NamespacedName) error {
	c, err := p.cluster(key)
	if err != nil {
		return err
	}
	c.owned.Store(true)
	_, err = c.use(remoteerr.APIServer)
	return err
}

func subject(key types.NamespacedName, target remoteerr.Target) keeper.Subject {
	return keeper.Subject{Cluster: key.String(), Target: target}
}

// Refresh has a cluster's Secrets read again now, bypassing caches. It does not
// wait for that, and does nothing for a cluster that the pool does not hold.
func (p *Pool) Refresh(key types.NamespacedName) {
	if c := p.lookup(key); c != nil {
		c.refresh(byRequest)
	}
}

// SecretChanged refreshes the clusters whose credentials are, or would be, in a
// Secret. Call it from a watch on Secrets. It does not block.
func (p *Pool) SecretChanged(secret types.NamespacedName) {
	for _, c := range p.secrets.readers(secret) {
		c.refresh(bySecret)
	}
}

// shutdownLimit bounds the wait for a cluster's goroutines. The pool's own stop
// at once; this is for a hook or a handler that does not.
const shutdownLimit = 2 * time.Second

// Forget releases all that the pool holds for a cluster. Calls in progress, and
// the clients given out so far, fail with the reason Closed. A later getter
// starts the cluster afresh.
func (p *Pool) Forget(key types.NamespacedName) {
	p.mu.RLock()
	c := p.anyCluster(key)
	p.mu.RUnlock()
	if c == nil {
		return
	}
	if r := c.end(errors.New("the cluster was forgotten")); r != nil {
		task.Pause(context.Background(), shutdownLimit, r.stopped)
	}
}

// Close forgets all clusters, and makes the getters fail with the reason
// Closed. It can be called more than once.
func (p *Pool) Close() {
	why := errors.New("the pool was closed")
	p.mu.Lock()
	p.cancel(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, why))
	clusters := slices.Collect(maps.Values(p.clusters))
	p.mu.Unlock()
	for _, c := range clusters {
		c.end(why)
	}
	if p.metrics != nil { // Only once: by now another pool may have the name.
		p.unregister.Do(func() { p.options.Metrics.Unregister(p.metrics) })
	}

	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		p.runs.Wait()
	}()
	task.Pause(context.Background(), shutdownLimit+time.Duration(len(clusters))*10*time.Millisecond, stopped)
}
