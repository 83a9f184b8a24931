package etcdadmin

import (
	"context"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Pool is the part of [etcdpool.Pool] that an Admin uses.
type Pool interface {
	Etcd(ctx context.Context, key types.NamespacedName) (*etcdpool.EtcdClient, error)
	EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*etcdpool.EtcdClient, error)
	EtcdNodes(ctx context.Context, key types.NamespacedName) ([]string, error)
	Status(key types.NamespacedName) etcdpool.Status
}

// Admin works on any of a pool's clusters. It is safe for concurrent use, and has
// nothing to close.
//
// Keep one Admin for as long as the pool, and share it. Changes to an etcd are
// serialised per Admin, also if several keys lead to it. A change that has waited
// 10 s for its turn fails with a [NotYetError]. Only [WithLocker] keeps out another
// Admin or another process. An Admin also remembers what takes several calls to find
// out, such as which members have stalled, and whose data differs.
type Admin struct {
	turns   turns
	pool    Pool
	locker  Locker                         // nil for none
	named   func(member, node string) bool // nil for the default
	grace   time.Duration
	memory  memory
	metrics *collector // nil for none
	// clock measures how long members take to answer, without the time that this process loses.
	// It runs only while some call is waiting for a member.
	clock task.Clock
}

// Option changes a default of [New].
type Option func(*Admin)

// WithNaming replaces the rule that says whether a member's name belongs to a node. An inspection uses the rule for
// members that have not reported their ID on any node. There a match counts only if the member matches no other node,
// and the node no other member. [Report.MemberOn], [Report.Unaccounted] and [Admin.RemoveNode] use the rule too.
//
// By default the name must be the node's, in any case of letters, alone or followed
// by "-" and eight hexadecimal digits, as in RKE2 and k3s. A nil rule keeps the default.
func WithNaming(rule func(member, node string) bool) Option {
	return func(a *Admin) {
		if rule != nil {
			a.named = rule
		}
	}
}

// WithGrace sets how long [Admin.Inspect] waits for the other members once a majority has answered. A member
// that answers, but has no leader or is behind, is Unhealthy once its log has not advanced for ten grace
// periods. Raise the grace period if some members are much further away than the rest, or if an election may
// take longer than ten grace periods. The default is 1 s. A value that is not positive keeps the default.
//
// A member that has a leader and is 5,000 entries or more behind gets sixty times as long, since the leader may be
// sending it the whole database. One that gives no status stays Unknown.
func WithGrace(grace time.Duration) Option {
	return func(a *Admin) {
		if grace > 0 {
			a.grace = grace
		}
	}
}

// New returns an Admin. It does no I/O.
func New(pool Pool, options ...Option) *Admin {
	a := &Admin{pool: pool, grace: time.Second}
	for _, option := range options {
		option(a)
	}
	return a
}

// memoryLife is how long a cluster is remembered after its last inspection.
const memoryLife = 7 * 24 * time.Hour

// recollection is what earlier calls have found amiss with one cluster. A map or a
// slice in it is replaced and never changed, so a copy can be read with no lock.
type recollection struct {
	// missed has the nodes whose status did not come in time for the last inspection. The value
	// is when the node first failed to answer in time.
	missed   map[string]time.Time
	stalls   stalls
	suspects suspects
	// listsLocally is set if some member's etcd release cannot serve a linearizable member list.
	listsLocally bool
	futile       futileDefragmentations
	// restarting is the member whose unfinished restart has last held up a change, or 0.
	restarting uint64

	updated time.Time
}

// memory holds a recollection for each cluster that has something wrong. The method update also
// drops the clusters that have not been inspected for memoryLife. The zero value is ready.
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

// update applies change to a cluster's recollection and returns the result. change must not block.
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
	case len(r.missed)+len(r.stalls)+len(r.suspects.ids)+len(r.futile) == 0 && !r.listsLocally && r.restarting == 0:
		delete(m.clusters, key)
	case m.clusters == nil:
		m.clusters = map[types.NamespacedName]recollection{key: r}
	default:
		m.clusters[key] = r
	}
	return r
}

// UnsafeError means that a change was not tried, because it would put the
// cluster at risk as it stands now.
type UnsafeError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for, and Reason why it is unsafe.
	Change, Reason string
}

func (e *UnsafeError) Error() string {
	return "cluster " + e.Name + ": it is unsafe to " + e.Change + ": " + e.Reason
}

// NotYetError means that a change was not made, for a reason that passes by
// itself, such as a learner that is still catching up or another change.
type NotYetError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for.
	Change string
	// Err is etcd's answer, or what is being waited for.
	Err error
}

func (e *NotYetError) Error() string {
	return "cluster " + e.Name + ": cannot " + e.Change + " yet: " + causeOf(e.Err)
}

// Unwrap returns Err.
func (e *NotYetError) Unwrap() error { return e.Err }

// OutcomeUnknownError means that a change was sent and may have been made. Ask
// for it again: every change reads the state first.
type OutcomeUnknownError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for.
	Change string
	// Err is what happened in place of an answer.
	Err error
}

func (e *OutcomeUnknownError) Error() string {
	return "cluster " + e.Name + ": the attempt to " + e.Change + " has an unknown outcome: " + causeOf(e.Err)
}

// Unwrap returns Err.
func (e *OutcomeUnknownError) Unwrap() error { return e.Err }

func causeOf(err error) string {
	if err == nil {
		return "no cause is known"
	}
	return err.Error()
}
