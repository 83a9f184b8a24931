package task_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

func TestBroadcastWakesOnlyEarlierWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var signal task.Signal
		signal.Broadcast()
		first, second := signal.Next(), signal.Next()
		if ready(first) {
			t.Error("woken by a broadcast from before Next")
		}
		signal.Broadcast()
		if !ready(first) || !ready(second) || ready(signal.Next()) {
			t.Error("want both waiters woken, and a new one not")
		}
	})
}

func TestStampIsTheExactTimeOfTheLastTouch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stamp task.Stamp
		if got := stamp.Time(); !got.IsZero() {
			t.Errorf("Time = %v before any Touch", got)
		}
		for range 2 { // An odd and an even nanosecond.
			stamp.Touch()
			time.Sleep(time.Minute + 1)
			if got := time.Since(stamp.Time()); got != time.Minute+1 {
				t.Errorf("touched %v ago, want %v", got, time.Minute+1)
			}
		}
	})
}

func TestUntilEndsWithEitherContext(t *testing.T) {
	errOwn, errOther := errors.New("own"), errors.New("other")
	for _, want := range []error{errOwn, errOther, context.Canceled} {
		t.Run(want.Error(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				own, endOwn := context.WithCancelCause(t.Context())
				other, endOther := context.WithCancelCause(t.Context())
				ctx, cancel := task.Until(own, other)
				defer cancel()
				if ready(ctx.Done()) {
					t.Fatal("ended by itself")
				}
				map[error]func(error){errOwn: endOwn, errOther: endOther, context.Canceled: func(error) { cancel() }}[want](want)
				if !ready(ctx.Done()) || !errors.Is(context.Cause(ctx), want) {
					t.Errorf("cause = %v, want %v", context.Cause(ctx), want)
				}
			})
		})
	}
}
