package etcdpool

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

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

// readers are the handles that read each Secret. Several may share one.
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
