package rules

import (
	"time"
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
