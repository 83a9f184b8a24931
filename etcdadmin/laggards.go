package etcdadmin

import (
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// laggardMemory is how long a cluster's laggards are kept after its last
// inspection. By then the pool has found each of them to be up or down.
const laggardMemory = 5 * time.Minute

// laggards remembers the nodes that missed a wait. Only clusters that have one
// take up room, and those no longer inspected are dropped as others are.
type laggards struct {
	mu       sync.Mutex
	clusters map[types.NamespacedName]lagging
	swept    time.Time
}

type lagging struct {
	missed    map[string]time.Time // by node; never changed once stored
	inspected time.Time
}

func (l *laggards) get(key types.NamespacedName) map[string]time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.clusters[key].missed
}

func (l *laggards) set(key types.NamespacedName, missed map[string]time.Time) {
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if now.Sub(l.swept) > laggardMemory {
		l.swept = now
		maps.DeleteFunc(l.clusters, func(_ types.NamespacedName, c lagging) bool { return now.Sub(c.inspected) > laggardMemory })
	}
	if len(missed) == 0 {
		delete(l.clusters, key)
		return
	}
	if l.clusters == nil {
		l.clusters = map[types.NamespacedName]lagging{}
	}
	l.clusters[key] = lagging{missed: missed, inspected: now}
}
