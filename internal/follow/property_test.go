package follow_test

import (
	"flag"
	"maps"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
)

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// TestReadsAreCurrentOrWait makes random moves on a model server, and reads all the time.
//
//   - No read is older than the bound, or than the reader's own last write.
//   - None is from a lost history, once the break has been seen.
//
// When the faults have stopped, the copy is the server's, reads are served without a wait,
// and no list is made.
func TestReadsAreCurrentOrWait(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(moves)), func(name string) bool { return !rapid.Bool().Draw(t, name) })
		names = append(names, "a write", "a write", "time passes", "time passes")
		w := newWorld(t, rapid.SampledFrom([]time.Duration{25 * time.Second, 8 * time.Second, time.Minute}).Draw(t, "bound"))
		for step := range 60 {
			// A 0 makes no move, so that a failure shrinks to the moves that matter.
			if n := rapid.IntRange(0, len(names)).Draw(t, "move"); n > 0 {
				name := names[(n+step)%len(names)]
				t.Log(w.now.Sub(start), name)
				moves[name](w)
				w.pass(tick)
			}
		}
		w.heal()
	})
}

const tick = 100 * time.Millisecond

var keys = []string{"a", "b", "c"}

var moves = map[string]func(*world){
	"time passes":             func(w *world) { w.pass(time.Duration(rapid.IntRange(1, 250).Draw(w.t, "ticks")) * tick) },
	"a write":                 func(w *world) { w.someWrite() },
	"a write to another kind": func(w *world) { w.version++ },
	"a write of the reader's": func(w *world) {
		if w.now.Before(w.upAt) || w.unseenBreak {
			return
		}
		c := w.someWrite()
		version := text(c.version)
		if c.value == 0 {
			version = ""
		}
		w.own, w.ownState = w.own.With(w.now, version), len(w.states)-1
	},
	"a compaction": func(w *world) { w.compacted = w.version },
	"watches lag, or catch up": func(w *world) {
		if w.lagsAt == 0 {
			w.lagsAt = w.version
		} else {
			w.lagsAt = 0
		}
	},
	"the link slows down, or speeds up": func(w *world) { w.trickle = !w.trickle },
	"bookmarks stop, or start":          func(w *world) { w.dropsBookmarks = !w.dropsBookmarks },
	"watches are refused, or allowed":   func(w *world) { w.refusesWatches = !w.refusesWatches },
	"marks are refused, or allowed":     func(w *world) { w.refusesMarks = !w.refusesMarks },
	"headers are held, or not":          func(w *world) { w.holdsHeaders = !w.holdsHeaders },
	"the watch ends":                    func(w *world) { w.eachWatch(func(sw *serverWatch) { sw.gone = true }) },
	"the watch goes silent":             func(w *world) { w.eachWatch(func(sw *serverWatch) { sw.dead = true }) },
	"the connection breaks":             (*world).reconnect,
	"a restore":                         func(w *world) { w.restore(); w.reconnect() },
	// The connection to a gateway stays. The server is away for longer than a follower's
	// confirmation lasts, as a real one is.
	"a restore behind a gateway": func(w *world) {
		w.restore()
		w.upAt, w.holdsRequests = w.now.Add(8*time.Second), rapid.Bool().Draw(w.t, "requests are held")
		silent := rapid.Bool().Draw(w.t, "the watch goes silent")
		w.eachWatch(func(sw *serverWatch) { sw.dead, sw.gone = sw.dead || silent && !sw.ends.IsZero(), !sw.ends.IsZero() })
	},
}

// world is a follower, its copy, and the truth.
type world struct {
	server
	t       *rapid.T
	bound   time.Duration
	machine *follow.Machine

	held  objects
	proof follow.Proof
	// position is the latest version that the follower was given.
	position uint64

	// states are those that the collection has been in. A read must be from firstState on.
	states     []state
	firstState int
	// unseenBreak is set from a restore until the follower is shown a break, or lists.
	unseenBreak bool
	restoredAt  int // the first state after the latest restore

	own      follow.Writes
	ownState int
}

type state struct {
	objects
	until time.Time // zero for the present one
}

func newWorld(t *rapid.T, bound time.Duration) *world {
	w := &world{t: t, bound: bound, machine: follow.New(timings(bound)), states: []state{{objects: objects{}}}}
	w.server = server{now: start, version: 10, watches: map[follow.Job]*serverWatch{}}
	w.step(reply{event: follow.Connected{}})
	return w
}

func (w *world) eachWatch(f func(*serverWatch)) {
	for _, sw := range w.watches {
		f(sw)
	}
}

func (w *world) someWrite() change {
	c := w.write(rapid.SampledFrom(keys).Draw(w.t, "key"), rapid.Bool().Draw(w.t, "delete"))
	w.noteState()
	return c
}

func (w *world) noteState() {
	w.states[len(w.states)-1].until = w.now
	w.states = append(w.states, state{objects: w.objects()})
}

func (w *world) restore() {
	w.server.restore(max(10, w.version-rapid.Uint64Range(0, 8).Draw(w.t, "versions lost")))
	w.noteState()
	w.unseenBreak, w.restoredAt, w.own = true, len(w.states)-1, follow.Writes{}
	for range rapid.IntRange(0, 10).Draw(w.t, "writes after it") {
		if rapid.Bool().Draw(w.t, "to this kind") {
			w.someWrite()
		} else {
			w.version++
		}
	}
}

func (w *world) seeBreak() {
	if w.unseenBreak {
		w.unseenBreak, w.firstState = false, w.restoredAt
	}
}

func (w *world) reconnect() {
	w.step(reply{event: follow.Disconnected{}})
	w.step(reply{event: follow.Connected{}})
	w.seeBreak()
}

func (w *world) pass(span time.Duration) {
	for end := w.now.Add(span); w.now.Before(end); {
		w.now = w.now.Add(tick)
		// A restored cluster that stands at the very version of a silent watch looks idle
		// until that watch is overdue. Nothing but a list could tell.
		if w.unseenBreak && w.version == w.position {
			w.version++
		}
		for _, r := range w.answer() {
			w.step(r)
		}
		if due := w.machine.Deadline(); !due.IsZero() && !w.now.Before(due) {
			w.step(reply{event: follow.Tick{}})
		}
		w.read(follow.Writes{}, 0)
		if !w.read(w.own, w.ownState) {
			w.step(reply{event: follow.Awaited{Writes: w.own}})
		}
	}
}

func (w *world) step(r reply) {
	for _, action := range w.machine.Step(w.now, r.event) {
		switch a := action.(type) {
		case follow.List:
			w.lists = append(w.lists, a.Job)
		case follow.Mark:
			w.marks = append(w.marks, a.Job)
		case follow.Watch:
			w.position, _ = strconv.ParseUint(a.From, 10, 64)
			w.watches[a.Job] = &serverWatch{Watch: a, sent: w.position}
		case follow.Cancel:
			w.cancel(a.Job)
		case follow.Deliver:
			if r.list != nil {
				w.held = r.list
				w.seeBreak()
			} else {
				w.held.apply(r.change)
			}
		case follow.Publish:
			w.proof = a.Proof
			if a.Proof.At.IsZero() {
				w.seeBreak()
			}
		}
	}
	switch e := r.event.(type) {
	case follow.Changed:
		w.position, _ = strconv.ParseUint(e.Version, 10, 64)
	case follow.Bookmarked:
		w.position, _ = strconv.ParseUint(e.Version, 10, 64)
	}
}

// read reports whether a read is served, and checks that it is of a state from first on.
func (w *world) read(own follow.Writes, first int) bool {
	since := w.now.Add(-w.bound)
	if !w.proof.Allows(since, own) {
		return false
	}
	if own.Latest.IsZero() {
		first = 0
	}
	for _, key := range keys {
		if !slices.ContainsFunc(w.states[max(first, w.firstState):], func(s state) bool {
			return s.objects[key] == w.held[key] && (s.until.IsZero() || !s.until.Before(since))
		}) {
			w.t.Fatalf("at %v a read gives %v, on a proof as of %v, and the server has %v", w.now.Sub(start), w.held, w.proof.At.Sub(start), w.objects())
		}
	}
	return true
}

func (w *world) heal() {
	w.t.Log(w.now.Sub(start), "the faults stop")
	w.lagsAt, w.trickle, w.dropsBookmarks, w.refusesWatches, w.refusesMarks, w.holdsHeaders = 0, false, false, false, false, false
	w.pass(2*w.bound + 20*time.Second)
	listed := w.listed
	for end := w.now.Add(2 * w.bound); w.now.Before(end); w.pass(tick) {
		w.version++
		if !w.read(w.own, w.ownState) || !maps.Equal(w.held, w.objects()) || w.listed != listed {
			w.t.Fatalf("at %v, after %d more lists, the copy is %v on the proof %+v, and the server has %v", w.now.Sub(start), w.listed-listed, w.held, w.proof, w.objects())
		}
	}
}
