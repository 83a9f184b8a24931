package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file is about how a connection begins and ceases to serve.

const (
	// A connection that is lost within immediateDrop was of no use to anyone.
	// More than maxImmediateDrops in a row count as an outage.
	immediateDrop     = 5 * time.Millisecond
	maxImmediateDrops = 3
)

// connection is an open connection.
type connection struct {
	id          ID
	credentials Credentials
	openedAt    time.Time
	dialTook    time.Duration
	greeting    Dialled
}

// Use names a connection and the credentials that the connection had when a caller took it. Both are needed, because a
// connection can stay in service while its token changes.
type Use struct {
	Connection  ID
	Credentials Credentials
}

func (c *connection) isTunnel() bool { return isTunnel(c.credentials) && !c.greeting.ByFallback }

func (c *connection) use() Use { return Use{Connection: c.id, Credentials: c.credentials} }

// serving returns the phase of the link that still serves with use's connection and credentials, or nil.
func (m *Machine) serving(use Use) *serving {
	if l := m.jobs[use.Connection].link; l != nil {
		if s, ok := l.phase.(*serving); ok && s.use() == use {
			return s
		}
	}
	return nil
}

// serve gives callers a connection that a round has opened, and drains the previous connection. But if the previous
// connection works and only the token has changed, the previous connection stays and takes the new token, and the new
// connection is closed.
func (m *Machine) serve(l *link, next *connection, from *round) {
	// If the older credentials have connected first, the dial with the newest goes on, as a trial.
	var stillDialling dial
	if next.credentials != l.newest && isRunning(from.newest) {
		stillDialling, from.newest = from.newest, nil
	}
	m.cancelRound(from)

	old, wasServing := l.phase.(*serving)
	if wasServing {
		m.stopChecks(old)
	}
	s := &serving{connection: *next}
	s.probes.dueAt = m.nextProbeTime()
	unbroken := wasServing && old.handsOverTo(next)
	if l.member == nil && !unbroken {
		m.api.breaks++
	}
	if unbroken && !old.ailing && differOnlyInToken(old.credentials, next.credentials) {
		m.do(SwapToken{Connection: old.id, From: next.id})
		m.cancel(next.id, nil)
		s.connection = old.connection
		s.credentials, s.greeting = next.credentials, next.greeting
		s.probes.takeOver(&old.probes, m.now)
	} else {
		if wasServing {
			m.drain(l, old.id)
		}
		m.checkIdentity(l, next)
		m.resetBreaker(l)
		m.do(Serve{Link: l.id, Connection: next.id})
	}

	m.becomeServing(l, s)
	switch {
	case stillDialling != nil:
		s.trials.try(&round{newest: stillDialling})
	case l.inUse != l.newest, m.outdated(next), m.seeksVoter(l):
		s.trials.schedule(m.nextTrialAt(l, next), false)
	default:
		s.trials.schedule(m.now.Add(m.timings.Spread(m.trialInterval(s))), false)
	}
}

// reportConnected says that new connections to a link's server work. If that is
// the API server, the members that wait for a tunnel try again at once.
func (m *Machine) reportConnected(l *link) {
	m.report(l, Connected, nil)
	if l.member != nil {
		return
	}
	for _, member := range m.etcd.members {
		if member.tunnelled() {
			m.skipWait(member)
		}
	}
}

func (m *Machine) advanceServing(l *link, s *serving) {
	if l.member != nil {
		l.member.podAdvanced = false
	}
	m.advanceTrial(l, s)
	// The trial may have ended this connection, or put another in its place.
	if s, ok := l.phase.(*serving); ok {
		m.advanceProbe(l, s)
	}
}

func (m *Machine) drain(l *link, id ID) {
	m.jobs[id] = job{kind: drainingConnection, link: l}
	m.do(Drain{ID: id})
}

// stopChecks cancels the probe and the trial of a connection that ceases to serve or changes its token. Every caller
// who waits for either check gets the verdict Superseded.
func (m *Machine) stopChecks(s *serving) {
	if probe := s.probes.running; probe != nil {
		m.cancel(probe.id, nil)
	}
	m.cancelRound(s.trials.round())
	m.answerAll(&s.probes.requests, rules.Superseded)
	m.answerAll(&s.trials.requests, rules.Superseded)
}

// closeConnection closes the serving connection, if there is one, and fails its calls with cause. The function that
// calls closeConnection must set the link's next phase.
func (m *Machine) closeConnection(l *link, cause *rules.Error) {
	if s, ok := l.phase.(*serving); ok {
		m.stopChecks(s)
		m.cancel(s.id, cause)
	}
}

// replace finds a successor for a connection that has been closed or is draining. If a trial has opened a spare, the
// spare serves at once. Otherwise the link is paused, and until and routine are as for becomePaused.
func (m *Machine) replace(l *link, s *serving, until time.Time, routine bool) {
	var spare *connection
	if r := s.trials.round(); r != nil && spareOf(r.inUse) != nil {
		spare, r.inUse = spareOf(r.inUse), nil
	}
	m.stopChecks(s)
	l.becomePaused(until, routine)
	if spare != nil {
		m.serve(l, spare, &round{})
	}
}

// onLost handles the loss of the serving connection, or of a trial's spare.
func (m *Machine) onLost(l *link, e Lost) {
	s := l.phase.(*serving) // No other phase has a connection that is not draining.
	if e.ID != s.id {
		m.cancel(e.ID, nil)
		s.trials.round().inUse = spareLost{}
		return
	}

	m.drain(l, s.id)
	l.immediateDrops++
	if m.now.Sub(s.openedAt) > immediateDrop {
		l.immediateDrops = 0
	}
	if l.immediateDrops > maxImmediateDrops {
		m.stopChecks(s)
		m.trip(l, l.scope.Errorf(remoteerr.Unreachable, "the server closes each connection as soon as it is made"))
		return
	}
	m.replace(l, s, s.openedAt.Add(m.timings.Backoff(1)), false)
}

func (m *Machine) onCredentialsRefused(e CredentialsRefused) {
	if m.serving(e.Use) != nil {
		m.readAfterFailure(true)
	}
}
