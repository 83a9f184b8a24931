//go:build soak

package soak

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"
)

// step is one entry of a schedule, which depends on the rig and the seed alone.
type step struct {
	fault   *fault
	node    int
	watched bool          // whether a change to a Secret is announced
	pause   time.Duration // before the next step
	overlap int           // how many more steps it lasts for
}

const (
	// lingering is how many more steps a fault lasts for if it takes a while to bite.
	lingering = 6
	// longPause lets a cache that has stopped following go past its bound.
	longPause = staleBound + 2*time.Second
)

func schedule(faults []fault, seed uint64, n int) []step {
	random := rand.New(rand.NewPCG(seed, 0))
	var urn []*fault
	for i := range faults {
		urn = append(urn, slices.Repeat([]*fault{&faults[i]}, faults[i].weight)...)
	}
	steps := make([]step, n)
	for i := range steps {
		steps[i] = step{
			fault: urn[random.IntN(len(urn))], node: random.IntN(nodeCount), watched: random.IntN(3) > 0,
			pause: time.Duration(random.IntN(400)) * time.Millisecond, overlap: random.IntN(4) / 2,
		}
		switch random.IntN(16) {
		case 0: // long enough for timeouts
			steps[i].pause += 2 * time.Second
		case 1:
			steps[i].pause += longPause
		}
		switch steps[i].fault.name {
		case overload, secretChurn:
			steps[i].overlap += lingering
		case stalledDisk:
			steps[i].pause = max(steps[i].pause, time.Second)
		case longOutage, frozenWatch:
			steps[i].pause = max(steps[i].pause, longPause)
		}
	}
	return steps
}

// starves reports whether one fault would leave another too little CPU to start its server.
func starves(one, other string) bool {
	return (one == overload || one == secretChurn) && (other == replacement || other == serverRestart)
}

// disturb takes the steps until the test fails.
func (w *world) disturb(steps []step) {
	type active struct {
		name, subject string
		until         int
		undo          func()
	}
	var open []active
	undoIf := func(over func(active) bool) {
		for i := slices.IndexFunc(open, over); i >= 0; i = slices.IndexFunc(open, over) {
			a := open[i]
			open = slices.Delete(open, i, i+1)
			a.undo()
			w.tracef("over: %s", a.name)
		}
	}
	defer undoIf(func(active) bool { return true })
	for i, s := range steps {
		subject := strings.Replace(s.fault.subject, "*", strconv.Itoa(s.node), 1)
		undoIf(func(a active) bool {
			return a.until < i || starves(a.name, s.fault.name) || starves(s.fault.name, a.name) ||
				strings.HasPrefix(a.subject, subject) || strings.HasPrefix(subject, a.subject)
		})
		if w.t.Failed() {
			w.t.Logf("stopped before step %d, on %s; the last was %q", i, w.endpoints[w.current].name, steps[max(i-1, 0)].fault.name)
			return
		}
		w.tracef("step %d, on %s and %s: %s", i, w.endpoints[w.current].name, w.Node(s.node).Name, s.fault.name)
		if undo := s.fault.apply(w, s); undo != nil {
			open = append(open, active{s.fault.name, subject, i + s.overlap, undo})
		}
		w.faults++
		time.Sleep(s.pause)
	}
}
