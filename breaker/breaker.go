// Package breaker is the circuit breaker that stands in front of a remote API
// server or etcd member.
//
// It differs from the textbook breaker in two ways. It has no half-open state: callers are refused until the breaker's
// owner has made a trial, which is its own attempt to connect, and has called [Breaker.Reset]. So no caller ever waits
// for a dial that is likely to fail. And every trip asks for fresh credentials, since stale credentials look just like
// an outage.
package breaker

import (
	"errors"
	"math"
	"math/rand/v2"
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
	// gobreaker v2.4.0 can be neither forced open nor reset, so Trip and Reset
	// swap in another circuit. Calls that began earlier report to the old one,
	// where their results change nothing.
	circuit atomic.Pointer[circuit]
}

// New returns a closed breaker. It calls onTrip, which may be nil, when it
// opens and after each failed trial: that is the cue to read the credentials
// again, bypassing caches. onTrip runs under no lock and must not block.
func New(options Options, onTrip func()) *Breaker {
	b := &Breaker{options: options, onTrip: onTrip}
	b.Reset()
	return b
}

// Allow asks to make a call. If the breaker is open it returns the error of
// [Breaker.Err]. Otherwise report the outcome to done, once: nil if the server
// answered, whatever it said; a connection error to count a failure; any other
// error to count nothing.
func (b *Breaker) Allow() (done func(error), err error) {
	c := b.circuit.Load()
	count, err := c.Allow()
	if err != nil {
		return nil, b.refusal(c.trip)
	}
	return func(outcome error) {
		cause := connectionError(outcome)
		if cause == nil {
			count(outcome)
			return
		}
		failed := &failure{cause: cause}
		count(failed)
		if trip := c.tripped(); trip != nil && trip.failure == failed && b.circuit.Load() == c {
			b.announceTrip()
		}
	}, nil
}

// connectionError returns the connection error that an outcome stands for, or nil.
func connectionError(outcome error) *remoteerr.RemoteClusterConnectionError {
	if found, ok := remoteerr.Find(outcome); ok {
		return found
	}
	if errors.Is(outcome, remoteerr.ErrConnection) {
		return remoteerr.New(remoteerr.APIServer, remoteerr.Classify(outcome), outcome)
	}
	return nil
}

// Trip opens the breaker at once. If it is open already, Trip records a failed
// trial and lengthens the backoff.
func (b *Breaker) Trip(cause *remoteerr.RemoteClusterConnectionError) {
	if cause == nil {
		cause = remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable, errors.New("the breaker was tripped"))
	}
	for {
		old := b.circuit.Load()
		swapped := b.circuit.CompareAndSwap(old, old.trippedBy(cause, b.options))
		if swapped {
			break
		}
	}
	b.announceTrip()
}

func (b *Breaker) announceTrip() {
	if b.onTrip != nil {
		b.onTrip()
	}
}

// Reset closes the breaker and forgets all failures.
func (b *Breaker) Reset() {
	b.circuit.Store(newCircuit(b.options, positiveOr(b.options.Failures, 3), history{}))
}

// Err returns nil while the breaker is closed. Otherwise it returns a copy of
// the last failure, with BreakerOpen set and with the time until the next trial
// as its RetryAfter.
func (b *Breaker) Err() *remoteerr.RemoteClusterConnectionError {
	if trip := b.circuit.Load().tripped(); trip != nil {
		return b.refusal(trip)
	}
	return nil
}

func (b *Breaker) refusal(trip *trip) *remoteerr.RemoteClusterConnectionError {
	refusal := *trip.failure.cause
	refusal.BreakerOpen, refusal.MaybeSent = true, false
	// If the trial is due or under way, the time until retryAt is not positive. Report
	// at least the first backoff, because a caller that came back at once would spin.
	refusal.RetryAfter = max(time.Until(trip.retryAt), b.options.Backoff(1))
	return &refusal
}

// RetryAt returns when the owner should make its next trial, or the zero time
// while the breaker is closed.
func (b *Breaker) RetryAt() time.Time {
	if trip := b.circuit.Load().tripped(); trip != nil {
		return trip.retryAt
	}
	return time.Time{}
}

// Failures returns the number of failures since the last success.
func (b *Breaker) Failures() int { return b.circuit.Load().history().failures }

// never is a timeout that keeps gobreaker from going half-open, since the breaker's owner makes the trials.
const never = 100 * 365 * 24 * time.Hour

// circuit is a gobreaker that opens once and stays open. gobreaker alone says whether
// it is open. The circuit adds why it opened, and when the next trial is due.
type circuit struct {
	*gobreaker.TwoStepCircuitBreaker[struct{}]
	// trip is written under gobreaker's mutex as it opens. Read it only after
	// gobreaker has said that it is open.
	trip *trip
}

// failure is an outcome that counts against the breaker. Each failure is a
// distinct pointer, so a call can tell whether its own failure opened the circuit.
type failure struct {
	cause *remoteerr.RemoteClusterConnectionError
}

func (f *failure) Error() string { return f.cause.Error() }

// history counts what has gone wrong since the last success.
type history struct{ failures, trips int }

// trip is the record of a circuit's opening.
type trip struct {
	history
	failure *failure
	retryAt time.Time
}

// newCircuit returns a closed circuit that opens on limit failures in a row.
func newCircuit(options Options, limit int, earlier history) *circuit {
	c := &circuit{}
	// latest passes the newest failure from IsExcluded to ReadyToTrip. It needs no lock, because both run under
	// gobreaker's mutex.
	var latest *failure
	c.TwoStepCircuitBreaker = gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout: never,
		IsExcluded: func(outcome error) bool {
			latest, _ = outcome.(*failure) //nolint:errorlint // Nothing wraps it.
			return outcome != nil && latest == nil
		},
		ReadyToTrip: func(counts gobreaker.Counts) bool {
			if int(counts.ConsecutiveFailures) < limit {
				return false
			}
			now := history{failures: earlier.failures + limit, trips: earlier.trips + 1}
			c.trip = &trip{history: now, failure: latest, retryAt: time.Now().Add(options.Backoff(now.trips))}
			return true
		},
	})
	return c
}

// trippedBy returns an open circuit to take c's place.
func (c *circuit) trippedBy(cause *remoteerr.RemoteClusterConnectionError, options Options) *circuit {
	next := newCircuit(options, 1, c.history())
	count, _ := next.Allow() // A new circuit is closed.
	count(&failure{cause: cause})
	return next
}

// tripped returns nil while the circuit is closed.
func (c *circuit) tripped() *trip {
	if c.State() != gobreaker.StateOpen {
		return nil
	}
	return c.trip
}

func (c *circuit) history() history {
	// Read the counts before the state. gobreaker clears the counts as it opens, so in the other order a circuit that
	// opened between the two reads would seem to have no failures.
	counts := c.Counts()
	if trip := c.tripped(); trip != nil {
		return trip.history
	}
	return history{failures: int(counts.ConsecutiveFailures)}
}
