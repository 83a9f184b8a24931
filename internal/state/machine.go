package state

import (
	"maps"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// ID names a link or a job. IDs rise with time, so they also tell which of two
// things began first. A connection has the ID of the dial that opened it.
type ID uint64

// jobKind is what the machine has asked the driver to do, or to keep.
type jobKind int

const (
	readingProfile jobKind = iota + 1
	loadingKubeconfig
	loadingEtcd
	awaitingAdmission
	watchingPods
	diallingServer
	probingServer
	openConnection
	drainingConnection
)

type job struct {
	kind jobKind
	link *link // nil for a job of the whole cluster
}

// Machine is the state of one cluster. It is not safe for concurrent use.
type Machine struct {
	timings rules.Timings
	cluster string

	// The step under way.
	now     time.Time
	actions []Action

	lastID ID
	jobs   map[ID]job

	refresh   refresh
	api       apiServer
	etcd      etcdCluster
	idleness  idleness
	rotations rotations
	// probeAt is the time of the next routine probes, or of the last.
	probeAt time.Time
	// debtPaidAt is when the cluster will have regained all its urgent work.
	debtPaidAt time.Time
}

// New returns the machine of a cluster, which does nothing until it is [Wanted].
func New(now time.Time, cluster string, timings rules.Timings) *Machine {
	m := &Machine{timings: timings, cluster: cluster, now: now, jobs: map[ID]job{}}
	m.refresh.periodicAt = now.Add(timings.Jitter(timings.RefreshInterval))
	m.api.link = m.newLink(m.scope(remoteerr.APIServer), nil)
	m.idleness = idleness{lastUse: now, checkAt: now.Add(timings.IdleTimeout / idleChecks)}
	return m
}

// Step applies an event and returns what the driver must do, in order. The
// driver must also send a [Tick] at [Machine.Deadline].
func (m *Machine) Step(now time.Time, event Event) []Action {
	m.now, m.actions = now, nil
	if m.wants(event) {
		event.apply(m)
	}
	m.advance()
	return m.actions
}

// wants reports false for the result of a job that has ended or was cancelled. This is the
// one place where a late or repeated result is dropped.
func (m *Machine) wants(event Event) bool {
	r, isResult := event.(result)
	if !isResult {
		return true
	}
	id, kind := r.job()
	return m.jobs[id].kind == kind
}

// advance starts whatever is due and possible. The order matters: a member's new
// credentials may call for the API server, tunnels need the API server, and any
// link may ask for a read.
func (m *Machine) advance() {
	m.followRoute()
	for _, l := range m.links() {
		m.followCredentials(l)
	}
	m.advanceLink(m.api.link) // This may find another cluster, and drop the members.
	m.advanceMembers()
	m.countVotes()
	if m.takeLists() {
		m.advanceMembers()
	}
	m.advanceRefresh()
	m.countRotations()
}

func (m *Machine) advanceMembers() {
	m.followRoute()
	for _, l := range m.etcd.members {
		m.followCredentials(l) // It may be new.
		m.advanceLink(l)
	}
}

// Deadline returns when the machine next needs a [Tick]. Every step serves all
// that is due and possible, so only the times after the latest step count.
func (m *Machine) Deadline() time.Time {
	next := m.idleness.checkAt
	consider := func(times []time.Time) {
		for _, t := range times {
			if t.After(m.now) && t.Before(next) {
				next = t
			}
		}
	}
	consider(m.refresh.deadlines())
	for _, l := range m.links() {
		times := l.deadlines(m.timings)
		consider(times[:])
	}
	return next
}

func (m *Machine) onTick(e Tick) {
	for id, answered := range e.LastAnswer {
		if l := m.link(id); l != nil && answered.After(l.lastSuccess) {
			l.lastSuccess = answered
		}
	}
	m.checkIdle(e.Used)
}

// due reports whether t has come. The zero time never does.
func (m *Machine) due(t time.Time) bool { return !t.IsZero() && !m.now.Before(t) }

func (m *Machine) do(action Action) { m.actions = append(m.actions, action) }

func (m *Machine) newID() ID {
	m.lastID++
	return m.lastID
}

func (m *Machine) begin(kind jobKind, l *link) ID {
	id := m.newID()
	m.jobs[id] = job{kind: kind, link: l}
	return id
}

// finish forgets a job that has ended by itself.
func (m *Machine) finish(id ID) { delete(m.jobs, id) }

// cancel stops a job, if there is one with that ID. Calls on a connection fail
// with cause, which may be nil for any other job.
func (m *Machine) cancel(id ID, cause *rules.Error) {
	if _, running := m.jobs[id]; running {
		delete(m.jobs, id)
		m.do(Cancel{ID: id, Cause: cause})
	}
}

// cancelAll stops all of a link's jobs, and so closes its draining connections too.
func (m *Machine) cancelAll(l *link, cause *rules.Error) {
	for _, id := range slices.Sorted(maps.Keys(m.jobs)) {
		if m.jobs[id].link == l {
			m.cancel(id, cause)
		}
	}
}

func (m *Machine) scope(target remoteerr.Target) rules.Scope {
	return rules.Scope{Cluster: m.cluster, Target: target}
}

// links returns the API server's link and then the members'.
func (m *Machine) links() []*link { return append([]*link{m.api.link}, m.etcd.members...) }

// link returns nil for the ID of a member that has left the route.
func (m *Machine) link(id ID) *link {
	for _, l := range m.links() {
		if l.id == id {
			return l
		}
	}
	return nil
}

// idleChecks is how often, at least, a cluster is looked at in one IdleTimeout.
// Callers only set a flag, which costs them less than reading the clock would.
const idleChecks = 8

type idleness struct {
	// lastUse is the latest Tick that found the cluster used.
	lastUse time.Time
	checkAt time.Time
}

func (m *Machine) checkIdle(used bool) {
	if used || m.defragmenting() {
		m.idleness.lastUse = m.now
	}
	timeout := m.timings.IdleTimeout
	m.idleness.checkAt = m.now.Add(timeout / idleChecks)

	// The Secret that the cluster cannot do without.
	goneSince := m.etcd.secret.goneSince
	if m.usesAPI() {
		goneSince = m.api.secret.goneSince
	}
	mayBeBack := m.refresh.running != nil || m.etcd.secret.loading != nil
	switch scope := m.scope(remoteerr.APIServer); {
	case !goneSince.IsZero() && m.now.Sub(goneSince) >= timeout && !mayBeBack:
		m.do(End{Kind: Orphaned, Cause: scope.StartsAfresh("the cluster was evicted, since its Secrets are gone")})
	case m.now.Sub(m.idleness.lastUse) >= timeout:
		m.do(End{Kind: Idle, Cause: scope.StartsAfresh("the cluster was evicted as idle")})
	}
}

// usesAPI reports whether the cluster's state is that of its API server.
func (m *Machine) usesAPI() bool { return m.api.wanted && !m.api.absent }
