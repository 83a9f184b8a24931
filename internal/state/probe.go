package state

import (
	"cmp"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// probes check that the serving connection works: every ProbeInterval, and whenever a call is slow or fails. An etcd
// member's answer to a caller postpones the periodic probe.
type probes struct {
	running  *probe // nil between probes
	dueAt    time.Time
	requests requests
	// survived is the latest probe after which the connection was kept.
	survived       ID
	responsiveness Responsiveness
	// interrupted is the start time of a probe that was cancelled by a change of token, or zero.
	interrupted time.Time
}

// takeOver carries the schedule of probes over from old, when a connection stays in service with a new token. If a
// probe was still unanswered, a new probe is made at once, and becomes overdue when the cancelled probe would have.
func (p *probes) takeOver(old *probes, now time.Time) {
	p.dueAt = old.dueAt
	if old.running != nil {
		p.dueAt, p.interrupted = now, old.running.began
	}
}

type probe struct {
	id    ID
	began time.Time
}

// Responsiveness is how far a serving connection can be relied on to answer.
type Responsiveness int

const (
	// Responsive means that there is no reason to doubt the connection.
	Responsive Responsiveness = iota
	// Suspected means that a probe was asked for and has not passed yet.
	Suspected
	// Overdue means that a probe has gone unanswered for OverdueAfter.
	Overdue
)

// health is what a probe says about its connection.
type health int

const (
	// healthy keeps the connection.
	healthy health = iota
	// busy also keeps the connection. The server throttles us, or the probe has timed out while bytes still arrive:
	// either the network path is saturated or the server is at work, as a member is while it defragments.
	busy
	// ailing keeps the connection until a trial finds a better server. The API server is not ready, or it cannot reach
	// its etcd while a caller defragments a member.
	ailing
	// silent means that the probe has timed out and no bytes have arrived. It closes the connection at once, which
	// fails its calls.
	silent
	// unfit is any other failure, or an answer from another cluster. The connection is drained and not closed, because
	// the server may well finish the calls that it has taken. The dial that follows finds a better server, or says what
	// is wrong.
	unfit
)

// judgeProbe is the one place that decides what a probe's result means. known identifies the cluster that calls have
// gone to so far. defragmenting is set while one of our callers defragments a member, which may stall the API server's
// etcd.
func judgeProbe(e Probed, known Server, defragmenting bool) health {
	api := e.Evidence
	switch {
	case api != nil && api.Failure() != nil && api.BlamesStorage() && defragmenting:
		return ailing
	case e.TimedOut && api != nil && api.PathIsClear():
		return unfit
	case e.TimedOut && e.Receiving:
		return busy
	case e.TimedOut:
		return silent
	case e.Err != nil:
		return unfit
	case api == nil: // An etcd member has answered, if only with a refusal.
		return healthy
	case api.Failure() != nil, differ(known, Server{Identity: api.Identity()}):
		return unfit
	case api.Unready():
		return ailing
	case api.Throttled():
		return busy
	default:
		return healthy
	}
}

func (m *Machine) onProbed(l *link, e Probed) {
	m.finish(e.ID)
	s := l.phase.(*serving) // The link must be serving, because leaving that phase cancels the probe.
	p := &s.probes
	p.running, p.dueAt = nil, m.nextProbeTime()
	l.lastProbe = m.now

	switch judgeProbe(e, m.api.known, m.defragmenting()) {
	case healthy:
		p.survived, p.responsiveness, l.lastSuccess, l.immediateDrops = e.ID, Responsive, m.now, 0
		if p.requests.pending {
			p.responsiveness = Suspected
		}
		s.ailing = false
		if e.Evidence != nil {
			s.greeting.Server.Question = e.Evidence.Next()
			m.api.known.Identity = cmp.Or(m.api.known.Identity, e.Evidence.Identity())
		}
		if e.Member != nil {
			m.learnStatus(l, *e.Member)
			m.hearFromMember(e.Member)
		}
		m.do(CountSuccess{Link: l.id})
		m.answer(&p.requests, rules.Passed)
	case busy:
		p.survived = e.ID
		m.answer(&p.requests, rules.Slow)
	case ailing:
		if _, between := s.trials.stage.(scheduled); between && !s.ailing {
			s.trials.schedule(m.now, true)
		}
		p.survived, s.ailing = e.ID, true
		m.answer(&p.requests, rules.Slow)
	case silent:
		m.cancel(s.id, l.scope.Errorf(remoteerr.Timeout, "the connection went silent: no answer to a probe in %v", m.timings.ProbeTimeout))
		m.replace(l, s, m.now, true)
	case unfit:
		m.drain(l, s.id)
		m.replace(l, s, m.now, e.TimedOut)
	}
}

func (m *Machine) onProbeRequested(e ProbeRequested) {
	s := m.serving(e.Use)
	if s == nil {
		m.answerNow(e.Waiter, rules.Superseded)
		return
	}
	s.probes.suspect(e.Waiter)
}

// suspect asks for a probe, and has callers prefer other members meanwhile.
func (p *probes) suspect(waiter Waiter) {
	p.requests.add(waiter)
	p.responsiveness = max(p.responsiveness, Suspected)
}

func (m *Machine) advanceProbe(l *link, s *serving) {
	p := &s.probes
	switch {
	case p.running != nil:
		if m.due(p.deadline(m.timings)) {
			p.responsiveness = Overdue
		}
	case !p.requests.pending && !m.due(p.dueAt):
	case !p.requests.pending && l.member != nil && l.lastSuccess.After(l.lastProbe) && m.now.Sub(l.lastSuccess) < m.timings.ProbeInterval/2:
		// A member's recent answer to a caller is as good as a routine probe. An API server's answer is not, because it
		// may have come from the server's cache.
		p.dueAt = l.lastSuccess.Add(m.timings.Jitter(m.timings.ProbeInterval))
	default:
		p.requests.begin()
		p.running, p.interrupted = &probe{id: m.begin(probingServer, l), began: cmp.Or(p.interrupted, m.now)}, time.Time{}
		m.do(Probe{ID: p.running.id, Connection: s.id, First: s.greeting.Server.Question})
	}
}

// nextProbeTime returns the time of the next routine probe, which is the same for all of a cluster's links. Most of the
// cost of probing an idle cluster is in waking up, so the links share one wake-up.
func (m *Machine) nextProbeTime() time.Time {
	if !m.probeAt.After(m.now) {
		m.probeAt = m.now.Add(m.timings.Jitter(m.timings.ProbeInterval))
	}
	return m.probeAt
}

func (p *probes) deadline(t rules.Timings) time.Time {
	if p.running != nil {
		return p.running.began.Add(t.OverdueAfter())
	}
	return p.dueAt
}

// Waiter names a caller who waits for a [rules.Verdict]. The driver numbers them from 1.
type Waiter uint64

// nobody is the Waiter of a request that needs no answer.
const nobody Waiter = 0

// requests are the callers who want a check: a probe or a trial. A check that is already under way may have passed
// before a caller's trouble began, so each caller waits for the next check.
type requests struct {
	current, next []Waiter
	pending       bool // a check is wanted, even if no caller waits for it
}

func (r *requests) add(waiter Waiter) {
	r.pending = true
	if waiter != nobody {
		r.next = append(r.next, waiter)
	}
}

// begin records that a check begins. The check answers all the callers who have asked so far, including the callers
// whose check was cancelled.
func (r *requests) begin() { *r = requests{current: append(r.current, r.next...)} }

// answer gives a verdict to the callers whose check has ended.
func (m *Machine) answer(r *requests, verdict rules.Verdict) {
	for _, waiter := range r.current {
		m.do(Answer{Waiter: waiter, Verdict: verdict})
	}
	r.current = nil
}

// answerAll gives a verdict to all waiting callers, including the callers whose check has not begun.
func (m *Machine) answerAll(r *requests, verdict rules.Verdict) {
	r.begin()
	m.answer(r, verdict)
}

func (m *Machine) answerNow(waiter Waiter, verdict rules.Verdict) {
	if waiter != nobody {
		m.do(Answer{Waiter: waiter, Verdict: verdict})
	}
}
