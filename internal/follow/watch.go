package follow

import (
	"cmp"
	"strconv"
	"time"
)

// This file decides what a watch proves, and what follows its end.

const (
	// shortestLife is that of the shortest watch that gets a bookmark.
	shortestLife = 3 * time.Second
	// markLead is how long before a watch's end its mark is taken. The server's cache
	// must have reached the mark when the bookmark is sent.
	markLead = 4 * time.Second
	// margin is how long before a proof expires the next one is due.
	margin = time.Second
	// slack is how late a watch may open or end.
	slack = 3 * time.Second
	// ShortestRestore is a time in which no cluster is stopped, restored and started without
	// a request failing. It lasts from a watch's mark until the next watch has opened.
	ShortestRestore = markLead + slack
	// instant is the life of a watch that was ended as soon as it began.
	instant = time.Second
	// patience is how long a waiting reader gives a watch to reach a mark by its events,
	// before a short watch is made for the sake of its bookmark.
	patience = 100 * time.Millisecond
)

const notNumbers = "its versions are not numbers"

// watch is one that is under way.
type watch struct {
	request
	// ends is when the server is to end it, and overdue when to give up waiting for that.
	ends, overdue time.Time
	// afterList is set if it began straight after a list.
	afterList bool

	// continues is set once its events are known to follow from the position. For that a
	// replay must repeat the expected change, and any other watch must open soon after confirmedAt.
	continues   bool
	expected    *Change
	confirmedAt time.Time
	// heardAt is when it last moved the position on.
	heardAt time.Time

	// markDue is when to take the mark that its bookmark will reach, or zero once that is taken.
	markDue time.Time
	// marking is the mark under way, or nil, and markingFrom the position when that began.
	marking     *request
	markingFrom uint64
	// marks are those that it has yet to reach, oldest first.
	marks []mark
	// unprovable is why it can reach no mark, or empty.
	unprovable string
}

type mark struct {
	version         uint64
	began, answered time.Time
}

func (w *watch) is(job Job) bool { return w != nil && w.job == job }

func (m *Machine) longestLife() time.Duration {
	return max(m.timings.Bound-markLead-margin, shortestLife).Truncate(time.Second)
}

// beginWatch goes on from a position that has just been confirmed.
func (m *Machine) beginWatch() {
	w := &watch{confirmedAt: m.confirmedAt}
	if number(m.position) == 0 {
		w.unprovable = notNumbers
	}
	m.startWatch(w, m.position)
}

// beginReplay asks for the last change again. The copy has had no other since, so it is as
// it was at that version, and whatever follows that change in the server's history applies.
func (m *Machine) beginReplay() {
	m.position = m.last.Version
	m.replays++
	m.startWatch(&watch{expected: m.last}, strconv.FormatUint(number(m.position)-1, 10))
}

// startWatch makes the watch as long as it can be, if its bookmark is to renew the proof in time.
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

// onOpened does not trust a watch that opens late. A gateway may only have held its
// headers, but it may also have held the request until a restored server came up.
func (w *watch) onOpened(e Opened) {
	w.continues = e.At.Before(w.confirmedAt.Add(ShortestRestore))
	if !w.continues && w.expected == nil {
		w.unprovable = "its watches are slow to open"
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
		// A watch from version 0 would be no replay.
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

func (m *Machine) moveOn(w *watch, version string) {
	if number(version) == 0 || number(m.position) == 0 {
		w.continues, w.unprovable = false, notNumbers
	}
	m.position, w.heardAt = version, m.now
	if len(w.marks) > 0 && m.due(w.ends) { // On a slow link, the way to the mark is still arriving.
		w.overdue = m.now.Add(slack)
	}
}

func (m *Machine) onMarked(w *watch, e Answered) {
	taken := mark{version: number(e.Version), began: w.marking.began, answered: m.now}
	w.marking = nil
	switch {
	case taken.version == 0:
		w.unprovable = notNumbers
	case taken.version < w.markingFrom: // Only a restore takes a cluster back.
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
	case w.marks[0].began.Equal(w.began): // It is a short watch already, and its bookmark is near.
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

// afterSilence follows a watch that the server did not end when it was due to. That is a
// break, even if it has reached its mark: the position may have been at the mark already.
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
	// A watch that is refused straight after a list is no sign of a break: there is just
	// none to be had, and the list stands until the next.
	if !w.afterList || lasted && w.continues {
		m.withdrawProof(nil)
	}
	m.backOff()
}

// afterFullLife follows a watch that the server has ended on time. If that has not reached
// its mark and was still moving, it is only behind, and a replay can catch up. If it was
// not, this server's watches prove nothing, and a list is quickest.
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
