package follow

import (
	"cmp"
	"strconv"
	"time"
)

// This file decides what a watch proves, and what follows its end.

const (
	// shortestLife is the shortest time that a watch can last and still get a bookmark.
	shortestLife = 3 * time.Second
	// markLead is how long before a watch's end its mark is taken. The server's cache
	// must have reached the mark when the bookmark is sent.
	markLead = 4 * time.Second
	// margin is how long before a proof expires the next one is due.
	margin = time.Second
	// slack is how late a watch may open or end.
	slack = 3 * time.Second
	// ShortestRestore is the machine's assumption about restores: a cluster cannot be stopped, restored and started
	// again within this time without some request failing. It is long enough to cover the time from a watch's mark
	// until the next watch has opened.
	ShortestRestore = markLead + slack
	// instant is the tolerance in judging a watch's end. A watch that lasts less than this counts as ended at once. A
	// watch that ends no more than this before its time counts as ended on time.
	instant = time.Second
	// patience is how long a watch gets to reach a mark through its events while a reader waits. After that, a short
	// watch replaces it, because a short watch gets its bookmark soon.
	patience = 100 * time.Millisecond
)

const notNumbers = "its versions are not numbers"

// watch is the state of a watch that is under way.
type watch struct {
	request
	// ends is when the server should end the watch, and overdue is when the machine stops waiting for that.
	ends, overdue time.Time
	// afterList is set if the watch began straight after a list.
	afterList bool

	// continues is set once the watch's events are known to follow on from the position. For that, a replay must repeat
	// the change in expected, and any other watch must open within ShortestRestore of confirmedAt.
	continues   bool
	expected    *Change
	confirmedAt time.Time
	// heardAt is when an event or a bookmark of this watch last set the position.
	heardAt time.Time

	// markDue is when to take the mark that the watch's bookmark will reach, or zero once that mark is requested.
	markDue time.Time
	// marking is the request for a mark that is under way, or nil. markingFrom is the position when it began.
	marking     *request
	markingFrom uint64
	// marks are the marks that the watch has yet to reach, oldest first.
	marks []mark
	// unprovable is why the watch cannot give a proof, or empty.
	unprovable string
}

// A mark is a version that a watch must reach to give a proof. The mark's version covers every write that was
// acknowledged before its request began, so began becomes the time of the proof.
type mark struct {
	version         uint64
	began, answered time.Time
}

func (w *watch) is(job Job) bool { return w != nil && w.job == job }

// longestLife returns how long a watch may last if each proof is to be renewed before it is older than Bound.
func (m *Machine) longestLife() time.Duration {
	return max(m.timings.Bound-markLead-margin, shortestLife).Truncate(time.Second)
}

// beginWatch starts a watch from a position that has just been confirmed.
func (m *Machine) beginWatch() {
	w := &watch{confirmedAt: m.confirmedAt}
	if number(m.position) == 0 {
		w.unprovable = notNumbers
	}
	m.startWatch(w, m.position)
}

// beginReplay starts a watch just before the last change, so that the server sends that change again. It moves the
// position back to that change's version, past any later bookmarks. That is safe because the copy has not changed since
// that version, so every later change that the server sends applies to it.
func (m *Machine) beginReplay() {
	m.position = m.last.Version
	m.replays++
	m.startWatch(&watch{expected: m.last}, strconv.FormatUint(number(m.position)-1, 10))
}

// startWatch starts the longest watch whose bookmark will still renew the proof before the proof expires. If a reader
// waits or the proof has already expired, it starts the shortest watch.
func (m *Machine) startWatch(w *watch, from string) {
	life := shortestLife
	if expires := m.proof.At.Add(m.timings.Bound); !m.isAwaited() && !m.due(expires) {
		life = min(max((expires.Sub(m.now)-margin).Round(time.Second), shortestLife), m.longestLife())
	}
	w.request, w.afterList = *m.newRequest(), m.justListed
	w.markDue, w.ends, w.overdue = m.now.Add(life-markLead), m.now.Add(life), m.now.Add(life+slack)
	m.watch, m.confirmedAt, m.justListed = w, time.Time{}, false
	m.do(Watch{Job: w.job, From: from, Life: life})
	m.markIfDue(w)
}

func (m *Machine) stopWatch() {
	m.do(Cancel{Job: m.watch.job})
	m.dropWatch()
}

func (m *Machine) dropWatch() {
	if m.watch.marking != nil {
		m.do(Cancel{Job: m.watch.marking.job})
	}
	m.watch = nil
}

// onOpened trusts a watch to follow on from the position only if the watch opened within ShortestRestore of
// confirmedAt. If it opened later, a gateway may just have delayed the response's headers. But the gateway may also
// have held the request until a restored server came up.
func (w *watch) onOpened(e Opened) {
	w.continues = e.At.Before(w.confirmedAt.Add(ShortestRestore))
	if !w.continues && w.expected == nil {
		w.unprovable = "its watches are slow to open, as behind a gateway that buffers responses"
	}
}

func (m *Machine) onChanged(w *watch, e Changed) {
	switch {
	case w.expected != nil && *w.expected == e.Change:
		w.expected, w.continues = nil, true
	case w.expected != nil:
		m.startAfresh(nil)
	default:
		m.deliver, m.last = true, nil
		m.moveOn(w, e.Version)
		// A change at version 1 cannot be replayed, because a watch from version 0 may start anywhere.
		if w.continues && number(e.Version) > 1 {
			m.last = &e.Change
		}
	}
}

func (m *Machine) onBookmarked(w *watch, e Bookmarked) {
	if w.expected != nil {
		m.startAfresh(nil)
		return
	}
	m.moveOn(w, e.Version)
}

// moveOn sets the position to the version of a watch's change or bookmark.
func (m *Machine) moveOn(w *watch, version string) {
	if number(version) == 0 || number(m.position) == 0 {
		w.continues, w.unprovable = false, notNumbers
	}
	m.position, w.heardAt = version, m.now
	if len(w.marks) > 0 && m.due(w.ends) {
		// The watch should have ended, but its events are still arriving, as on a slow network. Give it more time to
		// reach its mark.
		w.overdue = m.now.Add(slack)
	}
}

func (m *Machine) onMarked(w *watch, e Answered) {
	taken := mark{version: number(e.Version), began: w.marking.began, answered: m.now}
	w.marking = nil
	switch {
	case taken.version == 0:
		w.unprovable = notNumbers
	case taken.version < w.markingFrom: // Only a restore makes a cluster's version go backwards.
		m.startAfresh(nil)
		m.backOff()
	default:
		w.marks = append(w.marks, taken)
	}
}

func (m *Machine) advanceWatch(w *watch) {
	if w.continues {
		m.takeProofs(w)
	}
	switch {
	case m.due(w.overdue):
		m.stopWatch()
		m.afterSilence(w)
	case m.holdsUpReader(w):
		m.stopWatch()
	default:
		m.markIfDue(w)
	}
}

func (m *Machine) markIfDue(w *watch) {
	switch {
	case w.marking != nil, w.unprovable != "":
		return
	case !w.markDue.IsZero() && m.due(w.markDue):
		w.markDue = time.Time{}
	case !m.readerNeedsMark(w):
		return
	}
	w.marking, w.markingFrom = m.newRequest(), number(m.position)
	m.do(Mark{Job: w.marking.job})
}

// takeProofs gives a proof for each mark that the watch has reached. While a reader waits, it also raises the proof's
// version to the position, which may be enough to cover the reader's writes.
func (m *Machine) takeProofs(w *watch) {
	position := number(m.position)
	for ; len(w.marks) > 0 && w.marks[0].version <= position; w.marks = w.marks[1:] {
		m.prove(w.marks[0].began)
		m.confirmedAt, m.failures, m.lists = m.now, 0, 0
	}
	if m.isAwaited() && !m.proof.At.IsZero() && m.proof.Version < position {
		m.proof.Version, m.announce = position, true
	}
}

// readerNeedsMark reports whether a reader waits, and no mark so far would serve it.
func (m *Machine) readerNeedsMark(w *watch) bool {
	return m.isAwaited() && !m.due(w.ends) && (len(w.marks) == 0 || w.marks[len(w.marks)-1].began.Before(m.awaited.Latest))
}

// holdsUpReader reports whether a reader would be served sooner without this watch.
func (m *Machine) holdsUpReader(w *watch) bool {
	at, holds := m.hurryAt(w)
	return holds && m.due(at)
}

// hurryAt returns when to end the watch for a waiting reader's sake, if at all.
func (m *Machine) hurryAt(w *watch) (time.Time, bool) {
	switch {
	case !m.isAwaited():
		return time.Time{}, false
	case w.unprovable != "":
		return m.now, true
	case len(w.marks) == 0:
		return time.Time{}, false
	case w.marks[0].began.Equal(w.began):
		// Only a short watch takes its mark as it begins. Its bookmark is near, so replacing it would gain nothing.
		return time.Time{}, false
	case m.awaitedSince.After(w.marks[0].answered):
		return m.awaitedSince.Add(patience), true
	default:
		return w.marks[0].answered.Add(patience), true
	}
}

func (m *Machine) watchDeadline(w *watch) time.Time {
	deadline := w.overdue
	if w.marking == nil && w.unprovable == "" && !w.markDue.IsZero() {
		deadline = w.markDue
	}
	if at, holds := m.hurryAt(w); holds && at.Before(deadline) {
		deadline = at
	}
	return deadline
}

// afterSilence handles a watch that the server did not end on time. That counts as a break even if the watch has
// reached its mark. If the position was at the mark's version already, the watch reached the mark without receiving
// anything, so the watch may have been dead all along.
func (m *Machine) afterSilence(w *watch) {
	m.confirmedAt, m.unproved = time.Time{}, "its watches go silent"
	m.withdrawProof(nil)
	if w.expected != nil {
		m.last = nil
	}
}

func (m *Machine) onWatchEnded(w *watch, e Ended) {
	m.dropWatch()
	if e.Err == nil && m.due(w.ends.Add(-instant)) {
		m.afterFullLife(w)
		return
	}

	m.confirmedAt, m.unproved = time.Time{}, "its watches are ended early"
	if e.Err != nil {
		m.unproved = "its watches fail: " + e.Err.Error()
	}
	if e.Unresumable {
		m.last = nil
	}
	lasted := m.due(w.began.Add(instant))
	if lasted && e.Err == nil {
		m.failures = 0
	}
	// A watch that is refused straight after a list is no sign of a break: the server just does not offer us a watch.
	// The list's proof then stays valid until the next list.
	if !w.afterList || lasted && w.continues {
		m.withdrawProof(nil)
	}
	m.backOff()
}

// afterFullLife handles a watch that the server has ended on time. If the watch has not reached its mark but was still
// receiving events, it is only behind, and a replay can catch up. If it was not receiving events, this server's watches
// prove nothing, and a list is the quickest way to a proof.
func (m *Machine) afterFullLife(w *watch) {
	m.failures = 0
	if m.isConfirmed() {
		return
	}
	m.unproved = cmp.Or(w.unprovable, "its watches get no bookmark that shows them to be current")
	if w.unprovable != "" || w.heardAt.Before(w.ends.Add(-markLead)) {
		m.last = nil
	}
}
