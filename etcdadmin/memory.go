package etcdadmin

import (
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// memoryLife is how long a cluster is remembered after its last inspection.
const memoryLife = 7 * 24 * time.Hour

// recollection is what earlier calls have found amiss with one cluster. A map or a
// slice in it is replaced and never changed, so a copy can be read with no lock.
type recollection struct {
	// missed has the time at which each node missed a wait for its status.
	missed   map[string]time.Time
	stalls   stalls
	suspects suspects
	// listsLocally is set if a member's release does.
	listsLocally bool
	futile       futileDefragmentations

	updated time.Time
}

// memory holds a recollection for each cluster. Only those with something wrong take
// up room, and those no longer inspected are dropped as others are. The zero value is ready.
type memory struct {
	mu       sync.Mutex
	clusters map[types.NamespacedName]recollection
	swept    time.Time
}

func (m *memory) of(key types.NamespacedName) recollection {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.clusters[key]
}

// update returns the recollection after the change, which must not block.
func (m *memory) update(key types.NamespacedName, change func(*recollection)) recollection {
	now := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	if now.Sub(m.swept) > time.Hour {
		m.swept = now
		maps.DeleteFunc(m.clusters, func(_ types.NamespacedName, r recollection) bool { return now.Sub(r.updated) > memoryLife })
	}
	r := m.clusters[key]
	change(&r)
	r.updated = now
	switch {
	case len(r.missed)+len(r.stalls)+len(r.suspects.ids)+len(r.futile) == 0 && !r.listsLocally:
		delete(m.clusters, key)
	case m.clusters == nil:
		m.clusters = map[types.NamespacedName]recollection{key: r}
	default:
		m.clusters[key] = r
	}
	return r
}
