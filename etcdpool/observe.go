package etcdpool

import (
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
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
	last        Status
	credentials apiconn.Credentials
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
	before, now, credentials := o.last, r.status(), r.api.Current()
	rotated := credentials != o.credentials
	o.last, o.credentials = now, credentials

	if link != nil && link.Moved && !link.Replaced {
		r.etcd.Moved()
	}
	if now.State.Up() && (link != nil || rotated || !before.State.Up() || before.State == StateDegraded && now.State == StateConnected) {
		r.etcd.Retry()
	}
	r.logChanges(before, now)
}

// logChanges writes one line for each change of state.
func (r *run) logChanges(before, now Status) {
	key := r.cluster.key
	log := r.options.Logger.WithValues("Cluster", klog.KRef(key.Namespace, key.Name))
	if now.State != before.State {
		switch now.State {
		case StateConnected:
			log.Info("Connected to the cluster")
		case StateDegraded:
			log.Info("New connections to the cluster fail, though the held one works", describe(now.Err)...)
		case StateDown:
			log.Info("Cannot reach the cluster", describe(now.Err)...)
		case StateNotReady:
			log.V(1).Info("Not connecting to the cluster", describe(now.Err)...)
		default:
		}
	}
	if now.RefreshErr != nil && reason(now.RefreshErr) != reason(before.RefreshErr) {
		log.Info("Keeping the credentials in use, since the newest cannot be used", describe(now.RefreshErr)...)
	}
	if now.EtcdErr != nil && reason(now.EtcdErr) != reason(before.EtcdErr) && now.State.Up() && reason(now.EtcdErr) != remoteerr.NotManaged {
		log.Info("Cannot reach etcd", describe(now.EtcdErr)...)
	}

	for _, member := range now.Members {
		was := before.member(member.Node)
		if member.State == was.State || member.State == StateConnecting {
			continue
		}
		// What only follows from a line above is a detail.
		memberLog := log.WithValues("Node", klog.KRef("", member.Node))
		if !ownFault(member.Err) && !ownFault(was.Err) || now.EtcdErr != nil {
			memberLog = memberLog.V(1)
		}
		switch member.State {
		case StateConnected:
			memberLog.Info("Connected to the etcd member")
		case StateDegraded:
			memberLog.Info("New connections to the etcd member fail, though the held one works", describe(member.Err)...)
		default:
			memberLog.Info("Cannot reach the etcd member", describe(member.Err)...)
		}
	}
}

// member returns the zero value for a node that has none.
func (s *Status) member(node string) MemberStatus {
	if i := slices.IndexFunc(s.Members, func(m MemberStatus) bool { return m.Node == node }); i >= 0 {
		return s.Members[i]
	}
	return MemberStatus{}
}

func ownFault(err error) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Target == remoteerr.Etcd
}

func reason(err error) remoteerr.Reason {
	if failure, ok := remoteerr.Find(err); ok {
		return failure.Reason
	}
	return ""
}

func describe(err error) []any { return []any{"reason", reason(err), "err", err} }
