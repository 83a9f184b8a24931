package breaker

import (
	"time"

	"github.com/sony/gobreaker/v2"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// never keeps gobreaker from going half-open: the trials are the owner's.
const never = 100 * 365 * 24 * time.Hour

// circuit is a gobreaker that opens once and stays open. gobreaker alone says
// whether it is open. The circuit adds why, and until when.
type circuit struct {
	*gobreaker.TwoStepCircuitBreaker[struct{}]
	// trip is written under gobreaker's mutex as it opens. Read it only after
	// gobreaker has said that it is open.
	trip *trip
}

// failure is an outcome that counts. Each has its own address, so a call can
// tell whether it was the one that opened the circuit.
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
	var latest *failure // Both functions below run under gobreaker's mutex.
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
	counts := c.Counts() // gobreaker clears them as it opens, so they are read first.
	if trip := c.tripped(); trip != nil {
		return trip.history
	}
	return history{failures: int(counts.ConsecutiveFailures)}
}
