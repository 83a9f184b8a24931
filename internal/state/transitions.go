package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file has every change of a link's phase. contributing/architecture.md says when each is made.

// becomePaused has a link wait for the time until, and then dial. routine is set if the dial will probably time out.
func (l *link) becomePaused(until time.Time, routine bool) {
	l.phase = paused{until: until, routine: routine}
}

// becomeBlocked has a member wait for the API server. The member is not at fault, so its breaker closes.
func (m *Machine) becomeBlocked(l *link, outage *rules.Error) {
	was, already := l.phase.(blocked)
	if already && was.by == outage {
		return
	}
	if !already {
		m.resetBreaker(l)
	}
	l.phase = blocked{by: outage}
	m.report(l, Down, l.scope.Wrap(outage))
}

// becomeDialling begins or resumes a round. A round after the phase down is a retry, and the breaker stays open.
func (l *link) becomeDialling(r *round) dialling {
	was, retry := l.phase.(down)
	p := dialling{round: r, retry: retry, backoffEnds: was.backoffEnds}
	l.phase = p
	return p
}

// becomeRereading keeps a round's failure from callers while the Secrets are read again.
func (m *Machine) becomeRereading(l *link, r *round) {
	m.askForReread(l, r, r.failure())
	l.phase = rereading{round: r}
}

// becomeServing gives callers a connection that has just been opened.
func (m *Machine) becomeServing(l *link, s *serving) {
	l.phase, l.inUse, l.lastProbe, l.lastSuccess = s, s.credentials, m.now, m.now
	if l.inUse == l.newest {
		l.rejected = nil
	}
	m.reportConnected(l)
}

// becomeDown refuses callers until the next retry. The backoff grows with each consecutive trip.
func (m *Machine) becomeDown(l *link, cause *rules.Error) {
	l.trips++
	l.phase = down{retryAt: m.now.Add(m.timings.Backoff(l.trips))}
	m.report(l, Down, cause)
}

// trip opens the breaker and calls becomeDown. It is for a failure that the machine has found, rather than callers.
func (m *Machine) trip(l *link, cause *rules.Error) {
	m.do(Trip{Link: l.id, Cause: cause})
	l.immediateDrops, l.lastProbe = 0, m.now
	m.becomeDown(l, cause)
}

// skipWait has a link that is paused or down dial at once, because something on
// the way to its server has changed.
func (m *Machine) skipWait(l *link) {
	switch l.phase.(type) {
	case paused:
		l.becomePaused(m.now, false)
	case down:
		l.phase = down{retryAt: m.now, urgent: true}
	}
}

// interruptBackoff makes a dial due at once for a member that refused its last connection, to see whether it still
// refuses.
func (m *Machine) interruptBackoff(l *link, p down) {
	l.phase = down{retryAt: m.now, urgent: true, backoffEnds: p.retryAt}
}

// resumeBackoff follows interruptBackoff if the member still refuses. The backoff keeps its original end.
func (m *Machine) resumeBackoff(l *link, p dialling) {
	l.phase, l.lastProbe = down{retryAt: p.backoffEnds}, m.now
}

// becomeWithdrawn takes a link's credentials away, and closes all that they opened.
func (m *Machine) becomeWithdrawn(l *link, cause *rules.Error) {
	was, already := l.phase.(withdrawn)
	if already && was.cause == cause {
		return
	}
	if !already {
		m.stop(l, l.scope.Wrap(cause))
		m.resetBreaker(l)
		if l.member == nil {
			m.closeTunnels(cause)
		}
		l.newest, l.inUse, l.rejected = nil, nil, nil
	}
	l.phase = withdrawn{cause: cause}
	if rules.ForbidsDialling(cause) {
		m.report(l, NotReady, l.scope.Wrap(cause))
		return
	}
	m.report(l, Down, l.scope.Wrap(cause))
	l.lastProbe = m.now
	l.failedReads++
}

func (m *Machine) resetBreaker(l *link) {
	l.trips = 0
	m.do(ResetBreaker{Link: l.id})
}

// report sets the state that users see.
func (m *Machine) report(l *link, state State, cause *rules.Error) {
	if state != l.state {
		l.since = m.now
	}
	if state != Down {
		l.failedReads = 0
	}
	l.state, l.cause = state, cause
}
