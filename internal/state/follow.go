package state

import "time"

// shortWatch is the life of a watch that the server ended as soon as it began.
const shortWatch = time.Second

// WatchTerm is how long one watch of a follower serves. Each time runs from its request.
type WatchTerm struct {
	// Life is when the server is asked to end it, and Overdue when it is taken for silent.
	Life, Overdue time.Duration
	// Trusted is when reads begin to wait for the next watch. If it is 0, they go
	// on for as long as the connection serves.
	Trusted time.Duration
}

// WatchTerm keeps a watch short unless probes take its whole path, since only its
// end then shows that it was alive. Either way a read is behind by at most two
// ProbeIntervals, or 2 s if that is more, and a ProbeTimeout.
func (t Timings) WatchTerm(probed bool) WatchTerm {
	if probed {
		life := t.Jitter(9 * time.Minute).Truncate(time.Second)
		return WatchTerm{Life: life, Overdue: life + t.ProbeTimeout}
	}
	life := max(2*t.ProbeInterval, 2*shortWatch).Truncate(time.Second)
	return WatchTerm{Life: life, Overdue: life + t.ProbeTimeout/2, Trusted: life + t.ProbeTimeout}
}

// Lull is how long a resumed watch must be quiet before its backlog may be over.
// opening is how long its headers took.
func Lull(opening time.Duration) time.Duration { return max(opening, 50*time.Millisecond) }

// LongLull is how much longer it must be quiet if there is no other sign.
const LongLull = time.Second

// WatchEnd is how one round of a follower, a list if need be and then a watch,
// has ended.
type WatchEnd int

const (
	// ServerEnded means that the server has ended the watch, with no error.
	ServerEnded WatchEnd = iota
	// WentSilent means that the server did not end it when it was due to.
	WentSilent
	// Unwatchable means that the server has no watch for the resource.
	Unwatchable
	// Interrupted means that the connection no longer serves, or that the
	// history has ended.
	Interrupted
	// Expired means that the server no longer has the version asked for.
	Expired
	// Unreached means a connection error.
	Unreached
	// Rejected means any other error.
	Rejected
)

// FollowRound is one round of a follower.
type FollowRound struct {
	End WatchEnd
	// Lasted is how long its watch did.
	Lasted time.Duration
	// Resumed is set if it began with no list.
	Resumed bool
	// Failures counts the rounds in a row that failed before it.
	Failures int
}

// FollowPlan is what a follower does before its next round, in this order.
type FollowPlan struct {
	// Relist makes what it holds void.
	Relist bool
	// Poll has it list again, and leaves what it holds readable meanwhile.
	Poll bool
	// Recheck has it look for a restore before it resumes.
	Recheck bool
	// Probe waits for a probe's verdict. If the connection still serves then,
	// Report tells readers of the error.
	Probe, Report bool
	// Failures is the new count, and Backoff the one to wait for, or 0.
	Failures, Backoff int
}

// Next says what follows.
func (r FollowRound) Next() FollowPlan {
	switch {
	case r.End == Interrupted, r.End == ServerEnded && r.Lasted > shortWatch:
		return FollowPlan{}
	case r.End == WentSilent:
		return FollowPlan{Recheck: true}
	case r.End == Unwatchable, r.End == ServerEnded && r.Failures > 0:
		// No change will arrive by watch, so only lists keep it current.
		return FollowPlan{Poll: true, Failures: r.Failures + 1, Backoff: r.Failures + 1}
	case r.End == Expired && r.Resumed:
		return FollowPlan{Relist: true, Failures: r.Failures}
	default:
		return FollowPlan{
			Relist:   r.End == Expired,
			Recheck:  r.End == Rejected || r.End == Unreached,
			Probe:    r.End == Unreached,
			Report:   r.End == Rejected || r.End == Unreached && r.Failures > 0,
			Failures: r.Failures + 1,
			Backoff:  r.Failures, // The first failure is retried at once.
		}
	}
}
