package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has the phases in which a link has credentials and no connection.

// apiOutage returns why a link cannot reach its server, if that is for want of
// the API server.
func (m *Machine) apiOutage(l *link) *Error {
	if !l.needsAPI() {
		return nil
	}
	return m.apiFailure()
}

// apiFailure returns why no tunnel opens, or nil if one may yet.
func (m *Machine) apiFailure() *Error {
	switch p := m.api.link.phase.(type) {
	case withdrawn, down:
		return m.api.link.cause
	case dialling:
		if p.retry {
			return m.api.link.cause
		}
	}
	return nil
}

// canDial reports whether the way to a link's server is open. A fallback waits
// until the API server has either connected or failed.
func (m *Machine) canDial(l *link) bool {
	_, apiServes := m.api.link.phase.(*serving)
	return apiServes || !l.tunnelled() || !l.needsAPI() && m.apiFailure() != nil
}

// dialIsDue reports whether a link would dial now, if the way were open.
func (m *Machine) dialIsDue(l *link) bool {
	switch p := l.phase.(type) {
	case paused:
		return m.due(p.until) || l.member == nil && slices.ContainsFunc(m.etcd.members, m.needsTunnel)
	case blocked:
		return true
	case down:
		return m.due(p.retryAt)
	case *serving:
		return m.trialIsDue(p)
	default:
		return false
	}
}

func (m *Machine) needsTunnel(l *link) bool { return l.tunnelled() && m.dialIsDue(l) }

// advanceWaiting serves the phases paused, blocked and down.
func (m *Machine) advanceWaiting(l *link) {
	wasDown, retry := l.phase.(down)
	wasPaused, _ := l.phase.(paused)
	switch outage, due := m.apiOutage(l), m.dialIsDue(l); {
	case outage != nil && (due || !retry):
		m.block(l, outage)
	case due && m.canDial(l):
		p := dialling{round: &round{urgent: wasDown.urgent || !retry && !wasPaused.routine}, retry: retry, backoffEnds: wasDown.backoffEnds}
		l.phase = p
		m.advanceDialling(l, p)
	}
}

// advanceDialling dials with both sets of credentials at once, so that the
// silence of one does not delay the other. The first that works serves.
func (m *Machine) advanceDialling(l *link, p dialling) {
	m.dialNewest(l, p.round)
	if p.inUse == nil {
		p.inUse = m.startDial(l, l.inUse, p.urgent)
	}
	if isRunning(p.newest) || isRunning(p.inUse) {
		return
	}
	switch outage := m.apiOutage(l); {
	case outage != nil:
		m.block(l, outage)
	case l.member == nil && !p.retry && m.defragmenting() && p.failure().Reason == remoteerr.StorageUnavailable:
		l.phase = paused{until: m.now.Add(m.timings.Backoff(1))} // Our own caller is holding up its etcd.
	case !p.backoffEnds.IsZero() && isMembersRefusal(p.failure()):
		l.phase, l.lastProbe = down{retryAt: p.backoffEnds}, m.now
	case p.retry:
		m.trip(l, p.failure())
	default:
		m.askForReread(l, p.round, p.failure())
		l.phase = rereading{round: p.round}
		m.advanceRereading(l, rereading{round: p.round})
	}
}

// failure returns why a round has failed. Users are most likely to be looking
// at the newest credentials, so theirs comes first.
func (r *round) failure() *Error { return cmp.Or(failureOf(r.newest), failureOf(r.inUse)) }

func (m *Machine) advanceRereading(l *link, p rereading) {
	if cause := m.afterReread(l, p.round, p.failure()); cause != nil {
		m.trip(l, cause)
	}
}

func (m *Machine) block(l *link, outage *Error) {
	was, already := l.phase.(blocked)
	if already && was.by == outage {
		return
	}
	if !already {
		m.do(ResetBreaker{Link: l.id})
	}
	l.phase = blocked{by: outage}
	m.report(l, Down, l.scope.Wrap(outage))
}

// trip opens the breaker of a link that has no connection and cannot get one.
func (m *Machine) trip(l *link, cause *Error) {
	m.do(Trip{Link: l.id, Cause: cause})
	l.phase, l.immediateDrops, l.lastProbe = down{}, 0, m.now
	m.report(l, Down, cause)
}

// onTripped takes in an open breaker. Stale credentials look just like an
// outage, so every trip has them read again.
func (m *Machine) onTripped(e Tripped) {
	l := m.link(e.Link)
	if l == nil {
		return
	}
	m.readAfterFailure(false)
	switch p := l.phase.(type) {
	case down:
		if p.retryAt.IsZero() {
			l.phase = down{retryAt: e.RetryAt}
		}
	case *serving, paused: // Callers' failures have opened it.
		cause := l.scope.Wrap(e.Cause)
		cause.BreakerOpen = false
		m.closeConnection(l, cause)
		l.phase = down{retryAt: e.RetryAt}
		m.report(l, Down, cause)
		if l.newest != l.inUse && l.rejected == nil {
			m.skipWait(l) // The failures say nothing of credentials that are yet to be tried.
		}
	}
}

// skipWait has a link that is paused or down dial at once, because something on
// the way to its server has changed.
func (m *Machine) skipWait(l *link) {
	switch l.phase.(type) {
	case paused:
		l.phase = paused{until: m.now}
	case down:
		l.phase = down{retryAt: m.now, urgent: true}
	}
}

func (m *Machine) onConnectRequested(e ConnectRequested) {
	l := m.link(e.Link)
	if l == nil {
		return
	}
	switch p := l.phase.(type) {
	case paused:
		m.skipWait(l)
	case down:
		if isMembersRefusal(l.cause) && !m.due(p.retryAt) {
			l.phase = down{retryAt: m.now, urgent: true, backoffEnds: p.retryAt}
		}
	}
}

func isMembersRefusal(cause *Error) bool {
	return cause != nil && cause.Target == remoteerr.Etcd && cause.Reason == remoteerr.Refused
}

// RefusedBefore reports whether the link is down because a member refused a dial
// before a time. [ConnectRequested] then brings the next dial forward.
func (l *LinkView) RefusedBefore(t time.Time) bool {
	return l.State == Down && isMembersRefusal(l.Err) && l.LastProbe.Before(t)
}
