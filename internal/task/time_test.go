package task_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

const s = time.Second

func ready(c <-chan struct{}) bool {
	synctest.Wait()
	select {
	case <-c:
		return true
	default:
		return false
	}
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

func TestSpreadCoversTheSecondHalf(t *testing.T) {
	var waits []time.Duration
	for range 1000 {
		waits = append(waits, task.Spread(10*s))
	}
	if low, high := slices.Min(waits), slices.Max(waits); low < 5*s || low > 6*s || high < 9*s || high > 10*s {
		t.Errorf("waits range from %v to %v, want 5s to 10s", low, high)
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
