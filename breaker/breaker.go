// Package breaker is the circuit breaker that stands in front of a remote API
// server or etcd member.
//
// It differs from the textbook breaker in two ways. It has no half-open state:
// callers are refused until its owner has made a trial of its own and called
// [Breaker.Reset], so that no caller ever waits for a dial that is likely to
// fail. And every trip asks for fresh credentials, since stale ones look just
// like an outage.
package breaker

import (
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sony/gobreaker/v2"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Options tune a breaker. The zero value suits production.
type Options struct {
	// Failures is how many failures in a row open the breaker. Default: 3.
	Failures int
	// MinBackoff is the wait before the first trial. It doubles with each
	// trial that fails. Default: 1 s.
	MinBackoff time.Duration
	// MaxBackoff caps the wait. Default: 30 s.
	MaxBackoff time.Duration
}

// Backoff returns the wait after the nth failure in a row, counting from 1. Up
// to a fifth is taken off at random, so that a fleet does not retry in step.
func (o Options) Backoff(n int) time.Duration {
	wait, limit := positiveOr(o.MinBackoff, time.Second), positiveOr(o.MaxBackoff, 30*time.Second)
	for ; n > 1 && wait < limit && wait < math.MaxInt64/2; n-- {
		wait *= 2
	}
	wait = min(wait, limit)
	return wait - rand.N(wait/5+1) //nolint:gosec // Jitter needs no secrecy.
}

func positiveOr[T int | time.Duration](value, fallback T) T {
	if value > 0 {
		return value
	}
	return fallback
}

// Breaker counts failures to connect and refuses calls while it is open. It is
// safe for concurrent use, and has no goroutine or timer.
type Breaker struct {
	options Options
	onTrip  func()

	// counter holds the streak while the breaker is closed. gobreaker can be
	// neither forced open nor reset, so Reset swaps in a new one; results of
	// calls that began before then go to the old one and are lost, as they
	// should be.
	counter atomic.Pointer[counter]
	open    atomic.Pointer[opening] // nil while closed

	mu sync.Mutex // serialises opening and closing
}

type counter = gobreaker.TwoStepCircuitBreaker[struct{}]

// opening is the immutable record of the latest trip.
type opening struct {
	cause    *remoteerr.RemoteClusterConnectionError
	failures int // in a row, trials included
	trials   int
	retryAt  time.Time
}

// New returns a closed breaker. It calls onTrip, which may be nil, when it
// opens and after each failed trial: that is the cue to read the credentials
// again, bypassing caches. onTrip runs under no lock and must not block.
func New(options Options, onTrip func()) *Breaker {
	b := &Breaker{options: options, onTrip: onTrip}
	b.counter.Store(b.newCounter())
	return b
}

func (b *Breaker) newCounter() *counter {
	limit := positiveOr(b.options.Failures, 3)
	return gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout:     100 * 365 * 24 * time.Hour, // never half-open
		ReadyToTrip: func(c gobreaker.Counts) bool { return int(c.ConsecutiveFailures) >= limit },
		IsExcluded:  func(err error) bool { return err != nil && !errors.Is(err, remoteerr.ErrConnection) },
	})
}

// Allow asks to make a call. If the breaker is open it returns the error of
// [Breaker.Err]. Otherwise report the outcome to done, once: nil if the server
// answered, whatever it said; a connection error to count a failure; any other
// error to count nothing.
func (b *Breaker) Allow() (done func(error), err error) {
	if refusal := b.Err(); refusal != nil {
		return nil, refusal
	}
	c := b.counter.Load()
	count, err := c.Allow()
	if err != nil {
		// Another call's failure is opening the breaker at this moment.
		return func(error) {}, nil //nolint:nilerr // The call goes ahead uncounted.
	}
	return func(outcome error) {
		count(outcome)
		if cause, failed := remoteerr.Find(outcome); failed && c.State() == gobreaker.StateOpen {
			b.trip(cause, c)
		}
	}, nil
}

// Trip opens the breaker at once. If it is open already, Trip records a failed
// trial and lengthens the backoff.
func (b *Breaker) Trip(cause *remoteerr.RemoteClusterConnectionError) { b.trip(cause, nil) }

// trip opens the breaker on behalf of a counter, or of the owner if that is nil.
func (b *Breaker) trip(cause *remoteerr.RemoteClusterConnectionError, by *counter) {
	b.mu.Lock()
	last := b.open.Load()
	if by != nil && (last != nil || by != b.counter.Load()) {
		b.mu.Unlock()
		return
	}
	next := &opening{cause: cause, failures: b.Failures() + 1, trials: 1}
	switch {
	case by != nil:
		next.failures = positiveOr(b.options.Failures, 3)
	case last != nil:
		next.trials += last.trials
	}
	next.retryAt = time.Now().Add(b.options.Backoff(next.trials))
	b.open.Store(next)
	b.mu.Unlock()

	if b.onTrip != nil {
		b.onTrip()
	}
}

// Reset closes the breaker and forgets all failures.
func (b *Breaker) Reset() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.counter.Store(b.newCounter())
	b.open.Store(nil)
}

// Err returns nil while the breaker is closed. Otherwise it returns a copy of
// the last failure, with BreakerOpen set and RetryAfter reaching to the next
// trial.
func (b *Breaker) Err() *remoteerr.RemoteClusterConnectionError {
	open := b.open.Load()
	if open == nil {
		return nil
	}
	refusal := *open.cause
	refusal.BreakerOpen, refusal.MaybeSent = true, false
	// A trial that is due or under way leaves no time to report, and a caller
	// that came back at once would spin.
	refusal.RetryAfter = max(time.Until(open.retryAt), b.options.Backoff(1))
	return &refusal
}

// RetryAt returns when the owner should make its next trial, or the zero time
// while the breaker is closed.
func (b *Breaker) RetryAt() time.Time {
	if open := b.open.Load(); open != nil {
		return open.retryAt
	}
	return time.Time{}
}

// Failures returns the number of failures since the last success.
func (b *Breaker) Failures() int {
	if open := b.open.Load(); open != nil {
		return open.failures
	}
	return int(b.counter.Load().Counts().ConsecutiveFailures)
}
