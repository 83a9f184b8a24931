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

// This file decides how long an API call waits: for the rate limit, and for a
// server that has asked it to come back later.

// Queued is a call that may have to wait for the rate limit.
type Queued struct {
	// Limit is the longest wait that the options allow, and Left is all the
	// time that the call has.
	Limit, Left time.Duration
	// Latency is how long the cluster's calls take once they are sent.
	Latency time.Duration
}

// Patience is the longest wait that leaves the call time to be answered. If
// calls could wait up to their deadline, then under overload all would, and all
// would be sent too late.
func (q Queued) Patience() time.Duration {
	return min(q.Limit, q.Left-max(min(q.Left/10, time.Second), 2*q.Latency))
}

// NextLatency adds the time that a call took to a moving average. One slow call
// moves it little.
func NextLatency(latency, took time.Duration) time.Duration {
	return latency + min(took-latency, 2*latency+40*time.Millisecond)/8
}

// RecentLatency returns an average whose latest call ended age ago, or 0 if that
// is too long ago to say anything. Under overload calls end all the time.
func RecentLatency(average, age time.Duration) time.Duration {
	if age > average+time.Second {
		return 0
	}
	return average
}

// maxRetryAfters is how often client-go would come back.
const maxRetryAfters = 10

// RetryAfter is a response that has a Retry-After.
type RetryAfter struct {
	// Number counts from 1.
	Number int
	// Repeatable is set for a read. TooMany is set for a 429, which says that the
	// server has not acted. A 5xx does not.
	Repeatable, TooMany bool
	// Wait is what the server asks for, and Left is the time that there is for it.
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
	// Backoff returns the wait after the nth failure in a row, and Jitter a
	// duration near the one that it is given. They are the machine's only
	// source of chance.
	Backoff func(n int) time.Duration
	Jitter  func(time.Duration) time.Duration
}

// MaxConnectWait bounds a caller's wait for a connection or a verdict. It
// outlasts one read and one dial that both time out, and a re-read, so that
// their own, better errors usually come first.
func (t Timings) MaxConnectWait() time.Duration { return 2*t.DialTimeout + 2*RereadWait }

// OverdueAfter is when a probe that has no answer yet counts as slow.
func (t Timings) OverdueAfter() time.Duration { return t.ProbeTimeout / 4 }

// SlowCall is when a call that has no answer yet sets off a probe. That finds a
// dead connection long before the call times out.
func (t Timings) SlowCall() time.Duration { return t.ProbeTimeout / 5 }

// SlowTunnel is when a tunnel that is not open yet sets off a trial. Without
// one, a silent API server and a silent kubelet look alike.
func (t Timings) SlowTunnel() time.Duration { return t.DialTimeout / 4 }

// A dial takes a slot at first for SlotTimeInSilence, and for [RenewedSlotTime] from each
// answer of its server. A read takes one for SlotTimeAfterAnswer, so that a management
// cluster that is slow gets no more than it can answer.
const (
	SlotTimeInSilence   = 250 * time.Millisecond
	SlotTimeAfterAnswer = 1500 * time.Millisecond
)

// RenewedSlotTime is longer while dials work, and take long. They are then not stalled
// but crowded, and letting in more would slow them until all time out.
func RenewedSlotTime(dialsTake time.Duration) time.Duration {
	return max(SlotTimeAfterAnswer, 2*dialsTake)
}

// RereadWait bounds how long a first failure to connect waits for the Secrets to be read again.
const RereadWait = time.Second

// This file decides how many sockets one dial may try. An address is often a
// balancer before several servers, so one socket's failure says little.

// searchAttempts is how many sockets it takes to say that an address fails
// everywhere. A balancer that takes turns among three servers then tries each.
const searchAttempts = 3

// Search is a dial's plan. Its attempts may overlap, and the first that works wins.
type Search struct {
	Attempts int
	// Stagger is how long an attempt may take before the next begins beside it.
	Stagger time.Duration
	// Alive is set if the address is known to have answered. Otherwise silence
	// is not worth a second socket until some attempt has been answered.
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
	// NextAfterStagger leaves it to the Stagger, which gives etcd time for an election,
	// and a gateway time to find another server.
	NextAfterStagger
)

// TunnelSearch is the plan for a tunnel, whose upgrade stalls if it reaches an
// API server that has lost its etcd.
func (t Timings) TunnelSearch() Search {
	return Search{Attempts: searchAttempts, Stagger: t.DialTimeout / (searchAttempts + 1), Alive: true}
}

// After says what follows the failure of an attempt, counted from 0.
func (s Search) After(attempt int, err error) NextStep {
	failure := Scope{}.Wrap(err)
	switch reason := failure.Reason; {
	case s.Fallback && failure.Target == remoteerr.Etcd && attempt == 0 && (reason == remoteerr.Refused || AboutCredentials(failure)):
		return Stop // The tunnel has reached the member's port.
	case s.Fallback, s.Addresses:
		return NextAtOnce
	case reason == remoteerr.StorageUnavailable:
		return NextAfterStagger
	case s.Alive && attempt > 0 && errors.As(err, new(badAnswer)):
		return NextAfterStagger
	case reason == remoteerr.Refused, reason == remoteerr.Unreachable, reason == remoteerr.Timeout:
		return NextAtOnce
	case reason == remoteerr.TunnelFailed && (apierrors.IsTimeout(err) || strings.Contains(err.Error(), "etcdserver:")):
		return NextAtOnce // This API server could not read the pod.
	default:
		return Stop
	}
}

// Failure returns the error for a search, from those of its attempts in order.
func (s Search) Failure(errs []error) error {
	if s.Fallback && len(errs) > 1 {
		failure, tunnel := Scope{}.Wrap(errs[1]), Scope{}.Wrap(errs[0])
		failure.Err = fmt.Errorf("by the fallback route: %w; by tunnel (%s): %s", failure.Err, tunnel.Reason, tunnel.Err.Error())
		return failure
	}
	// A server that has named its fault says more than one that hangs up.
	telling := []remoteerr.Reason{remoteerr.StorageUnavailable}
	if s.Addresses {
		// A refusal means that the member is down, so it counts only if every address refuses.
		telling = []remoteerr.Reason{remoteerr.Unauthorized, remoteerr.Untrusted, remoteerr.Timeout, remoteerr.Unreachable}
	}
	for _, reason := range telling {
		if i := slices.IndexFunc(errs, func(err error) bool { return remoteerr.Classify(err) == reason }); i >= 0 {
			return errs[i]
		}
	}
	return errs[0]
}
