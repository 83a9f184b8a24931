package rules

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides what follows when a caller's API call, tunnel, etcd call or etcd stream fails. It keeps the promise
// that a mutation is sent again only if the server cannot have acted on it.

// maxAttempts bounds how often one call is sent to one server.
const maxAttempts = 3

// Next is what a caller does after a failed attempt.
type Next int

const (
	// GiveUp returns the failure.
	GiveUp Next = iota
	// PassOn returns the server's response as an answer like any other.
	PassOn
	// Repeat sends the call again, on whichever connection serves by then.
	Repeat
	// RepeatAfterProbe repeats the call after a probe. If the connection is dead, the probe causes it to be replaced.
	RepeatAfterProbe
	// RepeatAfterTrial repeats the call after a trial. If the credentials are stale, the trial replaces them.
	RepeatAfterTrial
	// RepeatIfTrialSupersedes waits for a trial, and repeats the call only if the verdict is Superseded.
	RepeatIfTrialSupersedes
	// RepeatElsewhere sends the call to a voter that it has not been sent to.
	RepeatElsewhere
)

// Attempt is how one attempt at a call has failed.
type Attempt struct {
	// Number counts from 1.
	Number int
	// Repeatable is set if sending the call twice does no more than sending it once.
	Repeatable bool
	// MaybeSent is set unless the server cannot have acted.
	MaybeSent bool
	// TimedOut is set if the attempt has used up its time.
	TimedOut bool
	// Superseded is set if the attempt's connection no longer serves.
	Superseded bool
}

func (a Attempt) mayHaveChangedSomething() bool { return a.MaybeSent && !a.Repeatable }

// APIAttempt is an attempt at an API call that has had no answer, or a 401.
type APIAttempt struct {
	Attempt
	// After401 is the verdict of the probe that follows a 401, and otherwise 0.
	After401 Verdict
	// TooLarge is set if the answer was over a limit on size. A repeat would get the same answer.
	TooLarge bool
}

// Next says what follows.
func (a APIAttempt) Next() Next {
	switch {
	case a.After401 == Passed:
		// The same credentials work, so the 401 came from behind the API
		// server: from a webhook, a kubelet or a proxied service.
		return PassOn
	case a.mayHaveChangedSomething(), a.TimedOut, a.TooLarge, a.Number >= maxAttempts:
		return GiveUp
	case a.Superseded, a.After401 == Superseded:
		return Repeat
	case a.After401 != 0, a.Number > 1:
		return GiveUp
	case a.MaybeSent:
		return RepeatAfterProbe
	default: // The call was not sent: it needed a new socket, and none opened.
		return RepeatAfterTrial
	}
}

// TunnelAttempt is an attempt to open a tunnel. A tunnel is a new socket to the
// API server, so its failure may be the first sign that the credentials or the
// address are stale.
type TunnelAttempt struct {
	Attempt
	Reason remoteerr.Reason
}

// Next says what follows.
func (a TunnelAttempt) Next() Next {
	switch {
	case a.Number >= maxAttempts:
		return GiveUp
	case a.Superseded:
		return Repeat
	case a.Reason == remoteerr.TunnelFailed:
		// The API server itself has answered, so its address and our credentials work, and a trial would not help.
		return GiveUp
	default:
		return RepeatIfTrialSupersedes
	}
}

// Unanswered is a call that has had no answer.
type Unanswered struct {
	// Cancelled is set if the caller has given up, and PastDeadline if the call's
	// deadline has passed or its budget is spent.
	Cancelled, PastDeadline bool
	Superseded              bool
	// OthersAnswered is set if another call has had an answer since this one began.
	OthersAnswered bool
	// Crowded is set if the call timed out while the connection was still receiving bytes, so the connection is busy
	// and not dead.
	Crowded bool
	// Defragmenting is set if the call timed out during a defragmentation that we asked for.
	Defragmenting bool
}

// Consequence is what an unanswered call means for its link.
type Consequence int

// The consequences.
const (
	Nothing Consequence = iota
	ProbeOnly
	CountAndProbe
)

// Consequence says whether the call counts against the breaker, and whether it
// sets off a probe.
func (u Unanswered) Consequence() Consequence {
	switch {
	case u.Cancelled, u.Defragmenting:
		return Nothing
	case u.Superseded:
		// A broken connection fails all its calls at once, and counting each would open the breaker for a single fault.
		// The next dial shows whether the server is down.
		return Nothing
	case u.PastDeadline, u.OthersAnswered, u.Crowded:
		return ProbeOnly
	default:
		return CountAndProbe
	}
}

// Verdict is the outcome of a probe or a trial, for a caller who asked for one.
type Verdict int

const (
	// Passed means that the same connection and the same credentials work.
	Passed Verdict = iota + 1
	// Slow means that the probe has not passed, but the connection is kept: the server is slow, throttles us or is not
	// ready.
	Slow
	// Failed means that no new connection can be opened, and that the old connection still serves.
	Failed
	// Superseded means that the connection or its credentials are no longer in use. The caller should read the link's
	// latest view.
	Superseded
)

// The rest of this file is about etcd's calls and streams.

// EtcdAnswer is the kind of error that a member has answered with.
type EtcdAnswer int

// The answers.
const (
	NoAnswer EtcdAnswer = iota
	IsLearner
	HasNoLeader
	IsStopping
	// IsUnavailable is any other answer that may be different in a moment, such
	// as that the leader has changed.
	IsUnavailable
	// DroppedProposal means that a change was not put in the log, as while the leader hands over.
	DroppedProposal
	OtherAnswer
)

// Transient reports whether the same call may soon get another answer.
func (a EtcdAnswer) Transient() bool {
	return a == HasNoLeader || a == IsStopping || a == IsUnavailable || a == DroppedProposal
}

// These limits copy clientv3's. A read that gets transient answers is sent up to maxTransients times, and waits
// transientPause for each attempt.
const (
	maxTransients  = 100
	transientPause = 25 * time.Millisecond
)

// TransientPause returns how long to wait before a read is repeated. members is how many members have been tried since
// the last such wait.
func TransientPause(members int) time.Duration { return time.Duration(members) * transientPause }

// EtcdAttempt is a failed attempt at an etcd call.
type EtcdAttempt struct {
	Attempt
	Answer EtcdAnswer
	// AnyVoter is set if the caller has not named a member.
	AnyVoter bool
	// LastVoter is set if every other voter that serves has been tried.
	LastVoter bool
	// Transients counts the transient answers so far, this one included.
	Transients int
	// OutOfTime is set if the attempts so far have used up the call's time.
	OutOfTime bool
}

// Next says what follows. After a transient answer, Repeat waits for
// [TransientPause], and may then go to any of the voters again.
func (a EtcdAttempt) Next() Next {
	switch {
	case a.OutOfTime:
		return GiveUp
	case a.Answer == IsLearner && a.AnyVoter:
		// A learner refuses a call before acting on it, so even a mutation may be sent to a voter.
		return RepeatElsewhere
	case a.Answer == DroppedProposal && a.Transients < maxTransients:
		// A follower would forward the change to the same leader, which would drop it without a word.
		return Repeat
	case a.Answer.Transient() && a.Repeatable:
		return a.afterTransientAnswer()
	case a.Answer != NoAnswer, a.mayHaveChangedSomething():
		return GiveUp
	case a.Superseded && a.Number < maxAttempts: // The member may be fine, on a new connection.
		return Repeat
	case a.TimedOut && !a.Superseded, !a.AnyVoter:
		return GiveUp
	default:
		return RepeatElsewhere
	}
}

func (a EtcdAttempt) afterTransientAnswer() Next {
	switch {
	case a.Transients < maxTransients && (a.LastVoter || !a.AnyVoter):
		return Repeat
	case a.AnyVoter:
		// If every serving voter has been tried, the caller then waits for a voter that is being dialled, or fails if
		// there is none.
		return RepeatElsewhere
	default:
		return GiveUp
	}
}

// StreamEnd is how an etcd watch or keep-alive has ended, although its caller still wants it and etcd is not known to
// have been replaced or restored.
type StreamEnd struct {
	Answer   EtcdAnswer
	AnyVoter bool
	// WaitsForLeader is set unless the caller has asked to be told that there is no leader. HasLeader is set if a
	// serving voter last said that it had a leader.
	WaitsForLeader, HasLeader bool
}

// Resumes reports whether the stream is opened again. If not, the caller gets
// the member's answer.
func (e StreamEnd) Resumes() bool {
	switch e.Answer {
	case NoAnswer:
		return true
	case IsLearner, IsStopping:
		return e.AnyVoter
	case HasNoLeader:
		return e.AnyVoter && (e.WaitsForLeader || e.HasLeader)
	default:
		return false
	}
}
