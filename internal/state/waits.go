package state

import "time"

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

// maxPutOffs is how often client-go would come back.
const maxPutOffs = 10

// PutOff is a response that has a Retry-After.
type PutOff struct {
	// Number counts from 1.
	Number int
	// Repeatable is set for a read. TooMany is set for a 429, which says that the
	// server has not acted. A 5xx does not.
	Repeatable, TooMany bool
	// Wait is what the server asks for, and Left is the time that there is for it.
	Wait, Left time.Duration
}

// Repeats reports whether the call waits and is sent again.
func (p PutOff) Repeats() bool {
	return (p.Repeatable || p.TooMany) && p.Number <= maxPutOffs && p.Wait < p.Left
}
