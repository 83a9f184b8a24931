package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// probes check that the serving connection works: every ProbeInterval, and
// whenever a call is slow or fails.
type probes struct {
	running  *probe // nil between probes
	dueAt    time.Time
	requests requests
	// survived is the latest probe after which the connection was kept.
	survived ID
	standing Standing
}

type probe struct {
	id    ID
	began time.Time
}

// Standing is how far a serving connection can be relied on to answer.
type Standing int

const (
	// Responsive means that nothing speaks against it.
	Responsive Standing = iota
	// Suspected means that a probe was asked for and has not passed yet.
	Suspected
	// Overdue means that a probe has gone unanswered for OverdueAfter.
	Overdue
)

// OverdueAfter is when a probe that has no answer yet counts as slow.
func (t Timings) OverdueAfter() time.Duration { return t.ProbeTimeout / 4 }

// health is what a probe says about its connection.
type health int

const (
	// healthy keeps the connection.
	healthy health = iota
	// busy keeps it too. Bytes still arrive, so either the path is full or the
	// server is at work, as a member is while it defragments.
	busy
	// silent closes it at once, which fails its calls.
	silent
	// unfit drains it: the server may well finish the calls that it has taken.
	unfit
)

// judgeProbe is the one place that decides what a probe's result means. opened
// is what the server was when the connection was opened.
func judgeProbe(e Probed, opened Server) health {
	switch {
	case e.TimedOut && e.Receiving:
		return busy
	case e.TimedOut:
		return silent
	case e.Err != nil:
		return unfit
	case e.Reply == nil: // An etcd member has answered, if only with a refusal.
		return healthy
	case e.Reply.ProofFailure() != nil:
		return unfit
	case e.Reply.Identity != "" && e.Reply.Identity != opened.Identity:
		return unfit // The dial that follows finds out which cluster this is.
	default:
		return healthy
	}
}

func (m *Machine) onProbed(l *link, e Probed) {
	m.finish(e.ID)
	s := l.phase.(*serving) // Its probe is cancelled when a link leaves this phase.
	p := &s.probes
	p.running, p.dueAt = nil, m.now.Add(m.timings.Jitter(m.timings.ProbeInterval))
	l.lastProbe = m.now

	switch judgeProbe(e, s.proof.Server) {
	case healthy:
		p.survived, p.standing, l.lastSuccess, l.immediateDrops = e.ID, Responsive, m.now, 0
		if p.requests.pending {
			p.standing = Suspected
		}
		if e.Member != nil {
			m.learnStatus(l, *e.Member)
		}
		m.do(CountSuccess{Link: l.id})
		m.answer(&p.requests, Passed)
	case busy:
		p.survived = e.ID
		m.answer(&p.requests, Slow)
	case silent:
		m.cancel(s.id, l.scope.Errorf(remoteerr.Timeout, "the connection went silent: no answer to a probe in %v", m.timings.ProbeTimeout))
		m.replace(l, s, m.now)
	case unfit:
		m.drain(l, s.id)
		m.replace(l, s, m.now)
	}
}

func (m *Machine) onProbeRequested(e ProbeRequested) {
	s := m.serving(e.Use)
	if s == nil {
		m.answerNow(e.Waiter, Superseded)
		return
	}
	s.probes.suspect(e.Waiter)
}

// suspect asks for a probe, and has callers prefer other members meanwhile.
func (p *probes) suspect(waiter Waiter) {
	p.requests.add(waiter)
	p.standing = max(p.standing, Suspected)
}

func (m *Machine) advanceProbe(l *link, s *serving) {
	p := &s.probes
	switch {
	case p.running != nil:
		if m.due(p.deadline(m.timings)) {
			p.standing = Overdue
		}
	case !p.requests.pending && !m.due(p.dueAt):
	case !p.requests.pending && m.now.Sub(l.lastSuccess) < m.timings.ProbeInterval/2:
		// A caller has just had an answer, which is as good as a routine probe.
		p.dueAt = l.lastSuccess.Add(m.timings.Jitter(m.timings.ProbeInterval))
	default:
		p.requests.begin()
		p.running = &probe{id: m.begin(probingServer, l), began: m.now}
		m.do(Probe{ID: p.running.id, Connection: s.id})
	}
}

func (p *probes) deadline(t Timings) time.Time {
	if p.running != nil {
		return p.running.began.Add(t.OverdueAfter())
	}
	return p.dueAt
}
