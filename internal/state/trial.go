package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// trials open a new connection beside the serving connection. They bring newer credentials into use, and they find out
// whether new sockets fail, which calls that succeed on an old socket would hide. A trial is made every
// trialInterval, when the credentials change, when the server is ailing, and when a caller's own socket to the server
// has failed.
type trials struct {
	stage    stage
	requests requests
	// failures counts the consecutive trials in which a dial has failed, or which have found no better server.
	failures int
}

// stage is how far a trial has come.
type stage interface{ stage() }

// scheduled means that no trial is under way.
type scheduled struct {
	at     time.Time
	urgent bool
}

// trying means that a dial is under way. The newest credentials are dialled first. If they work, their connection
// serves, and the credentials in use are not dialled.
type trying struct{ *round }

// confirming means that the dials have ended, and that the trial waits for a probe that began after them. If the probe
// fails, the serving connection is replaced.
type confirming struct {
	*round
	after ID
}

// reconsidering means that the credentials in use have opened no connection, and that the trial waits for the Secrets
// to be read again before it reports the failure.
type reconsidering struct{ *round }

func (scheduled) stage()     {}
func (trying) stage()        {}
func (confirming) stage()    {}
func (reconsidering) stage() {}

// These are all the changes of a trial's stage.
func (t *trials) schedule(at time.Time, urgent bool) { t.stage = scheduled{at: at, urgent: urgent} }
func (t *trials) try(r *round)                       { t.stage = trying{round: r} }
func (t *trials) confirm(r *round, after ID)         { t.stage = confirming{round: r, after: after} }
func (t *trials) reconsider(r *round)                { t.stage = reconsidering{round: r} }

// round returns nil if no trial is under way.
func (t *trials) round() *round {
	switch s := t.stage.(type) {
	case trying:
		return s.round
	case confirming:
		return s.round
	case reconsidering:
		return s.round
	default:
		return nil
	}
}

func (t *trials) deadline() time.Time {
	switch s := t.stage.(type) {
	case scheduled:
		return s.at
	case reconsidering:
		return s.reread.until
	default:
		return time.Time{}
	}
}

func (m *Machine) onTrialRequested(e TrialRequested) {
	switch s := m.serving(e.Use); {
	case s == nil:
		m.answerNow(e.Waiter, rules.Superseded)
	case m.jobs[s.id].link.state == Degraded:
		// New connections are known to fail. Say so at once, and leave the next trial to wait for its backoff.
		m.answerNow(e.Waiter, rules.Failed)
	default:
		s.trials.requests.add(e.Waiter)
	}
}

// tryNewest handles a change of credentials on a serving link, by restarting or scheduling a trial.
func (m *Machine) tryNewest(l *link, s *serving) {
	t := &s.trials
	t.failures = 0
	if r := t.round(); r != nil {
		m.forgetNewest(r)
		t.try(r)
	} else if l.newest != l.inUse {
		t.schedule(m.nextTrialAt(l, &s.connection), true)
	}
}

func (m *Machine) trialIsDue(s *serving) bool {
	next, between := s.trials.stage.(scheduled)
	return between && (m.due(next.at) || s.trials.requests.pending)
}

// advanceTrial takes a trial through as many stages as it can.
func (m *Machine) advanceTrial(l *link, s *serving) {
	t := &s.trials
	if stage, ok := t.stage.(trying); ok {
		m.advanceTrying(l, s, stage.round)
	}
	if stage, ok := t.stage.(confirming); ok && s.probes.survived > stage.after {
		m.confirmTrial(l, s, stage.round)
	}
	if stage, ok := t.stage.(reconsidering); ok {
		m.advanceReconsidering(l, s, stage.round)
	}
	// A trial that has just ended may be followed by one that is due already.
	if s, ok := l.phase.(*serving); ok && m.trialIsDue(s) && m.canDial(l) {
		r := &round{urgent: s.trials.stage.(scheduled).urgent || len(s.trials.requests.next) > 0}
		s.trials.try(r)
		s.trials.requests.begin()
		m.advanceTrying(l, s, r)
	}
}

// advanceTrying starts a trial's dials. Once they have ended, it serves a spare that is better than the serving
// connection, or else moves the trial to its next stage.
func (m *Machine) advanceTrying(l *link, s *serving, r *round) {
	m.dialNewest(l, r)
	if r.inUse == nil && !isRunning(r.newest) {
		r.inUse = m.startDial(l, l.inUse, r.urgent)
	}
	switch spare := spareOf(r.inUse); {
	case isRunning(r.newest), isRunning(r.inUse):
	case spare != nil && m.isBetter(spare, s):
		r.inUse = nil
		m.serve(l, spare, r)
	case m.hasMovedAway(l, r):
		m.askForReread(l, r, r.failure())
		s.trials.reconsider(r)
	default:
		s.probes.requests.add(nobody)
		s.trials.confirm(r, m.lastID)
	}
}

// isBetter reports whether a spare should take the place of the serving connection. It should if the serving connection
// is an outdated tunnel, if the spare leads to another cluster, if the serving server is ailing and the spare's is
// ready, if the spare's server lets probes ask a question that shows more (an earlier [rules.Question]), or if the
// spare is a tunnel and the serving connection uses the fallback.
func (m *Machine) isBetter(spare *connection, s *serving) bool {
	now, next := s.greeting.Server, spare.greeting.Server
	return m.outdated(&s.connection) || differ(now, next) ||
		s.ailing && !next.Unready ||
		next.Question < now.Question ||
		s.greeting.ByFallback && !spare.greeting.ByFallback
}

// hasMovedAway reports whether the API server's address or credentials have changed, and neither the old nor the new
// ones open a connection. The serving connection is then given up although it works, because staying on old sockets
// would hide the move. An etcd member's connection is kept, because it may be the only way left to repair etcd. A
// failure that the API server's etcd may have caused does not count as a move.
func (m *Machine) hasMovedAway(l *link, r *round) bool {
	if l.member != nil || failureOf(r.newest) == nil || failureOf(r.inUse) == nil {
		return false
	}
	return failureOf(r.inUse).Reason != remoteerr.StorageUnavailable && !m.defragmenting()
}

// confirmTrial goes on with a trial after the serving connection has survived a probe.
func (m *Machine) confirmTrial(l *link, s *serving, r *round) {
	t := &s.trials
	if cause := failureOf(r.inUse); cause != nil {
		m.askForReread(l, r, cause)
		if t.failures > 0 {
			// The previous trial was unsuccessful too, so report this failure without waiting for the re-read.
			r.reread.until = m.now
		}
		t.reconsider(r)
		return
	}

	m.cancelDial(r.inUse) // The spare was only a test.
	l.rejected = failureOf(r.newest)
	switch {
	case l.rejected != nil:
		m.readAfterFailure(false)
		m.backOff(t)
	case s.ailing, m.seeksVoter(l):
		m.backOff(t)
	default:
		t.failures = 0
		t.schedule(m.now.Add(m.timings.Jitter(m.trialInterval(s))), false)
	}
	if l.state != Connected {
		m.reportConnected(l)
	}
	m.answer(&t.requests, rules.Passed)
}

// advanceReconsidering ends a failed trial once its wait for the re-read is over. The link goes down if the API server
// has moved away, and is otherwise Degraded.
func (m *Machine) advanceReconsidering(l *link, s *serving, r *round) {
	cause := failureOf(r.inUse)
	if m.hasMovedAway(l, r) {
		cause = r.failure()
	}
	switch cause := m.afterReread(l, r, cause); {
	case cause == nil:
	case m.hasMovedAway(l, r):
		m.closeConnection(l, cause)
		m.trip(l, cause)
	default:
		l.rejected = failureOf(r.newest)
		m.backOff(&s.trials)
		m.report(l, Degraded, cause)
		m.answerAll(&s.trials.requests, rules.Failed)
	}
}

func (m *Machine) backOff(t *trials) {
	t.failures++
	t.schedule(m.now.Add(m.timings.Backoff(t.failures)), false)
}

// trialInterval returns the time between routine trials. A tunnel's are rarer. They cost both ends the most, and one
// that fails changes nothing for callers and is no event: the open tunnel goes on serving.
func (m *Machine) trialInterval(s *serving) time.Duration {
	if s.isTunnel() {
		return 3 * m.timings.RefreshInterval
	}
	return m.timings.RefreshInterval
}
