package state

// Waiter names a caller who waits for a [Verdict]. The driver numbers them from 1.
type Waiter uint64

// nobody is the Waiter of a request that needs no answer.
const nobody Waiter = 0

// Verdict is the outcome of a probe or a trial, for a caller who asked for one.
type Verdict int

const (
	// Passed means that the same connection and the same credentials work.
	Passed Verdict = iota + 1
	// Slow means that there was no answer in time, and no proof of a fault.
	Slow
	// Failed means that no new connection can be opened, and that the old one
	// still serves.
	Failed
	// Superseded means that the connection or its credentials are no longer in
	// use. Look at the link again.
	Superseded
)

// requests are the callers who want a check: a probe or a trial. A check that
// is under way may have passed before their trouble began, so each waits for
// the next.
type requests struct {
	current, next []Waiter
	pending       bool // even if nobody waits
}

func (r *requests) add(waiter Waiter) {
	r.pending = true
	if waiter != nobody {
		r.next = append(r.next, waiter)
	}
}

// begin says that a check begins. It serves all who have asked so far, also those
// whose check was cancelled.
func (r *requests) begin() { *r = requests{current: append(r.current, r.next...)} }

// answer gives a verdict to those whose check has ended.
func (m *Machine) answer(r *requests, verdict Verdict) {
	for _, waiter := range r.current {
		m.do(Answer{Waiter: waiter, Verdict: verdict})
	}
	r.current = nil
}

// answerAll gives it also to those whose check will not be made.
func (m *Machine) answerAll(r *requests, verdict Verdict) {
	r.begin()
	m.answer(r, verdict)
}

func (m *Machine) answerNow(waiter Waiter, verdict Verdict) {
	if waiter != nobody {
		m.do(Answer{Waiter: waiter, Verdict: verdict})
	}
}
