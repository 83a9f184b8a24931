package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has the phases in which a link has credentials and no connection.

// apiOutage returns why a link cannot reach its server, if that is for want of
// the API server.
func (m *Machine) apiOutage(l *link) *rules.Error {
	if !l.needsAPI() {
		return nil
	}
	return m.apiFailure()
}

// apiFailure returns why no tunnel opens, or nil if one may yet.
func (m *Machine) apiFailure() *rules.Error {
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
		m.becomeBlocked(l, outage)
	case due && m.canDial(l):
		m.advanceDialling(l, l.becomeDialling(&round{urgent: wasDown.urgent || !retry && !wasPaused.routine}))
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
		m.becomeBlocked(l, outage)
	case l.member == nil && !p.retry && m.defragmenting() && p.failure().Reason == remoteerr.StorageUnavailable:
		l.becomePaused(m.now.Add(m.timings.Backoff(1)), false) // Our own caller is holding up its etcd.
	case !p.backoffEnds.IsZero() && isMembersRefusal(p.failure()):
		m.resumeBackoff(l, p)
	case p.retry:
		m.trip(l, p.failure())
	default:
		m.becomeRereading(l, p.round)
		m.advanceRereading(l, rereading{round: p.round})
	}
}

// failure returns why a round has failed. Users are most likely to be looking
// at the newest credentials, so theirs comes first.
func (r *round) failure() *rules.Error { return cmp.Or(failureOf(r.newest), failureOf(r.inUse)) }

func (m *Machine) advanceRereading(l *link, p rereading) {
	if cause := m.afterReread(l, p.round, p.failure()); cause != nil {
		m.trip(l, cause)
	}
}

// onTripped takes in an open breaker. Stale credentials look just like an
// outage, so every trip has them read again.
func (m *Machine) onTripped(e Tripped) {
	l := m.link(e.Link)
	if l == nil {
		return
	}
	m.readAfterFailure(false)
	switch l.phase.(type) {
	case *serving, paused: // The machine has not asked for this trip, so callers' failures have opened the breaker.
		cause := l.scope.Wrap(e.Cause)
		cause.BreakerOpen = false
		m.closeConnection(l, cause)
		m.becomeDown(l, cause)
		if l.newest != l.inUse && l.rejected == nil {
			m.skipWait(l) // The failures say nothing of credentials that are yet to be tried.
		}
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
			m.interruptBackoff(l, p)
		}
	}
}

func isMembersRefusal(cause *rules.Error) bool {
	return cause != nil && cause.Target == remoteerr.Etcd && cause.Reason == remoteerr.Refused
}

// RefusedBefore reports whether the link is down because a member refused a dial
// before a time. [ConnectRequested] then brings the next dial forward.
func (l *LinkView) RefusedBefore(t time.Time) bool {
	return l.State == Down && isMembersRefusal(l.Err) && l.LastProbe.Before(t)
}
