package etcdadmin

import (
	"testing"
	"time"
)

func TestWhenAProcessIsKnownToBeANewOne(t *testing.T) {
	asked := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	// seen is a process as it is seen so long after it was asked to stop.
	seen := func(started time.Duration, requests int64, after time.Duration) process {
		return process{Counter: (asked.Add(started).UnixMilli()*countsPerMilli + requests) % (1 << counterBits), At: asked.Add(after)}
	}
	old, unseen := seen(-time.Hour, 1000, 0), anyProcessBefore(asked)
	for _, tc := range []struct {
		name     string
		old, now process
		want     bool
	}{
		{"the same, idle", old, seen(-time.Hour, 1001, time.Second), false},
		{"the same, very busy", old, seen(-time.Hour, 40_000*600, 10*time.Minute), false},
		{"the same, to an operator whose clock is behind", old, seen(-time.Hour, 9000, -5*time.Second), false},
		{"a new one", old, seen(time.Second, 3, 2*time.Second), true},
		{"a new one, to a successor", old, seen(time.Second, 3, 15*time.Minute), true},
		{"a new one whose clock was set back", old, seen(-2*time.Hour, 3, time.Second), true},
		{"one that had only just started", seen(-time.Second, 3, 0), seen(time.Second, 3, 2*time.Second), true},
		{"the same, as the counter wraps", process{Counter: 1<<counterBits - 1, At: asked}, process{Counter: 5, At: asked}, false},
		{"one that could not be asked", unseen, seen(-time.Hour, 1_000_000, time.Second), false},
		{"a new one after that", unseen, seen(time.Second, 3, 2*time.Second), true},
	} {
		if got := tc.now.succeeds(tc.old); got != tc.want {
			t.Errorf("%s: got %v", tc.name, got)
		}
	}
}

func TestAClockThatIsAheadMakesNoProcessNew(t *testing.T) {
	t.Parallel()
	asked := time.Now()
	startedAt := func(offset time.Duration) process {
		return process{Counter: asked.Add(offset).UnixMilli() * countsPerMilli, At: asked}
	}
	for name, tc := range map[string]struct {
		old, now process
		want     bool
	}{
		"a new process":                   {startedAt(-time.Second), startedAt(time.Second), true},
		"the same process":                {startedAt(-time.Second), startedAt(-time.Second), false},
		"the same, by a clock that gains": {startedAt(time.Minute), startedAt(time.Minute), false},
	} {
		if got := tc.now.beganAfter(asked, tc.old); got != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
