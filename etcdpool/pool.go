package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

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
	options Options
	ctx     context.Context
	cancel  context.CancelCauseFunc
	runs    sync.WaitGroup
	secrets secretIndex
	rereads rereadBudget

	mu       sync.RWMutex
	clusters map[types.NamespacedName]*cluster
}

// New returns a pool. It makes no connection yet.
func New(options Options) (*Pool, error) {
	options, err := options.complete()
	if err != nil {
		return nil, fmt.Errorf("etcdpool: %w", err)
	}
	p := &Pool{options: options, clusters: map[types.NamespacedName]*cluster{}, rereads: newRereadBudget(options.RefreshQPS)}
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
	if p.ctx.Err() != nil {
		return nil, subject(key, remoteerr.APIServer).Ended(p.ctx)
	}
	if p.clusters[key] == nil {
		p.clusters[key] = newCluster(p, key)
	}
	return p.clusters[key], nil
}

func subject(key types.NamespacedName, target remoteerr.Target) keeper.Subject {
	return keeper.Subject{Cluster: key.String(), Target: target}
}

// Refresh has a cluster's Secrets read again now, bypassing caches. It does not
// wait for that, and does nothing for a cluster that the pool does not hold.
func (p *Pool) Refresh(key types.NamespacedName) {
	if r := p.lookup(key).running(); r != nil {
		r.refresher.now()
	}
}

// SecretChanged refreshes the clusters whose credentials are, or would be, in a
// Secret. Call it from a watch on Secrets. It does not block.
func (p *Pool) SecretChanged(secret types.NamespacedName) {
	for _, r := range p.secrets.readers(secret) {
		r.now()
	}
}

// shutdownLimit bounds the wait for a cluster's goroutines. The pool's own stop
// at once; this is for a hook or a handler that does not.
const shutdownLimit = 2 * time.Second

// Forget releases all that the pool holds for a cluster. Calls in progress, and
// the clients given out so far, fail with the reason Closed. A later getter
// starts the cluster afresh.
func (p *Pool) Forget(key types.NamespacedName) {
	if c := p.lookup(key); c != nil {
		task.Pause(context.Background(), shutdownLimit, p.remove(c, errors.New("the cluster was forgotten")))
	}
}

// remove ends a cluster. The channel is closed when it has stopped.
func (p *Pool) remove(c *cluster, why error) <-chan struct{} {
	p.mu.Lock()
	if p.clusters[c.key] == c {
		delete(p.clusters, c.key)
	}
	p.mu.Unlock()
	return c.end(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, why))
}

// Close forgets all clusters, and makes the getters fail with the reason
// Closed. It can be called more than once.
func (p *Pool) Close() {
	p.mu.Lock()
	p.cancel(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, errors.New("the pool was closed")))
	clusters := p.clusters
	p.clusters = nil
	p.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), shutdownLimit+time.Duration(len(clusters))*10*time.Millisecond)
	defer cancel()
	for _, c := range clusters {
		c.end(context.Cause(p.ctx))
	}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		p.runs.Wait()
	}()
	task.Pause(ctx, task.Never, stopped)
}
