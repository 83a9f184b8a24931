package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file has every change of a link's phase. docs/architecture.md says when each is made.

// becomePaused has a link dial at a time. routine is set if that dial will most likely wait in vain.
func (l *link) becomePaused(until time.Time, routine bool) {
	l.phase = paused{until: until, routine: routine}
}

// becomeBlocked has a member wait for the API server. That is no fault of the member, so its breaker closes.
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

// becomeDialling begins or resumes a round. After the phase down that is a retry, and the breaker stays open.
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

// becomeDown refuses callers until the next retry. Each time in a row, the backoff is longer.
func (m *Machine) becomeDown(l *link, cause *rules.Error) {
	l.trips++
	l.phase = down{retryAt: m.now.Add(m.timings.Backoff(l.trips))}
	m.report(l, Down, cause)
}

// trip is becomeDown for a failure that the machine has found itself. The breaker has yet to open.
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

// interruptBackoff has a member that refuses dialled now, to see whether it still does.
func (m *Machine) interruptBackoff(l *link, p down) {
	l.phase = down{retryAt: m.now, urgent: true, backoffEnds: p.retryAt}
}

// resumeBackoff follows interruptBackoff if the member still refuses. The backoff is no longer than it was.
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
