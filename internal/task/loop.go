// Package task holds the small concurrency tools that the pool's parts share.
package task

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// Never is the delay of a step that should run only when asked to.
const Never = 100 * 365 * 24 * time.Hour

// Loop runs one step function again and again, never twice at once. Between
// steps it is a timer and no goroutine, which is what lets a process look after
// thousands of connections.
type Loop struct {
	ctx  context.Context
	step func(context.Context) time.Duration
	busy sync.WaitGroup

	mu      sync.Mutex
	timer   *time.Timer
	due     time.Time          // of the next step; zero if none is asked for
	cancel  context.CancelFunc // of the running step; nil between steps
	waiters []chan struct{}    // closed when the next step has run to its end
}

// NewLoop returns a loop that is at rest. Each step returns the delay before
// the next one. No step begins once ctx has ended.
func NewLoop(ctx context.Context, step func(context.Context) time.Duration) *Loop {
	l := &Loop{ctx: ctx, step: step}
	l.timer = time.AfterFunc(Never, l.run)
	return l
}

// Within asks for a step to begin after at most d. The channel is closed once a
// step that began after this call has ended, or the loop has.
func (l *Loop) Within(d time.Duration) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiters) == 0 {
		l.waiters = append(l.waiters, make(chan struct{}))
	}
	done := l.waiters[0]
	l.schedule(d)
	return done
}

// Restart cancels the running step, whose input is out of date, and begins
// another. Those who waited for the cancelled step wait for the new one.
func (l *Loop) Restart() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cancel != nil {
		l.cancel()
	}
	l.schedule(0)
}

// Wait blocks until the loop has stopped. Call it after its context has ended.
func (l *Loop) Wait() {
	l.mu.Lock()
	l.schedule(0)
	l.mu.Unlock()
	l.busy.Wait()
}

// schedule brings the next step forward to d from now. l.mu must be held.
func (l *Loop) schedule(d time.Duration) {
	if l.ctx.Err() != nil {
		Discard(l.timer)
		release(l.waiters)
		l.waiters = nil
		return
	}
	if due := time.Now().Add(d); l.due.IsZero() || due.Before(l.due) {
		l.due = due
	}
	if l.cancel == nil {
		l.timer.Reset(time.Until(l.due))
	}
}

func (l *Loop) run() {
	l.mu.Lock()
	// A timer that was reset as it fired calls run twice.
	if l.cancel != nil || l.ctx.Err() != nil || l.due.IsZero() || time.Now().Before(l.due) {
		l.schedule(Never)
		l.mu.Unlock()
		return
	}
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	waiters := l.waiters
	l.cancel, l.due, l.waiters = cancel, time.Time{}, nil
	l.busy.Add(1)
	defer l.busy.Done()
	l.mu.Unlock()

	next := l.step(ctx)

	l.mu.Lock()
	defer l.mu.Unlock()
	if ctx.Err() != nil {
		l.waiters = append(l.waiters, waiters...)
	} else {
		release(waiters)
	}
	l.cancel = nil
	l.schedule(next)
}

// Discard makes a pending timer fire now, which must be harmless. One that is
// only stopped keeps all that it refers to in memory, until the runtime gets
// round to it.
func Discard(timer *time.Timer) {
	if timer.Stop() {
		timer.Reset(0)
	}
}

func release(waiters []chan struct{}) {
	for _, w := range waiters {
		close(w)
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
