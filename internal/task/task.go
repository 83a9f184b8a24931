// Package task holds the small concurrency tools that the pool's parts share.
package task

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// Never is a wait that does not end.
const Never = 100 * 365 * 24 * time.Hour

// Discard disposes of a pending timer by making it fire now, so firing must be harmless. A timer that is only stopped
// keeps everything that it refers to in memory until the runtime removes the timer.
func Discard(timer *time.Timer) {
	pending := timer.Stop()
	if pending {
		timer.Reset(0)
	}
}

// Jitter returns d, give or take a tenth.
func Jitter(d time.Duration) time.Duration {
	return d - d/10 + rand.N(d/5+1) //nolint:gosec // Jitter needs no secrecy.
}

// Spread returns a time between half of d and all of it.
func Spread(d time.Duration) time.Duration {
	return d - rand.N(d/2+1) //nolint:gosec // It needs no secrecy.
}

// Pause waits until d has passed, wake is ready or ctx has ended, and reports whether wake ended the wait. A nil wake
// is never ready.
func Pause(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-wake:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}

// Signal wakes everyone who waits for some state to change. Take Next before
// looking at the state, and no change is missed. The zero value is ready.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Broadcast closes.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Broadcast wakes all waiters.
func (s *Signal) Broadcast() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Stamp records when something last happened, without a lock and on the
// monotonic clock. The zero value means never.
type Stamp struct{ sinceStart atomic.Int64 }

var start = time.Now()

// Touch records the present.
func (s *Stamp) Touch() { s.sinceStart.Store(cmp.Or(int64(time.Since(start)), 1)) }

// Time returns the time of the last Touch, or the zero time.
func (s *Stamp) Time() time.Time {
	if d := s.sinceStart.Load(); d != 0 {
		return start.Add(time.Duration(d))
	}
	return time.Time{}
}

// Until returns a context that ends when either ctx or other ends. If other ends first, the returned context takes
// other's cause.
func Until(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}
