package keeper

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

const (
	// standstill is how long a lane may go without a finished dial before its
	// dials are taken to be waiting for silent servers, and lose their slots.
	// While dials do finish they are only slow, and more would slow them further.
	standstill = 250 * time.Millisecond
	// longestLease is when a dial loses its slot in any case.
	longestLease = 3 * time.Second
)

// Slots bound how many dials a pool has under way. Servers that are known to
// fail, and routine checks, have a lane of their own.
type Slots struct{ urgent, routine lane }

type lane struct {
	taken    chan struct{}
	finished task.Stamp
}

// NewSlots returns n slots in each lane.
func NewSlots(n int) *Slots {
	return &Slots{urgent: lane{taken: make(chan struct{}, n)}, routine: lane{taken: make(chan struct{}, n)}}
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
		// A crowd has come at once: break it up.
		task.Pause(ctx, rand.N(standstill), nil) //nolint:gosec // Jitter needs no secrecy.
		select {
		case l.taken <- struct{}{}:
		case <-ctx.Done():
			return func() {}
		}
	}

	done := make(chan struct{})
	var holder sync.WaitGroup
	holder.Go(func() {
		defer func() { <-l.taken }()
		for began := time.Now(); !task.Pause(ctx, standstill, done); {
			if ctx.Err() != nil || time.Since(l.finished.Time()) >= standstill || time.Since(began) >= longestLease {
				return
			}
		}
	})
	return func() {
		l.finished.Touch()
		close(done)
		holder.Wait()
	}
}
