package rules_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

func TestWhatFollowsAFailedEtcdCall(t *testing.T) {
	type attempt = rules.EtcdAttempt
	check(t, attempt.Next, []row[attempt, rules.Next]{
		{"a learner refused a change", attempt{Attempt: sentChange, Answer: rules.IsLearner, AnyVoter: true}, rules.RepeatElsewhere},
		{"a learner that was named", attempt{Attempt: sentRead, Answer: rules.IsLearner}, rules.GiveUp},
		{"a leader that hands over dropped a change", attempt{Attempt: sentChange, Answer: rules.DroppedProposal}, rules.Repeat},
		{"and no follower gets it", attempt{Attempt: sentChange, Answer: rules.DroppedProposal, AnyVoter: true}, rules.Repeat},
		{"even in the end", attempt{Attempt: sentChange, Answer: rules.DroppedProposal, AnyVoter: true, Transients: 100}, rules.GiveUp},
		{"a read found no leader", attempt{Attempt: sentRead, Answer: rules.HasNoLeader, AnyVoter: true}, rules.RepeatElsewhere},
		{"the same with no time left", attempt{Attempt: sentRead, Answer: rules.HasNoLeader, AnyVoter: true, OutOfTime: true}, rules.GiveUp},
		{"the same on the last voter", attempt{Attempt: sentRead, Answer: rules.HasNoLeader, AnyVoter: true, LastVoter: true}, rules.Repeat},
		{"the same for the 100th time", attempt{Attempt: sentRead, Answer: rules.HasNoLeader, AnyVoter: true, LastVoter: true, Transients: 100}, rules.RepeatElsewhere},
		{"a named member is stopping", attempt{Attempt: sentRead, Answer: rules.IsStopping}, rules.Repeat},
		{"a named member's leader has changed", attempt{Attempt: sentRead, Answer: rules.IsUnavailable, Transients: 99}, rules.Repeat},
		{"the same for the 100th time", attempt{Attempt: sentRead, Answer: rules.IsUnavailable, Transients: 100}, rules.GiveUp},
		{"any other answer", attempt{Attempt: sentRead, Answer: rules.OtherAnswer, AnyVoter: true}, rules.GiveUp},
		{"a change that was not sent", attempt{Attempt: unsent, AnyVoter: true}, rules.RepeatElsewhere},
		{"a read with no answer", attempt{Attempt: sentRead, AnyVoter: true}, rules.RepeatElsewhere},
		{"the same from a named member", attempt{Attempt: sentRead}, rules.GiveUp},
		{"a read that timed out", attempt{Attempt: timedOutRead, AnyVoter: true}, rules.GiveUp},
		{"a read whose connection was replaced", attempt{Attempt: cutRead}, rules.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead, AnyVoter: true}, rules.RepeatElsewhere},
		{"the same with no time left", attempt{Attempt: cutRead, AnyVoter: true, OutOfTime: true}, rules.GiveUp},
	})
}

func TestNoCircumstanceRepeatsAChangeThatMayHaveBeenApplied(t *testing.T) {
	for bits := range 3 << 4 {
		bit := func(n int) bool { return bits>>n&1 == 1 }
		attempt := rules.Attempt{Number: 1 + bits>>4, MaybeSent: true, TimedOut: bit(0), Superseded: bit(1)}
		for _, verdict := range []rules.Verdict{0, rules.Slow, rules.Failed, rules.Superseded} {
			if a := (rules.APIAttempt{Attempt: attempt, After401: verdict}); a.Next() != rules.GiveUp {
				t.Errorf("%+v is repeated", a)
			}
		}
		for _, answer := range []rules.EtcdAnswer{rules.NoAnswer, rules.HasNoLeader, rules.IsStopping, rules.IsUnavailable, rules.OtherAnswer} {
			if a := (rules.EtcdAttempt{Attempt: attempt, Answer: answer, AnyVoter: bit(2), OutOfTime: bit(3)}); a.Next() != rules.GiveUp {
				t.Errorf("%+v is repeated", a)
			}
		}
	}
}

func TestWhichEtcdStreamsResume(t *testing.T) {
	type end = rules.StreamEnd
	check(t, end.Resumes, []row[end, bool]{
		{"a broken connection", end{}, true},
		{"a member that is stopping", end{Answer: rules.IsStopping, AnyVoter: true}, true},
		{"a learner that was named", end{Answer: rules.IsLearner}, false},
		{"no leader, and the caller waits for one", end{Answer: rules.HasNoLeader, AnyVoter: true, WaitsForLeader: true}, true},
		{"no leader here, but elsewhere", end{Answer: rules.HasNoLeader, AnyVoter: true, HasLeader: true}, true},
		{"no leader anywhere", end{Answer: rules.HasNoLeader, AnyVoter: true}, false},
		{"any other answer", end{Answer: rules.OtherAnswer, AnyVoter: true}, false},
	})
}
