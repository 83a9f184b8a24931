// Package admission bounds the work that all clusters of a pool may have under
// way together: dials and reads of Secrets.
package admission

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

const (
	// stallTimeout is how long a lane may go without any of its jobs ending.
	// They are then taken to be waiting for silent servers, and lose their
	// slots. While some do end they are only slow, and more would slow them further.
	stallTimeout = 250 * time.Millisecond
	// maxSlotHold is when a job loses its slot in any case.
	maxSlotHold = 3 * time.Second
	// extraSlots is enough for all the dials of one cluster of five members.
	extraSlots = 12
)

// Slots bound how many dials and reads are under way. Those that a caller may
// be waiting for have one lane. Routine checks, and retries of servers that are
// known to fail, have another.
type Slots struct {
	urgent, routine lane
	extra           chan struct{}
}

type lane struct {
	taken     chan struct{}
	lastEnded task.Stamp
}

// NewSlots returns n slots in each lane.
func NewSlots(n int) *Slots {
	return &Slots{urgent: lane{taken: make(chan struct{}, n)}, routine: lane{taken: make(chan struct{}, n)}, extra: make(chan struct{}, extraSlots)}
}

// TakeExtra takes one of the few slots for an attempt that runs beside a slow
// one, if one is free. When a whole fleet is slow it is most likely overloaded,
// and more attempts would slow it further.
func (s *Slots) TakeExtra() (release func(), ok bool) {
	select {
	case s.extra <- struct{}{}:
		return func() { <-s.extra }, true
	default:
		return nil, false
	}
}

// Take waits for a slot, or for ctx to end. Call release in either case.
func (s *Slots) Take(ctx context.Context, urgent bool) (release func()) {
	l := &s.routine
	if urgent {
		l = &s.urgent
	}
	select {
	case l.taken <- struct{}{}:
	default:
		// Many have come at the same moment. A random wait spreads them out.
		task.Pause(ctx, rand.N(stallTimeout), nil) //nolint:gosec // Jitter needs no secrecy.
		select {
		case l.taken <- struct{}{}:
		case <-ctx.Done():
			return func() {}
		}
	}

	held, giveUp := context.WithCancel(ctx)
	var watchdog sync.WaitGroup
	watchdog.Go(func() {
		defer func() { <-l.taken }()
		for began := time.Now(); held.Err() == nil; {
			task.Pause(held, stallTimeout, nil)
			if time.Since(l.lastEnded.Time()) >= stallTimeout || time.Since(began) >= maxSlotHold {
				return
			}
		}
	})
	return func() {
		l.lastEnded.Touch()
		giveUp()
		watchdog.Wait()
	}
}
