package breaker_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var down = remoteerr.New(remoteerr.APIServer, remoteerr.Refused, io.EOF)

func begin(t *testing.T, b *breaker.Breaker) func(error) {
	t.Helper()
	done, err := b.Allow()
	if err != nil {
		t.Fatalf("Allow: %v", err)
	}
	return done
}

func wantJittered(t *testing.T, got, full time.Duration) {
	t.Helper()
	if got > full || got < full-full/5 {
		t.Fatalf("wait = %v, want %v less at most a fifth", got, full)
	}
}

func TestOnlyConnectionErrorsInARowOpenIt(t *testing.T) {
	for _, tc := range []struct {
		name     string
		limit    int
		outcomes []error
		failures int
		open     bool
	}{
		{"below the default limit", 0, []error{down, down}, 2, false},
		{"at the default limit", 0, []error{down, down, down}, 3, true},
		{"own limit", 1, []error{down}, 1, true},
		{"negative limit", -1, []error{down, down}, 2, false},
		{"an answer ends the streak", 0, []error{down, down, nil, down}, 1, false},
		{"other errors do not count", 0, []error{io.EOF, context.Canceled, io.EOF}, 0, false},
		{"other errors do not end the streak", 0, []error{down, down, context.Canceled, down}, 3, true},
		{"wrapped and aggregated", 2, []error{fmt.Errorf("get: %w", down), utilerrors.NewAggregate([]error{io.EOF, down})}, 2, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			trips := 0
			b := breaker.New(breaker.Options{Failures: tc.limit}, func() { trips++ })
			for _, outcome := range tc.outcomes {
				begin(t, b)(outcome)
			}
			if _, err := b.Allow(); (err != nil) != tc.open || (trips == 1) != tc.open || b.RetryAt().IsZero() == tc.open {
				t.Errorf("Allow = %v, RetryAt = %v after %d trips; want open = %t", err, b.RetryAt(), trips, tc.open)
			}
			if got := b.Failures(); got != tc.failures {
				t.Errorf("Failures = %d, want %d", got, tc.failures)
			}
		})
	}
}

func TestRefusalIsACopyOfTheLastFailure(t *testing.T) {
	b := breaker.New(breaker.Options{}, nil)
	b.Trip(down)
	last := remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, context.DeadlineExceeded)
	last.MaybeSent = true
	b.Trip(last)
	b.Err().Reason = remoteerr.Closed

	got := b.Err()
	if got.Reason != remoteerr.Timeout || !errors.Is(got, context.DeadlineExceeded) || !got.BreakerOpen || got.MaybeSent {
		t.Errorf("Err = %v, want an unsent Timeout with the breaker open", got)
	}
	if last.BreakerOpen || !last.MaybeSent {
		t.Errorf("the owner's error was changed: %v", last)
	}
}

func TestFailedTrialsLengthenTheWaitUntilReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		trips := 0
		b := breaker.New(breaker.Options{}, func() { trips++ })
		for i, seconds := range []int{1, 2, 4, 8, 16, 30, 30} {
			b.Trip(down)
			wantJittered(t, time.Until(b.RetryAt()), time.Duration(seconds)*time.Second)
			wantJittered(t, b.Err().RetryAfter, time.Duration(seconds)*time.Second)
			if trips != i+1 || b.Failures() != i+1 {
				t.Fatalf("%d trips and %d failures, want %d", trips, b.Failures(), i+1)
			}
			time.Sleep(time.Until(b.RetryAt()))
		}

		b.Reset()
		if b.Err() != nil || b.Failures() != 0 || !b.RetryAt().IsZero() {
			t.Fatalf("after Reset: Err = %v, Failures = %d, RetryAt = %v", b.Err(), b.Failures(), b.RetryAt())
		}
		b.Trip(down)
		wantJittered(t, time.Until(b.RetryAt()), time.Second)
	})
}

func TestTimeAloneNeverClosesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := breaker.New(breaker.Options{Failures: 1}, nil)
		begin(t, b)(down)
		time.Sleep(365 * 24 * time.Hour)
		_, err := b.Allow()
		refusal, ok := remoteerr.Find(err)
		if !ok {
			t.Fatalf("Allow = %v, want a refusal", err)
		}
		wantJittered(t, refusal.RetryAfter, time.Second)
	})
}

func TestLateResultsChangeNothing(t *testing.T) {
	b := breaker.New(breaker.Options{Failures: 1}, nil)
	answered, failed, failedLater := begin(t, b), begin(t, b), begin(t, b)
	b.Trip(down)
	retryAt := b.RetryAt()
	answered(nil)
	failed(down)
	if !b.RetryAt().Equal(retryAt) {
		t.Errorf("RetryAt moved from %v to %v", retryAt, b.RetryAt())
	}

	b.Reset()
	failedLater(down)
	if b.Err() != nil || b.Failures() != 0 {
		t.Errorf("a call from before Reset counted: Err = %v, Failures = %d", b.Err(), b.Failures())
	}
}

func TestConcurrentFailuresTripOnce(t *testing.T) {
	var trips atomic.Int32
	b := breaker.New(breaker.Options{}, func() { trips.Add(1) })
	var calls sync.WaitGroup
	for range 100 {
		calls.Go(func() {
			if done, err := b.Allow(); err == nil {
				done(down)
			}
		})
	}
	calls.Wait()
	if trips.Load() != 1 || b.Failures() != 3 {
		t.Errorf("%d trips and %d failures, want 1 and 3", trips.Load(), b.Failures())
	}
}

func TestOnTripMayUseTheBreaker(t *testing.T) {
	var b *breaker.Breaker
	b = breaker.New(breaker.Options{Failures: 1}, func() { b.Reset() })
	begin(t, b)(down)
	if err := b.Err(); err != nil {
		t.Errorf("Err = %v after onTrip reset the breaker", err)
	}
}

func TestBackoffIsJitteredWithinItsBounds(t *testing.T) {
	for _, tc := range []struct {
		name    string
		options breaker.Options
		n       int
		want    time.Duration
	}{
		{"before any failure", breaker.Options{}, 0, time.Second},
		{"endless outage", breaker.Options{}, math.MaxInt, 30 * time.Second},
		{"own start", breaker.Options{MinBackoff: time.Millisecond}, 4, 8 * time.Millisecond},
		{"cap below the start", breaker.Options{MaxBackoff: time.Millisecond}, 1, time.Millisecond},
		{"negative options", breaker.Options{MinBackoff: -1, MaxBackoff: -1}, 2, 2 * time.Second},
		{"no overflow", breaker.Options{MinBackoff: 1, MaxBackoff: math.MaxInt64}, 100, 1 << 62},
	} {
		t.Run(tc.name, func(t *testing.T) {
			seen := map[time.Duration]bool{}
			for range 100 {
				wait := tc.options.Backoff(tc.n)
				wantJittered(t, wait, tc.want)
				seen[wait] = true
			}
			if len(seen) == 1 {
				t.Error("every wait was the same")
			}
		})
	}
}

func TestAnErrorThatOnlyMatchesErrConnectionOpensItToo(t *testing.T) {
	trips := 0
	b := breaker.New(breaker.Options{}, func() { trips++ })
	outcome := fmt.Errorf("dialling: %w", remoteerr.ErrConnection)
	for range 3 {
		begin(t, b)(outcome)
	}
	_, err := b.Allow()
	if refusal, ok := remoteerr.Find(err); !ok || !refusal.BreakerOpen || !errors.Is(err, outcome) || trips != 1 {
		t.Errorf("Allow = %v after %d trips, want a refusal that holds the last failure, after one", err, trips)
	}
}

func TestATripNeedsNoCause(t *testing.T) {
	b := breaker.New(breaker.Options{}, nil)
	b.Trip(nil)
	if refusal := b.Err(); refusal == nil || refusal.Reason != remoteerr.Unreachable {
		t.Errorf("Err = %v, want Unreachable", refusal)
	}
}
