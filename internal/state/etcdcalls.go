package state

// This file is calls.go for the calls and streams of etcd.

// EtcdAnswer is the kind of error that a member has answered with.
type EtcdAnswer int

// The answers.
const (
	NoAnswer EtcdAnswer = iota
	IsLearner
	HasNoLeader
	IsStopping
	OtherAnswer
)

// EtcdAttempt is a failed attempt at an etcd call.
type EtcdAttempt struct {
	Attempt
	Answer EtcdAnswer
	// AnyVoter is set if the caller has not named a member.
	AnyVoter bool
	// OutOfTime is set if the attempts so far have used up the call's time.
	OutOfTime bool
}

// Next says what follows.
func (a EtcdAttempt) Next() Next {
	switch {
	case a.OutOfTime:
		return GiveUp
	case a.Answer == IsLearner && a.AnyVoter: // A learner refuses before it acts.
		return RepeatElsewhere
	case a.Answer == HasNoLeader, a.Answer == IsStopping:
		if a.AnyVoter && a.Repeatable {
			return RepeatElsewhere
		}
		return GiveUp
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
