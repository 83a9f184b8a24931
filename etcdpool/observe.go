package etcdpool

import (
	"sync"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// observer turns changes in a run's status into what follows from them. Whoever
// has changed something calls observe. One of them at a time does the work, so
// the consequences keep their order and no lock is held while they run.
type observer struct {
	mu      sync.Mutex
	busy    bool
	again   bool
	pending *apiconn.Change // a new API connection that has not been acted on

	// Owned by whoever is busy.
	last Status
	api  apiconn.Credentials
	etcd *kubeconfig.Etcd
}

func (o *observer) linked(change apiconn.Change) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pending != nil {
		change.Moved, change.Replaced = change.Moved || o.pending.Moved, change.Replaced || o.pending.Replaced
	}
	o.pending = &change
}

func (r *run) observe() {
	o := &r.observer
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.again = true; o.busy {
		return
	}
	for o.busy = true; o.again && r.ctx.Err() == nil; {
		link := o.pending
		o.again, o.pending = false, nil
		o.mu.Unlock()
		r.react(link)
		o.mu.Lock()
	}
	o.busy = false
}

func (r *run) react(link *apiconn.Change) {
	o := &r.observer
	before, now := o.last, r.status()
	o.last = now
	rotated := replaced(&o.api, r.api.Current())
	events := append(changes(before, now), departures(r.cluster.key, before, now)...)
	if replaced(&o.etcd, r.etcd.Current()) || rotated {
		events = append(events, Event{Type: EventCredentialsChanged})
	}

	if link != nil && link.Moved && !link.Replaced {
		r.etcd.Moved()
	}
	if now.State.Up() && (link != nil || rotated || !before.State.Up() || before.State == StateDegraded && now.State == StateConnected) {
		r.etcd.Retry()
		r.store.Reconnected()
	}
	r.logChanges(before, now)
	r.cluster.pool.hub.publish(r, events)
}

// replaced remembers the latest credentials, and reports whether they have
// taken the place of others.
func replaced[T comparable](last *T, now T) bool {
	var none T
	before := *last
	if now != none {
		*last = now
	}
	return before != none && *last != before
}
