package rules

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides how long things wait: an API call for the rate limit or after a Retry-After, and a caller for a
// connection. It also decides how long a dial or a read counts against the pool's limit on concurrent work, and how
// many sockets one dial may try.

// Queued is a call that may have to wait for the rate limit.
type Queued struct {
	// Limit is the longest wait that the options allow, and Left is all the
	// time that the call has.
	Limit, Left time.Duration
	// Latency is how long the cluster's calls take once they are sent.
	Latency time.Duration
}

// Patience returns the longest wait that still leaves the call time to be answered. If calls could wait right up to
// their deadlines, then under overload every call would do so, and every call would be sent too late.
func (q Queued) Patience() time.Duration {
	return min(q.Limit, q.Left-max(min(q.Left/10, time.Second), 2*q.Latency))
}

// NextLatency adds the time that a call took to the moving average latency. A single slow call moves the average only a
// little.
func NextLatency(latency, took time.Duration) time.Duration {
	return latency + min(took-latency, 2*latency+40*time.Millisecond)/8
}

// RecentLatency returns average, or 0 if the average is out of date. age is the time since the latest call ended. Under
// overload calls end all the time, so the average then stays in force.
func RecentLatency(average, age time.Duration) time.Duration {
	if age > average+time.Second {
		return 0
	}
	return average
}

// maxRetryAfters is how many times client-go would repeat a request after a Retry-After.
const maxRetryAfters = 10

// RetryAfter is a response that has a Retry-After.
type RetryAfter struct {
	// Number counts from 1.
	Number int
	// Repeatable is set for a read. TooMany is set for a 429, which says that the server has not acted. A 5xx makes no
	// such promise.
	Repeatable, TooMany bool
	// Wait is the delay that the server asks for, and Left is how long the call can still wait.
	Wait, Left time.Duration
}

// Repeats reports whether the call waits and is sent again.
func (p RetryAfter) Repeats() bool {
	return (p.Repeatable || p.TooMany) && p.Number <= maxRetryAfters && p.Wait < p.Left
}

// Timings are what the pool's options say about time.
type Timings struct {
	DialTimeout     time.Duration
	ProbeTimeout    time.Duration
	ProbeInterval   time.Duration
	RefreshInterval time.Duration
	IdleTimeout     time.Duration
	// The three functions are the state machine's only source of randomness. Backoff returns the wait after the nth
	// failure in a row, and Jitter returns a duration near its argument.
	Backoff func(n int) time.Duration
	Jitter  func(time.Duration) time.Duration
	// Spread returns a duration that may be well below its argument. It sets the first wait for costly periodic work, and
	// the wait of work that gives way. Otherwise clusters that have begun together would keep doing that work together.
	Spread func(time.Duration) time.Duration
}

// MaxConnectWait bounds a caller's wait for a connection or a verdict. It is longer than a read and a dial that both
// time out, plus a re-read, so that the caller usually gets the more useful error of the read or the dial.
func (t Timings) MaxConnectWait() time.Duration { return 2*t.DialTimeout + 2*RereadWait }

// GiveWay is the longest time by which a late process puts off a cluster's routine work.
func (t Timings) GiveWay() time.Duration {
	return min(t.ProbeInterval, t.RefreshInterval, 10*time.Second)
}

// OverdueAfter is when a probe that has no answer yet counts as slow.
func (t Timings) OverdueAfter() time.Duration { return t.ProbeTimeout / 4 }

// SlowCall is how long a call may go unanswered before it sets off a probe. The probe finds a dead connection long
// before the call times out.
func (t Timings) SlowCall() time.Duration { return t.ProbeTimeout / 5 }

// SlowTunnel is how long a tunnel may take to open before it sets off a trial. A tunnel hangs in the same way whether
// the API server or the kubelet is silent. The trial dials only the API server, and so shows which it is.
func (t Timings) SlowTunnel() time.Duration { return t.DialTimeout / 4 }

// The pool has a fixed number of slots, which limit how many dials and reads of Secrets run at once. Each dial or read
// holds a slot, but only for a limited time, after which it goes on without the slot. A dial holds its slot for
// SlotTimeInSilence at first, and for [RenewedSlotTime] after each answer from its server. A read holds its slot for
// SlotTimeAfterAnswer, so that a slow management cluster gets no more reads than it can answer.
const (
	SlotTimeInSilence   = 250 * time.Millisecond
	SlotTimeAfterAnswer = 1500 * time.Millisecond
)

// RenewedSlotTime returns how long a dial keeps its slot after an answer. It grows with dialsTake, the time of recent
// successful dials. If dials are slow but succeed, the cause is overload and not a dead server. Freeing their slots
// early would admit more dials, until all of them timed out.
func RenewedSlotTime(dialsTake time.Duration) time.Duration {
	return max(SlotTimeAfterAnswer, 2*dialsTake)
}

// FairDialTime returns how long a dial may take before that counts against its server, if other dials take othersTook.
func FairDialTime(othersTook time.Duration) time.Duration { return 2 * othersTook }

// ExcusingLoss is the lost time that excuses a failure. If this process loses at least this much during a dial or a
// read that fails, the process may be to blame and not the server, so the driver tries once more.
const ExcusingLoss = time.Second

// RereadWait bounds how long a first failure to connect waits for the Secrets to be read again.
const RereadWait = time.Second

// The rest of this file plans the attempts of a dial. An address is often a load balancer in front of several servers,
// so the failure of one socket says little.

// searchAttempts is how many sockets must fail before an address counts as failing. With three, a round-robin balancer
// in front of three servers tries each server once.
const searchAttempts = 3

// Search is the plan for the attempts of a dial. The attempts may overlap, and the first attempt that works wins.
type Search struct {
	Attempts int
	// Stagger is how long an attempt may take before the next begins beside it.
	Stagger time.Duration
	// Alive is set if the address is known to have answered. If it is not set, attempts do not overlap until one of
	// them has had an answer, so that no extra sockets are opened to a dead address.
	Alive bool
	// Fallback is set if the first attempt is a tunnel, and the second an address.
	Fallback bool
	// Addresses is set if each attempt is at another of one member's addresses.
	Addresses bool
}

// NextStep is what follows a failed attempt.
type NextStep int

const (
	// Stop ends the search: another attempt would fail alike.
	Stop NextStep = iota
	// NextAtOnce begins the next attempt.
	NextAtOnce
	// NextAfterStagger begins the next attempt only when Stagger has passed. That gives etcd time for an election, and
	// a gateway time to find another server.
	NextAfterStagger
)

// BalancerSearch returns the plan for opening a tunnel or dialling an API server. It has several attempts because the
// address may be a load balancer, and a new socket may reach a better server. For example, a tunnel's upgrade request
// stalls on an API server that has lost its etcd.
func (t Timings) BalancerSearch() Search {
	return Search{Attempts: searchAttempts, Stagger: t.DialTimeout / (searchAttempts + 1), Alive: true}
}

// After says what follows the failure of an attempt, counted from 0.
func (s Search) After(attempt int, err error) NextStep {
	failure := Scope{}.Wrap(err)
	switch reason := failure.Reason; {
	case s.Fallback && failure.Target == remoteerr.Etcd && attempt == 0 && (reason == remoteerr.Refused || AboutCredentials(failure)):
		// The tunnel worked, and the failure came from the member's own port. The fallback leads to the same member.
		return Stop
	case s.Fallback, s.Addresses:
		return NextAtOnce
	case reason == remoteerr.StorageUnavailable:
		return NextAfterStagger
	case s.Alive && attempt > 0 && errors.As(err, new(badAnswer)):
		return NextAfterStagger
	case reason == remoteerr.Refused, reason == remoteerr.Unreachable, reason == remoteerr.Timeout:
		return NextAtOnce
	case reason == remoteerr.TunnelFailed && (apierrors.IsTimeout(err) || strings.Contains(err.Error(), "etcdserver:")):
		// This API server could not read the pod from its etcd. Another server behind the same address may be able to.
		return NextAtOnce
	default:
		return Stop
	}
}

// Failure returns the error for a failed search. errs holds the errors of its attempts, in order.
func (s Search) Failure(errs []error) error {
	if s.Fallback && len(errs) > 1 {
		failure, tunnel := Scope{}.Wrap(errs[1]), Scope{}.Wrap(errs[0])
		failure.Err = fmt.Errorf("by the fallback route: %w; by tunnel (%s): %s", failure.Err, tunnel.Reason, tunnel.Err.Error())
		return failure
	}
	// Prefer the error that tells the user most. An API server that cannot reach its etcd explains more than a socket
	// that was closed. telling lists the preferred reasons, best first.
	telling := []remoteerr.Reason{remoteerr.StorageUnavailable}
	if s.Addresses {
		// Callers take Refused to mean that the member is down, which one address's refusal does not show. So prefer
		// these other reasons to it.
		telling = []remoteerr.Reason{remoteerr.Unauthorized, remoteerr.Untrusted, remoteerr.Timeout, remoteerr.Unreachable}
	}
	for _, reason := range telling {
		if i := slices.IndexFunc(errs, func(err error) bool { return remoteerr.Classify(err) == reason }); i >= 0 {
			return errs[i]
		}
	}
	return errs[0]
}
