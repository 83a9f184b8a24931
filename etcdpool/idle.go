package etcdpool

import (
	"context"
	"errors"
	"runtime"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// idleChecks is how many times a run is looked at in one IdleTimeout. Sampling
// a flag costs callers less than reading the clock would.
const idleChecks = 8

// idleness is the state of a run's idle loop.
type idleness struct {
	unused, orphaned int // checks in a row
}

func (r *run) checkIdle(context.Context) time.Duration {
	c, idle := r.cluster, &r.idleness
	if idle.unused++; r.used.Swap(false) || c.owned.Load() || r.api.Busy() || r.etcd.Busy() || r.store.Busy() {
		idle.unused = 0
	}
	if idle.orphaned++; !r.refresher.orphaned() {
		idle.orphaned = 0
	}
	switch {
	case idle.orphaned > idleChecks && c.evict(r, true, "the cluster was evicted, since its Secrets are gone"):
	case idle.unused >= idleChecks && c.evict(r, false, "the cluster was evicted as idle"):
	default:
		return r.options.IdleTimeout / idleChecks
	}
	return task.Never
}

// evict ends a run and leaves the cluster to start another on its next use.
// Unless forced, it reports false if a caller has just taken the run.
func (c *cluster) evict(r *run, force bool, why string) bool {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	// A caller sets used and then looks at the pointer again, so one of the two sees the other.
	if !c.run.CompareAndSwap(r, nil) {
		return true
	}
	if !force && r.used.Load() {
		c.run.Store(r)
		return false
	}
	r.cancel(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, errors.New(why)))
	p.hub.withdraw(r, nil) // An event would wake a reconciler, which would reconnect.
	c.mapper.Reset()
	if !c.owned.Load() && p.clusters[c.key] == c {
		p.retire(c)
	}
	return true
}

// retire keeps a cluster only for as long as someone holds one of its clients,
// which Forget must still reach. p.mu must be held.
func (p *Pool) retire(c *cluster) {
	delete(p.clusters, c.key)
	p.dormant[c.key] = weak.Make(c)
	if c.hasCleanup {
		return
	}
	c.hasCleanup = true
	runtime.AddCleanup(c, func(key types.NamespacedName) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.dormant[key].Value() == nil {
			delete(p.dormant, key)
		}
	}, c.key)
}
