package keeper

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// slotLease is the longest that a dial holds its slot. One that takes longer is
// waiting for the network, and costs this process nothing.
const slotLease = 500 * time.Millisecond

// Slots bound how many dials a pool begins at once. Servers that are known to
// fail, and routine checks, have a lane of their own.
type Slots struct{ urgent, routine chan struct{} }

// NewSlots returns n slots in each lane.
func NewSlots(n int) *Slots {
	return &Slots{urgent: make(chan struct{}, n), routine: make(chan struct{}, n)}
}

// Take waits for a slot, or for ctx to end. Call release in either case.
func (s *Slots) Take(ctx context.Context, urgent bool) (release func()) {
	lane := s.routine
	if urgent {
		lane = s.urgent
	}
	select {
	case lane <- struct{}{}:
	default:
		// A crowd has come at once: break it up.
		task.Pause(ctx, rand.N(slotLease), nil) //nolint:gosec // Jitter needs no secrecy.
		select {
		case lane <- struct{}{}:
		case <-ctx.Done():
			return func() {}
		}
	}
	free := sync.OnceFunc(func() { <-lane })
	lease := time.AfterFunc(slotLease, free)
	return func() {
		lease.Stop()
		free()
	}
}
