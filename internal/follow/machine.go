package follow

import "time"

const (
	// maxReplays is how many replays in a row may end with no proof before a list is made.
	maxReplays = 3
	// listsOfPolling is how many lists may be made in a row, with no proof from a watch between them, before the
	// machine returns [ReportPolling].
	listsOfPolling = 3
	// restAfterTooLarge is the least pause after a list that was too large, as a multiple of the time that the list
	// took. It keeps such lists from using much of the process's time.
	restAfterTooLarge = 10
)

// Timings are what a machine is told about time.
type Timings struct {
	// Bound is how old a proof may be when a read begins.
	Bound time.Duration
	// Backoff returns the wait after the nth failure in a row.
	Backoff func(n int) time.Duration
}

// Machine is the state of one follower. It is not safe for concurrent use.
type Machine struct {
	timings Timings

	// The step under way.
	now               time.Time
	actions           []Action
	deliver, announce bool

	connected bool
	lastJob   Job
	// At most one of these is under way.
	list  *request
	watch *watch

	// position is the version up to which all changes have been delivered.
	position string
	// confirmedAt is when the position was last known to be in the server's present history. It is zero from the start
	// of a watch until the watch reaches a mark.
	confirmedAt time.Time
	// last is the latest change since the latest list, or nil.
	last *Change

	proof Proof
	err   error
	// awaited holds the writes that readers have last asked to see. If the proof does not cover those writes, readers
	// have been waiting since awaitedSince.
	awaited      Writes
	awaitedSince time.Time

	// failures counts the jobs in a row that failed. The next begins at retryAt.
	failures int
	retryAt  time.Time
	// replays counts the replays since the last proof, and lists counts the lists since a watch last gave a proof.
	replays, lists int
	// justListed is set between a list and the next watch.
	justListed bool
	// unproved is why the latest watch gave no proof.
	unproved        string
	reportedPolling bool
}

// request is a list or a mark that is under way.
type request struct {
	job   Job
	began time.Time
}

// New returns a machine that begins with a list once it is [Connected].
func New(timings Timings) *Machine { return &Machine{timings: timings} }

// Step takes in an event, and returns what to do, in order.
func (m *Machine) Step(now time.Time, event Event) []Action {
	m.now, m.actions, m.deliver, m.announce = now, nil, false, false
	m.record(event)
	m.advance()
	// A delivery may take long, so the next request is sent first.
	if m.deliver {
		m.do(Deliver{})
	}
	if m.announce {
		m.do(Publish{Proof: m.proof, Err: m.err})
	}
	return m.actions
}

// Deadline returns when the machine needs a [Tick], or the zero time if it needs none.
func (m *Machine) Deadline() time.Time {
	switch {
	case !m.connected, m.list != nil:
		return time.Time{}
	case m.watch != nil:
		return m.watchDeadline(m.watch)
	default:
		return m.retryAt
	}
}

func (m *Machine) record(event Event) {
	switch e := event.(type) {
	case Connected:
		m.connected, m.retryAt = true, time.Time{}
	case Disconnected:
		m.onDisconnected()
	case Awaited:
		m.onAwaited(e)
	case Rejected:
		m.startAfresh(e.Err)
		m.backOff()
	case Answered:
		if m.list.is(e.Job) {
			m.onListed(e)
		} else if m.watch != nil && m.watch.marking.is(e.Job) {
			m.onMarked(m.watch, e)
		}
	case Opened:
		if m.watch.is(e.Job) {
			m.watch.onOpened(e)
		}
	case Changed:
		if m.watch.is(e.Job) {
			m.onChanged(m.watch, e)
		}
	case Bookmarked:
		if m.watch.is(e.Job) {
			m.onBookmarked(m.watch, e)
		}
	case Ended:
		m.onEnded(e)
	}
}

func (r *request) is(job Job) bool { return r != nil && r.job == job }

func (m *Machine) onEnded(e Ended) {
	switch w := m.watch; {
	case m.list.is(e.Job) && e.TooLarge:
		took := m.now.Sub(m.list.began)
		m.list = nil
		m.startAfresh(e.Err)
		m.failures++
		m.retryAt = m.now.Add(max(m.timings.Backoff(m.failures), restAfterTooLarge*took))
	case m.list.is(e.Job):
		m.list = nil
		if e.Unreached && m.failures == 0 { // The list is retried at once, so readers wait rather than fail.
			e.Err = nil
		}
		m.startAfresh(e.Err)
		m.backOff()
	case w.is(e.Job):
		m.onWatchEnded(w, e)
	case w != nil && w.marking.is(e.Job):
		w.marking, w.unprovable = nil, "a list that matches nothing fails: "+e.Err.Error()
	}
}

func (m *Machine) onDisconnected() {
	m.connected, m.failures, m.replays, m.lists = false, 0, 0, 0
	if m.watch != nil {
		m.stopWatch()
	}
	if m.list != nil { // If the list went on, its pages could come from before and after a restore.
		m.do(Cancel{Job: m.list.job})
		m.list = nil
	}
	m.confirmedAt = time.Time{}
	m.withdrawProof(nil)
}

func (m *Machine) onAwaited(e Awaited) {
	if !m.isAwaited() {
		m.awaitedSince = m.now
	}
	m.awaited = e.Writes
	if m.isAwaited() && !m.proof.At.IsZero() {
		// There is a proof, so the server does answer lists. End any backoff, so that the reader need not wait it out.
		m.retryAt = time.Time{}
	}
}

func (m *Machine) isAwaited() bool { return !m.proof.covers(m.awaited) }

func (m *Machine) onListed(e Answered) {
	began := m.list.began
	m.list, m.position, m.last, m.confirmedAt = nil, e.Version, nil, m.now
	m.deliver, m.justListed = true, true
	m.prove(began)
	if m.lists++; m.lists == listsOfPolling && !m.reportedPolling && m.unproved != "" {
		m.reportedPolling = true
		m.do(ReportPolling{Cause: m.unproved})
	}
}

// prove publishes a proof that the copy has every write from before the time at.
func (m *Machine) prove(at time.Time) {
	m.proof, m.err, m.replays, m.announce = Proof{At: at, Version: number(m.position)}, nil, 0, true
}

// withdrawProof makes reads wait or, if there is an error, fail.
func (m *Machine) withdrawProof(err error) {
	if m.proof != (Proof{}) || m.err != nil || err != nil {
		m.proof, m.err, m.announce = Proof{}, err, true
	}
}

// startAfresh stops trusting the copy: it ends any watch and withdraws the proof, and the next job will be a list.
func (m *Machine) startAfresh(err error) {
	if m.watch != nil {
		m.stopWatch()
	}
	m.confirmedAt, m.last = time.Time{}, nil
	m.withdrawProof(err)
}

// backOff delays the next job, unless this is the first failure in a row. The pause is capped at the length of the
// longest watch. So even if every watch fails, lists come often enough to keep the proof younger than Bound.
func (m *Machine) backOff() {
	if m.failures > 0 {
		m.retryAt = m.now.Add(min(m.timings.Backoff(m.failures), m.longestLife()))
	}
	m.failures++
}

// advance starts whatever is due and possible.
func (m *Machine) advance() {
	if m.watch != nil {
		m.advanceWatch(m.watch)
	}
	if !m.connected || m.list != nil || m.watch != nil || !m.due(m.retryAt) {
		return
	}
	switch {
	case m.isConfirmed():
		m.beginWatch()
	case m.last != nil && m.replays < maxReplays:
		m.beginReplay()
	default:
		m.list, m.justListed = m.newRequest(), false
		m.do(List{Job: m.list.job})
	}
}

// isConfirmed reports whether the position was confirmed so recently that no restore can have happened since.
func (m *Machine) isConfirmed() bool { return !m.due(m.confirmedAt.Add(ShortestRestore)) }

func (m *Machine) newRequest() *request {
	m.lastJob++
	return &request{job: m.lastJob, began: m.now}
}

func (m *Machine) due(t time.Time) bool { return !m.now.Before(t) }

func (m *Machine) do(action Action) { m.actions = append(m.actions, action) }
