package task

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// beat is the period of the clock's timer. Each time that timer fires, the clock takes a sample of how late it
	// fired.
	beat = 50 * time.Millisecond
	// tolerance is how late a sample may be before any time counts as lost.
	tolerance = 50 * time.Millisecond
	// lateFor is how long the process counts as late after it has lost time.
	lateFor = time.Second
	// maxExtensions is how often a timer waits again to make up for lost time. So a process that is
	// late all the time still finds a dead server, after at most ten times the usual wait.
	maxExtensions = 9
	// longPause is the least time, lost all at once, that [Clock.Resumed] reports.
	longPause = 5 * time.Second
)

// Clock measures time without the time that this process loses, because it is stopped, throttled or has more work than
// CPU. Time limits for servers are measured on this clock, so that a server is not blamed for an answer that we were
// too late to read.
//
// The zero Clock is ready. It sees lost time only between a call of [Clock.Run] and the matching stop.
type Clock struct {
	latest atomic.Pointer[sample] // nil before the first Run

	mu    sync.Mutex
	users int
	timer *time.Timer
}

// sample is what was known at the latest beat.
type sample struct {
	lost time.Duration
	// nextDue is when the next beat is due, or zero if the clock does not run.
	nextDue   time.Time
	lateUntil time.Time
	resumed   time.Time // see Resumed
}

// lostBy returns the time lost up to now, including the time by which the next beat is overdue. When the process
// resumes after a pause, all its timers fire at once. A timeout that fires before the beat's timer must already see the
// pause as lost time.
func (s *sample) lostBy(now time.Time) time.Duration {
	switch {
	case s == nil:
		return 0
	case s.nextDue.IsZero():
		return s.lost
	default:
		return s.lost + max(now.Sub(s.nextDue)-tolerance, 0)
	}
}

// showsLongPause reports whether the process has stood still for long since the sample was taken.
func (s *sample) showsLongPause(now time.Time) bool { return s.lostBy(now)-s.lost >= longPause }

// Run keeps the clock sampling until stop is called, which must happen once. Any number of users may run it at a time.
func (c *Clock) Run() (stop func()) {
	c.addUsers(1)
	return func() { c.addUsers(-1) }
}

func (c *Clock) addUsers(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	idle := c.users == 0
	c.users += n
	if idle || c.users == 0 {
		c.takeSample()
	}
}

func (c *Clock) onBeat() {
	// The scheduler runs a timer's function ahead of the goroutines that wait for a CPU. Yield first, so that this
	// sample waits as they do, and their wait counts as lost time.
	runtime.Gosched()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.takeSample()
}

// takeSample also schedules the next beat, if the clock has users. c.mu must be held.
func (c *Clock) takeSample() {
	now, before := time.Now(), c.latest.Load()
	next := &sample{lost: before.lostBy(now)}
	if before != nil {
		next.lateUntil, next.resumed = before.lateUntil, before.resumed
		if next.lost > before.lost {
			next.lateUntil = now.Add(lateFor)
		}
		if before.showsLongPause(now) {
			next.resumed = now
		}
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.users > 0 {
		next.nextDue, c.timer = now.Add(beat), time.AfterFunc(beat, c.onBeat)
	}
	c.latest.Store(next)
}

// Lost returns all the time that the process has lost so far.
func (c *Clock) Lost() time.Duration { return c.latest.Load().lostBy(time.Now()) }

// Late reports whether the process has lost time within the last second.
func (c *Clock) Late() bool {
	now, s := time.Now(), c.latest.Load()
	return s != nil && (now.Before(s.lateUntil) || s.lostBy(now) > s.lost)
}

// Resumed returns when the process last began to run again after a pause of 5 s or more, or the zero time. Whatever it
// reads soon after that may have waited in a socket for the whole pause.
func (c *Clock) Resumed() time.Time {
	s := c.latest.Load()
	if s == nil {
		return time.Time{}
	}
	if s.showsLongPause(time.Now()) { // The caller has woken before the beat.
		c.onBeat()
	}
	return c.latest.Load().resumed
}

// Stopwatch measures from a moment on.
type Stopwatch struct {
	clock      *Clock
	began      time.Time
	lostBefore time.Duration
}

// Start returns a stopwatch that measures from now on.
func (c *Clock) Start() Stopwatch {
	// Load the sample before reading the time. In the other order, a pause between the two lines would go into
	// lostBefore although it came after began, and Elapsed would not leave it out.
	s := c.latest.Load()
	now := time.Now()
	return Stopwatch{clock: c, began: now, lostBefore: s.lostBy(now)}
}

// Lost returns the time that the process has lost since the start.
func (s Stopwatch) Lost() time.Duration { return s.clock.Lost() - s.lostBefore }

// Elapsed returns the time since the start, without what the process has lost.
func (s Stopwatch) Elapsed() time.Duration {
	now := s.clock.Start()
	return now.began.Sub(s.began) - (now.lostBefore - s.lostBefore)
}

// Timer is a pending call of a function.
type Timer struct {
	since Stopwatch
	limit time.Duration

	mu         sync.Mutex
	timer      *time.Timer
	extensions int
	ended      bool
}

// AfterFunc is time.AfterFunc on this clock.
func (c *Clock) AfterFunc(limit time.Duration, f func()) *Timer {
	t := &Timer{since: c.Start(), limit: limit}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(limit, func() {
		if t.expireOrExtend() {
			f()
		}
	})
	return t
}

func (t *Timer) expireOrExtend() (expired bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended {
		return false
	}
	if left := t.limit - t.since.Elapsed(); left > 0 && t.extensions < maxExtensions {
		t.extensions++
		t.timer.Reset(left)
		return false
	}
	t.ended = true
	return true
}

// Stop reports whether it has prevented the call.
func (t *Timer) Stop() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	pending := !t.ended
	t.ended = true
	return pending
}

// WithTimeout is context.WithTimeout on this clock. The limit does not show in the context's Deadline, because lost
// time may extend it. So do not give such a context to a user's hook, which may rely on Deadline to limit its own work.
func (c *Clock) WithTimeout(parent context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if limit <= 0 {
		return context.WithTimeout(parent, limit)
	}
	inner, end := context.WithCancelCause(parent)
	timer := c.AfterFunc(limit, func() { end(errTimedOut) })
	return &timeout{Context: parent, inner: inner}, func() {
		timer.Stop()
		end(nil)
	}
}

var errTimedOut = errors.New("timed out")

// timeout has its parent's values and deadline, and ends with inner. It does not embed inner, because
// contexts that were derived from it would then take their error from inner, and report Canceled.
type timeout struct {
	context.Context
	inner context.Context
}

func (t *timeout) Done() <-chan struct{} { return t.inner.Done() }

func (t *timeout) Err() error {
	err := t.inner.Err()
	if err != nil && errors.Is(context.Cause(t.inner), errTimedOut) {
		return context.DeadlineExceeded
	}
	return err
}

// AfterFunc is the method that package context looks for in a parent of an unknown type. Without it, each context
// derived from t would need a goroutine to wait for t to end.
func (t *timeout) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(t.inner, f) }
