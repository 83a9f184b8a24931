// Package task holds the small concurrency tools that the pool's parts share.
package task

import (
	"context"
	"math/rand/v2"
	"time"
)

// Never is a wait that does not end.
const Never = 100 * 365 * 24 * time.Hour

// Discard makes a pending timer fire now, which must be harmless. One that is
// only stopped keeps all that it refers to in memory, until the runtime gets
// round to it.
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

// Pause waits until d has passed, wake is ready or ctx has ended, and reports
// whether it was wake. A nil wake is never ready.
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
