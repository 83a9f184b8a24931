package task

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// holdUp keeps a running clock from sampling for d, as a process that does not run would.
func holdUp(c *Clock, d time.Duration) {
	c.timer.Stop()
	time.Sleep(d)
	c.onBeat()
}

func TestLostTimeDoesNotCountAgainstALimit(t *testing.T) {
	const limit, credit = 5 * time.Second, beat + tolerance // credit is the part of a hold-up that counts.
	for name, tc := range map[string]struct {
		hold        func(*Clock)
		after, lost time.Duration
	}{
		"on time":       {func(*Clock) {}, limit, 0},
		"a little late": {func(c *Clock) { holdUp(c, credit) }, limit, 0},
		"a pause":       {func(c *Clock) { holdUp(c, 30*time.Second) }, 30*time.Second - credit + limit, 30*time.Second - credit},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var c Clock
				defer c.Run()()
				began := time.Now()
				ctx, cancel := c.WithTimeout(t.Context(), limit)
				defer cancel()
				derived, cancelDerived := context.WithCancel(ctx)
				defer cancelDerived()
				tc.hold(&c)
				<-derived.Done()
				if time.Since(began) != tc.after || c.Lost() != tc.lost {
					t.Errorf("it ended after %v, with %v lost", time.Since(began), c.Lost())
				}
				for _, err := range []error{ctx.Err(), derived.Err(), context.Cause(ctx), context.Cause(derived)} {
					if !errors.Is(err, context.DeadlineExceeded) {
						t.Errorf("it ended with %v", err)
					}
				}
			})
		})
	}
}

func TestAProcessThatIsAlwaysLateStillGivesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Clock
		defer c.Run()()
		began, fired := time.Now(), make(chan time.Duration, 1)
		c.AfterFunc(time.Second, func() { fired <- time.Since(began) })
		for range 30 {
			holdUp(&c, time.Second)
		}
		if after := <-fired; after < 5*time.Second || after > 10*time.Second {
			t.Errorf("it fired after %v", after)
		}
	})
}

func TestAClockIsLateOnlyForAWhileAndOnlyWhileItRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Clock
		stop := c.Run()
		holdUp(&c, time.Second)
		wasLate, lost := c.Late(), c.Lost()
		time.Sleep(lateFor)
		stop()
		time.Sleep(time.Hour)
		defer c.Run()()
		if !wasLate || c.Late() || c.Lost() != lost {
			t.Errorf("late: first %t, then %t; lost: first %v, then %v", wasLate, c.Late(), lost, c.Lost())
		}
	})
}

func TestATimeoutEndsWithItsParent(t *testing.T) {
	parent, cancelParent := context.WithCancelCause(t.Context())
	ctx, cancel := new(Clock).WithTimeout(parent, time.Hour)
	defer cancel()
	cause := errors.New("the cause")
	cancelParent(cause)
	if !errors.Is(ctx.Err(), context.Canceled) || !errors.Is(context.Cause(ctx), cause) {
		t.Errorf("it ended with %v, because of %v", ctx.Err(), context.Cause(ctx))
	}
}
