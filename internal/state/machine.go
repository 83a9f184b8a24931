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

// jobKind is what the machine has asked the driver to do. A connection counts as a job too, for as long as the driver
// keeps it open.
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
	timings    rules.Timings
	cluster    string
	maxMembers int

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
	// probeAt is the time of the next routine probes. Once it has passed, nextProbeTime picks a new time.
	probeAt time.Time
	// debtPaidAt is when the cluster's allowance of urgent jobs will be full again: see urgently.
	debtPaidAt time.Time
}

// New returns the machine of a cluster, which does nothing until it is [Wanted].
func New(now time.Time, cluster string, timings rules.Timings, maxMembers int) *Machine {
	m := &Machine{timings: timings, cluster: cluster, maxMembers: maxMembers, now: now, jobs: map[ID]job{}}
	m.refresh.periodicAt = now.Add(timings.Spread(timings.RefreshInterval))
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

// advance starts whatever is due and possible. The order matters: a member with new credentials may need the API server
// to be dialled, tunnels need the API server to serve, and any link may ask for a refresh.
func (m *Machine) advance() {
	m.followRoute()
	for _, l := range m.links() {
		m.followCredentials(l)
	}
	// The API server's link goes first, because its new connection may lead to another cluster, which drops the
	// members.
	m.advanceLink(m.api.link)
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
		m.followCredentials(l) // followRoute may have just made this link.
		m.advanceLink(l)
	}
}

// Deadline returns when the machine next needs a [Tick]. It ignores any time that is not after the latest step. That
// step did all the work that was due and possible, so work that is still overdue waits for some other event, and a Tick
// would not help.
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

// AtRest reports whether every link serves, and nothing is under way or has failed. Until the next event, a [Tick] then
// starts only routine work.
func (m *Machine) AtRest() bool {
	r := &m.refresh
	renewsSoon := !r.recheckAt.IsZero() && !r.recheckAt.After(m.Deadline().Add(m.timings.GiveWay()))
	if renewsSoon || !r.retryAt.IsZero() || r.afterFailure != nil || m.usesAPI() && m.api.link.isBusy() {
		return false
	}
	return !slices.ContainsFunc(m.etcd.members, (*link).isBusy)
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

// cancel stops the job with this ID, if there is one. If the job is a connection, its calls fail with cause. For any
// other job, cause may be nil.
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

// idleChecks is the least number of times that a cluster is checked for idleness in one IdleTimeout. A caller does not
// record when it used the cluster. It only sets a flag, which is cheaper than reading the clock, and each check reads
// that flag.
const idleChecks = 8

type idleness struct {
	// lastUse is the time of the latest Tick that found the cluster in use.
	lastUse time.Time
	checkAt time.Time
}

// checkIdle ends the cluster if it has been unused, or its Secret has been gone, for IdleTimeout.
func (m *Machine) checkIdle(used bool) {
	if used || m.defragmenting() {
		m.idleness.lastUse = m.now
	}
	timeout := m.timings.IdleTimeout
	m.idleness.checkAt = m.now.Add(timeout / idleChecks)

	// Only one Secret's absence can end the cluster: the kubeconfig's if the API server is used, and otherwise etcd's.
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

// usesAPI reports whether the API server is wanted and has a kubeconfig, in which case the state of its link is
// reported as the state of the whole cluster.
func (m *Machine) usesAPI() bool { return m.api.wanted && !m.api.absent }
