package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// link is the pool's lasting tie to one server: the API server or an etcd
// member. Connections come and go under it.
type link struct {
	id     ID
	scope  rules.Scope
	member *member // nil for the API server
	phase  phase

	// inUse are the credentials that last opened a connection or, until any have, the credentials that the link began
	// with. newest are the cluster's newest credentials, as the link last saw them. While the two differ, both are
	// dialled, and rejected is the error of a trial's dial with newest, if that dial has failed.
	inUse, newest Credentials
	rejected      *rules.Error

	// immediateDrops counts the connections in a row that broke as soon as
	// they were open.
	immediateDrops int
	// trips counts the times that the link has gone down since its breaker was last closed.
	trips int

	// The rest is what users are told.
	state                  State
	since                  time.Time
	cause                  *rules.Error
	lastProbe, lastSuccess time.Time
	failedReads            int // consecutive reads that have left the link with no credentials
}

// phase is the step that a link has reached in its life. Each phase's type holds only the data of that phase.
type phase interface{ phase() }

// unread is the first phase: the credentials have not been read yet.
type unread struct{}

// withdrawn means that there are no credentials: their Secret is gone or was
// never usable, or the profile forbids dialling. Callers are refused.
type withdrawn struct{ cause *rules.Error }

// paused means that a dial is to come. The dial waits for the time until, so that a server that drops every new
// connection is not dialled in a tight loop. A caller who needs the link ends that wait. If the dial needs a tunnel, it
// also waits for the API server.
type paused struct {
	until time.Time
	// routine is set if the server has stopped answering. The dial will then most likely time out, so it is not urgent.
	routine bool
}

// blocked means that the member needs a tunnel and the API server is down. The member is not at fault, so its breaker
// is closed. Callers get the API server's error.
type blocked struct{ by *rules.Error }

// dialling means that there is no connection and a round of dials is under way. Callers wait for the round, unless it
// is a retry after the phase down: then the breaker is still open, and they are refused.
type dialling struct {
	*round
	retry bool
	// backoffEnds is copied from the phase down, if this is a retry.
	backoffEnds time.Time
}

// rereading means that the dials have failed, and that the failure is kept from callers while the credentials are read
// again. If the read finds newer credentials that work, callers see no failure at all.
type rereading struct{ *round }

// down means that the breaker is open. Callers are refused at once.
type down struct {
	retryAt time.Time
	// urgent is set if the backoff was cut short, because something has changed.
	urgent bool
	// backoffEnds is set only if the backoff was interrupted because a caller asked whether a member still refuses
	// connections. It holds the original retryAt. If the member still refuses, the backoff resumes and ends at this
	// time.
	backoffEnds time.Time
}

// serving means that callers have a connection. Probes check that this connection works, and trials check that a new
// connection could be opened. A probe and a trial can run at the same time.
type serving struct {
	connection
	probes probes
	trials trials
	// ailing is set while the server answers but is not ready, or cannot reach its etcd during a defragmentation. The
	// link then moves to a better server as soon as a trial finds one.
	ailing bool
}

func (unread) phase()    {}
func (withdrawn) phase() {}
func (paused) phase()    {}
func (blocked) phase()   {}
func (dialling) phase()  {}
func (rereading) phase() {}
func (down) phase()      {}
func (*serving) phase()  {}

// State is a link's condition, as users see it. A link keeps its State while it is paused, dialling or rereading, so a
// quick reconnect is not announced.
type State string

// The states. Package etcdpool says what each means.
const (
	NotReady   State = "NotReady"
	Connecting State = "Connecting"
	Connected  State = "Connected"
	Degraded   State = "Degraded"
	Down       State = "Down"
)

// Up reports whether calls can be made.
func (s State) Up() bool { return s == Connected || s == Degraded }

func (m *Machine) newLink(scope rules.Scope, member *member) *link {
	return &link{id: m.newID(), scope: scope, member: member, phase: unread{}, state: Connecting, since: m.now}
}

func (l *link) tunnelled() bool { return l.member != nil && l.member.endpoint.Tunnelled() }

// needsAPI reports whether a tunnel is the only way to the link's server.
func (l *link) needsAPI() bool { return l.tunnelled() && l.member.endpoint.Fallback.Address == "" }

func (l *link) defragmenting() bool { return l.member != nil && l.member.defragmentations > 0 }

// isBusy reports false if the link serves with the newest credentials, and has no probe or trial under way and none to repeat.
func (l *link) isBusy() bool {
	s, serves := l.phase.(*serving)
	return !serves || s.ailing || l.inUse != l.newest || s.probes.running != nil || s.trials.round() != nil || s.trials.failures > 0
}

// advanceLink makes each transition that is due. One may lead to the next.
func (m *Machine) advanceLink(l *link) {
	m.advancePhase(l)
	if l.newest != nil && l.newest != m.newest(l) { // A change of credentials had to wait for a round to end.
		m.followCredentials(l)
		m.advancePhase(l)
	}
}

func (m *Machine) advancePhase(l *link) {
	switch p := l.phase.(type) {
	case paused, blocked, down:
		m.advanceWaiting(l)
	case dialling:
		m.advanceDialling(l, p)
	case rereading:
		m.advanceRereading(l, p)
	case *serving:
		m.advanceServing(l, p)
	}
}

// deadlines returns the times at which the link may have something to do.
func (l *link) deadlines(t rules.Timings) [2]time.Time {
	switch p := l.phase.(type) {
	case paused:
		return [2]time.Time{p.until}
	case down:
		return [2]time.Time{p.retryAt}
	case rereading:
		return [2]time.Time{p.reread.until}
	case *serving:
		return [2]time.Time{p.probes.deadline(t), p.trials.deadline()}
	default:
		return [2]time.Time{}
	}
}

// stop ends all that a link has under way, and closes its connections. Calls on them fail with cause. The function that
// calls stop must set the link's next phase.
func (m *Machine) stop(l *link, cause *rules.Error) {
	m.cancelAll(l, cause)
	if s, ok := l.phase.(*serving); ok {
		m.stopChecks(s)
	}
}
