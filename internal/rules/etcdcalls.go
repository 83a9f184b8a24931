package rules

import "time"

// This file is calls.go for the calls and streams of etcd.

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
	OtherAnswer
)

// Passing reports whether the same call may soon get another answer.
func (a EtcdAnswer) Passing() bool { return a == HasNoLeader || a == IsStopping || a == IsUnavailable }

// A read that gets a passing answer is sent as often as clientv3 sends it, and
// with the same pause for each attempt.
const (
	maxRefusals  = 100
	refusalPause = 25 * time.Millisecond
)

// RefusalPause is the wait before a read is repeated that so many members have
// given a passing answer since the last wait.
func RefusalPause(members int) time.Duration { return time.Duration(members) * refusalPause }

// EtcdAttempt is a failed attempt at an etcd call.
type EtcdAttempt struct {
	Attempt
	Answer EtcdAnswer
	// AnyVoter is set if the caller has not named a member.
	AnyVoter bool
	// LastVoter is set if every other voter that serves has been tried.
	LastVoter bool
	// Refusals counts the passing answers so far, this one included.
	Refusals int
	// OutOfTime is set if the attempts so far have used up the call's time.
	OutOfTime bool
}

// Next says what follows. After a passing answer, Repeat waits for
// [RefusalPause], and may then go to any of the voters again.
func (a EtcdAttempt) Next() Next {
	switch {
	case a.OutOfTime:
		return GiveUp
	case a.Answer == IsLearner && a.AnyVoter: // A learner refuses before it acts.
		return RepeatElsewhere
	case a.Answer.Passing() && a.Repeatable:
		return a.afterPassingAnswer()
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

func (a EtcdAttempt) afterPassingAnswer() Next {
	switch {
	case a.Refusals < maxRefusals && (a.LastVoter || !a.AnyVoter):
		return Repeat
	case a.AnyVoter: // In the end, this waits for the voters that are being dialled.
		return RepeatElsewhere
	default:
		return GiveUp
	}
}

// StreamEnd is how an etcd watch or keep-alive has ended, while its caller
// still wants it and its history lasts.
type StreamEnd struct {
	Answer   EtcdAnswer
	AnyVoter bool
	// WaitsForLeader is set unless the caller has asked to be told that there
	// is no leader. HasLeader is [View.HasLeader].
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
