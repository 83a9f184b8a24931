package task_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

const s = time.Second

// ready reports whether c is closed once everything that can run has run.
func ready(c <-chan struct{}) bool {
	synctest.Wait()
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestLoopSchedulesSteps(t *testing.T) {
	for _, tc := range []struct {
		name        string
		takes, next time.Duration
		drive       func(*task.Loop)
		want        []time.Duration // when steps begin, in the first minute
	}{
		{"at rest until asked", 0, s, func(*task.Loop) {}, nil},
		{"the delay counts from a step's end", 5 * s, 20 * s, func(l *task.Loop) { l.Within(s) }, []time.Duration{s, 26 * s, 51 * s}},
		{"the earliest request wins", 0, task.Never, func(l *task.Loop) {
			l.Within(9 * s)
			l.Within(2 * s)
			l.Within(5 * s)
		}, []time.Duration{2 * s}},
		{"requests during a step make one more", 5 * s, task.Never, func(l *task.Loop) {
			l.Within(0)
			time.Sleep(s)
			l.Within(0)
			l.Within(s)
		}, []time.Duration{0, 5 * s}},
		{"Restart cuts a step short", 5 * s, task.Never, func(l *task.Loop) {
			l.Within(0)
			time.Sleep(s)
			l.Restart()
		}, []time.Duration{0, s}},
		{"Restart wakes a loop at rest", 0, task.Never, (*task.Loop).Restart, []time.Duration{0}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				start := time.Now()
				var got []time.Duration
				loop := task.NewLoop(ctx, func(ctx context.Context) time.Duration {
					got = append(got, time.Since(start))
					task.Pause(ctx, tc.takes, nil)
					return tc.next
				})
				tc.drive(loop)
				time.Sleep(time.Hour)
				loop.Wait()
				if !slices.Equal(got, tc.want) {
					t.Errorf("steps began at %v, want %v", got, tc.want)
				}
			})
		})
	}
}

func TestWithinWaitsForAWholeFreshStep(t *testing.T) {
	for _, tc := range []struct {
		name string
		ask  func(*task.Loop) <-chan struct{}
		want time.Duration
	}{
		{"at rest", func(l *task.Loop) <-chan struct{} { return l.Within(s) }, 6 * s},
		{"during a step", func(l *task.Loop) <-chan struct{} {
			l.Within(0)
			time.Sleep(s)
			return l.Within(0)
		}, 10 * s},
		{"across a restart", func(l *task.Loop) <-chan struct{} {
			done := l.Within(0)
			time.Sleep(2 * s)
			l.Restart()
			return done
		}, 7 * s},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				loop := task.NewLoop(t.Context(), func(ctx context.Context) time.Duration {
					task.Pause(ctx, 5*s, nil)
					return task.Never
				})
				t.Cleanup(loop.Wait)
				start := time.Now()
				<-tc.ask(loop)
				if got := time.Since(start); got != tc.want {
					t.Errorf("released after %v, want %v", got, tc.want)
				}
			})
		})
	}
}

func TestWaitOutlastsTheStepAndReleasesEveryone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		finished := 0
		loop := task.NewLoop(ctx, func(ctx context.Context) time.Duration {
			<-ctx.Done()
			time.Sleep(s)
			finished++
			return 0
		})
		running := loop.Within(0)
		synctest.Wait()
		pending := loop.Within(0)
		cancel()
		loop.Wait()
		if finished != 1 {
			t.Errorf("%d steps had finished when Wait returned, want 1", finished)
		}
		if !ready(running) || !ready(pending) || !ready(loop.Within(time.Hour)) {
			t.Error("a waiter outlived the loop")
		}
	})
}

// This runs on the real clock, where a timer can be reset just as it fires.
func TestStepsNeverOverlap(t *testing.T) {
	var running, steps atomic.Int32
	loop := task.NewLoop(t.Context(), func(context.Context) time.Duration {
		if running.Add(1) > 1 {
			t.Error("two steps at once")
		}
		defer running.Add(-1)
		steps.Add(1)
		time.Sleep(time.Microsecond)
		return task.Never
	})
	t.Cleanup(loop.Wait)
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range 100 {
				before := steps.Load()
				loop.Restart()
				<-loop.Within(0)
				if steps.Load() == before {
					t.Error("released before a new step had run")
				}
			}
		})
	}
	callers.Wait()
}

func TestJitterSpreadsByATenth(t *testing.T) {
	var waits []time.Duration
	for range 1000 {
		waits = append(waits, task.Jitter(10*s))
	}
	if low, high := slices.Min(waits), slices.Max(waits); low < 9*s || low >= 10*s || high <= 10*s || high > 11*s {
		t.Errorf("waits range from %v to %v, want 9s to 11s", low, high)
	}
	if got := task.Jitter(0); got != 0 {
		t.Errorf("Jitter(0) = %v", got)
	}
}

func TestPauseEndsAtTheFirstEvent(t *testing.T) {
	for _, tc := range []struct {
		name             string
		pause, wake, end time.Duration
		woken            bool
	}{
		{"time", s, 2 * s, 3 * s, false},
		{"wake", 2 * s, s, 3 * s, true},
		{"context", 3 * s, 2 * s, s, false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), tc.end)
				defer cancel()
				wake := make(chan struct{})
				defer time.AfterFunc(tc.wake, func() { close(wake) }).Stop()
				start := time.Now()
				if woken := task.Pause(ctx, tc.pause, wake); woken != tc.woken || time.Since(start) != s {
					t.Errorf("Pause = %t after %v, want %t after 1s", woken, time.Since(start), tc.woken)
				}
			})
		})
	}
}
