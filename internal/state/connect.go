package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has the phases in which a link has credentials and no connection.

// apiOutage returns the API server's failure if the link can reach its server only through a tunnel. Otherwise, or if
// the API server has not failed, it returns nil.
func (m *Machine) apiOutage(l *link) *rules.Error {
	if !l.needsAPI() {
		return nil
	}
	return m.apiFailure()
}

// apiFailure returns why the API server is down, or nil if it serves or callers are waiting for it to connect.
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

// canDial reports whether a link can be dialled now. A tunnel needs the API server to serve. A member that also has a
// fallback address waits until the API server has either connected or failed.
func (m *Machine) canDial(l *link) bool {
	_, apiServes := m.api.link.phase.(*serving)
	return apiServes || !l.tunnelled() || !l.needsAPI() && m.apiFailure() != nil
}

// dialIsDue reports whether a link would dial now, if canDial allowed it.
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

// advanceWaiting advances a link in the phase paused, blocked or down.
func (m *Machine) advanceWaiting(l *link) {
	if l.member != nil && l.member.podAdvanced {
		l.member.podAdvanced = false
		m.skipWait(l)
	}
	wasDown, retry := l.phase.(down)
	wasPaused, _ := l.phase.(paused)
	switch outage, due := m.apiOutage(l), m.dialIsDue(l); {
	case outage != nil && (due || !retry):
		m.becomeBlocked(l, outage)
	case due && m.canDial(l):
		m.advanceDialling(l, l.becomeDialling(&round{urgent: wasDown.urgent || !retry && !wasPaused.routine}))
	}
}

// advanceDialling dials with the newest credentials and with the credentials in use at the same time, so that a dial
// that gets no answer does not delay the other. The first connection that works serves.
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
		// A caller's defragmentation may be what stalls the API server's etcd. So dial again after a pause, and do not
		// report the API server as down.
		l.becomePaused(m.now.Add(m.timings.Backoff(1)), false)
	case !p.backoffEnds.IsZero() && isMembersRefusal(p.failure()):
		m.resumeBackoff(l, p)
	case p.retry:
		m.trip(l, p.failure())
	default:
		m.becomeRereading(l, p.round)
		m.advanceRereading(l, rereading{round: p.round})
	}
}

// failure returns why a round has failed. Users are most likely to be looking at the newest credentials, so it prefers
// the error of the dial that used them.
func (r *round) failure() *rules.Error { return cmp.Or(failureOf(r.newest), failureOf(r.inUse)) }

func (m *Machine) advanceRereading(l *link, p rereading) {
	if cause := m.afterReread(l, p.round, p.failure()); cause != nil {
		m.trip(l, cause)
	}
}

// onTripped handles a breaker that has opened. Stale credentials look just like an outage, so every trip has the
// credentials read again.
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
			// The calls failed with the credentials in use. Newer ones have yet to be tried, so dial without a backoff.
			m.skipWait(l)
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

// RefusedBefore reports whether the link is down because its member refused a dial, and that dial was before t.
// [ConnectRequested] then brings the next dial forward.
func (l *LinkView) RefusedBefore(t time.Time) bool {
	return l.State == Down && isMembersRefusal(l.Err) && l.LastProbe.Before(t)
}
