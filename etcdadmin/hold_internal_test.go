package etcdadmin

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// scriptedLock answers its nth extension, counted from 1, with extend. It does not
// answer a release.
type scriptedLock struct {
	extend func(ctx context.Context, n int) error
	calls  int
}

func (l *scriptedLock) Lock(context.Context, types.NamespacedName, time.Duration) (Lock, error) {
	return l, nil
}

func (l *scriptedLock) Extend(ctx context.Context, _ time.Duration) error {
	l.calls++
	return l.extend(ctx, l.calls)
}

func (*scriptedLock) Release(ctx context.Context) { <-ctx.Done() }

func TestRequestIsCoveredOnlyWhileTheLockHasTimeToSpare(t *testing.T) {
	errDown := errors.New("the lock's store is down")
	type script = func(context.Context, int) error
	works := func(context.Context, int) error { return nil }
	hangs := func(ctx context.Context, _ int) error { <-ctx.Done(); return ctx.Err() }
	fails := func(err error) script { return func(context.Context, int) error { return err } }
	frozen := func(d time.Duration) script {
		return func(context.Context, int) error { time.Sleep(d); return nil }
	}
	between := func(first, last int, s script) script {
		return func(ctx context.Context, n int) error {
			if n < first || n > last {
				return nil
			}
			return s(ctx, n)
		}
	}
	const work, unsent, ever = 5 * time.Minute, -1, 1000
	for _, tc := range []struct {
		name       string
		inspection time.Duration
		extend     script
		limit      time.Duration
		lasts      time.Duration
		err        error
	}{
		{"a long request", 0, works, noLimit, work, nil},
		{"a short request", 0, works, sendLimit, sendLimit, nil},
		{"a slow inspection", 19 * time.Second, works, sendLimit, sendLimit, nil},
		{"frozen after the inspection", 21 * time.Second, works, sendLimit, unsent, errLockRanOut},
		{"frozen after the extension", 0, frozen(10 * time.Second), sendLimit, unsent, errLockRanOut},
		{"taken over before", 0, fails(ErrLocked), sendLimit, unsent, ErrLocked},
		{"the store is down before", 0, fails(errDown), sendLimit, unsent, errDown},
		{"the store is silent before", 0, hangs, sendLimit, unsent, context.DeadlineExceeded},
		{"taken over during", 0, between(3, ever, fails(ErrLocked)), noLimit, 4 * time.Second, ErrLocked},
		{"the store is down during", 0, between(3, ever, fails(errDown)), noLimit, 12 * time.Second, errDown},
		{"the store is silent during", 0, between(3, ever, hangs), noLimit, 12 * time.Second, errLockRanOut},
		{"the store is down for a moment", 0, between(3, 5, fails(errDown)), noLimit, work, nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h, err := takeLock(t.Context(), &scriptedLock{extend: tc.extend}, types.NamespacedName{})
				if err != nil {
					t.Fatal(err)
				}
				time.Sleep(tc.inspection)
				lasted := time.Duration(unsent)
				ctx, end, err := h.cover(t.Context(), tc.limit)
				if err == nil {
					began := time.Now()
					pauseFor(ctx, work)
					lasted, err = time.Since(began), end()
				}
				if lasted != tc.lasts || !errors.Is(err, tc.err) {
					t.Errorf("the request had %v, and got %v; want %v and %v", lasted, err, tc.lasts, tc.err)
				}
			})
		})
	}
}

func TestReleaseOutlastsACancellationAndNoDeadline(t *testing.T) {
	for deadline, want := range map[time.Duration]time.Duration{time.Hour: releaseLimit, time.Second: time.Second} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), deadline)
			cancel()
			began := time.Now()
			(&heldLock{lock: &scriptedLock{}}).release(ctx)
			if got := time.Since(began); got != want {
				t.Errorf("with a deadline in %v it had %v, want %v", deadline, got, want)
			}
		})
	}
}
