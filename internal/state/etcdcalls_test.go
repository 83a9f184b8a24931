package state_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

func TestWhatFollowsAFailedEtcdCall(t *testing.T) {
	type attempt = state.EtcdAttempt
	check(t, attempt.Next, []row[attempt, state.Next]{
		{"a learner refused a change", attempt{Attempt: sentChange, Answer: state.IsLearner, AnyVoter: true}, state.RepeatElsewhere},
		{"a learner that was named", attempt{Attempt: sentRead, Answer: state.IsLearner}, state.GiveUp},
		{"a read found no leader", attempt{Attempt: sentRead, Answer: state.HasNoLeader, AnyVoter: true}, state.RepeatElsewhere},
		{"the same with no time left", attempt{Attempt: sentRead, Answer: state.HasNoLeader, AnyVoter: true, OutOfTime: true}, state.GiveUp},
		{"the same on the last voter", attempt{Attempt: sentRead, Answer: state.HasNoLeader, AnyVoter: true, LastVoter: true}, state.Repeat},
		{"the same for the 100th time", attempt{Attempt: sentRead, Answer: state.HasNoLeader, AnyVoter: true, LastVoter: true, Refusals: 100}, state.RepeatElsewhere},
		{"a named member is stopping", attempt{Attempt: sentRead, Answer: state.IsStopping}, state.Repeat},
		{"a named member's leader has changed", attempt{Attempt: sentRead, Answer: state.IsUnavailable, Refusals: 99}, state.Repeat},
		{"the same for the 100th time", attempt{Attempt: sentRead, Answer: state.IsUnavailable, Refusals: 100}, state.GiveUp},
		{"any other answer", attempt{Attempt: sentRead, Answer: state.OtherAnswer, AnyVoter: true}, state.GiveUp},
		{"a change that was not sent", attempt{Attempt: unsent, AnyVoter: true}, state.RepeatElsewhere},
		{"a read with no answer", attempt{Attempt: sentRead, AnyVoter: true}, state.RepeatElsewhere},
		{"the same from a named member", attempt{Attempt: sentRead}, state.GiveUp},
		{"a read that timed out", attempt{Attempt: timedOutRead, AnyVoter: true}, state.GiveUp},
		{"a read whose connection was replaced", attempt{Attempt: cutRead}, state.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead, AnyVoter: true}, state.RepeatElsewhere},
		{"the same with no time left", attempt{Attempt: cutRead, AnyVoter: true, OutOfTime: true}, state.GiveUp},
	})
}

func TestNoCircumstanceRepeatsAChangeThatMayHaveBeenApplied(t *testing.T) {
	for bits := range 3 << 4 {
		bit := func(n int) bool { return bits>>n&1 == 1 }
		attempt := state.Attempt{Number: 1 + bits>>4, MaybeSent: true, TimedOut: bit(0), Superseded: bit(1)}
		for _, verdict := range []state.Verdict{0, state.Slow, state.Failed, state.Superseded} {
			if a := (state.APIAttempt{Attempt: attempt, After401: verdict}); a.Next() != state.GiveUp {
				t.Errorf("%+v is repeated", a)
			}
		}
		for _, answer := range []state.EtcdAnswer{state.NoAnswer, state.HasNoLeader, state.IsStopping, state.IsUnavailable, state.OtherAnswer} {
			if a := (state.EtcdAttempt{Attempt: attempt, Answer: answer, AnyVoter: bit(2), OutOfTime: bit(3)}); a.Next() != state.GiveUp {
				t.Errorf("%+v is repeated", a)
			}
		}
	}
}

func TestWhichEtcdStreamsResume(t *testing.T) {
	type end = state.StreamEnd
	check(t, end.Resumes, []row[end, bool]{
		{"a broken connection", end{}, true},
		{"a member that is stopping", end{Answer: state.IsStopping, AnyVoter: true}, true},
		{"a learner that was named", end{Answer: state.IsLearner}, false},
		{"no leader, and the caller waits for one", end{Answer: state.HasNoLeader, AnyVoter: true, WaitsForLeader: true}, true},
		{"no leader here, but elsewhere", end{Answer: state.HasNoLeader, AnyVoter: true, HasLeader: true}, true},
		{"no leader anywhere", end{Answer: state.HasNoLeader, AnyVoter: true}, false},
		{"any other answer", end{Answer: state.OtherAnswer, AnyVoter: true}, false},
	})
}
