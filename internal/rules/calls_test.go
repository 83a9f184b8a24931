package rules_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// check runs a table of inputs and what a rule should make of them.
func check[In any, Out comparable](t *testing.T, rule func(In) Out, rows []row[In, Out]) {
	t.Helper()
	for _, r := range rows {
		if got := rule(r.in); got != r.want {
			t.Errorf("%s: got %+v, want %+v", r.name, got, r.want)
		}
	}
}

type row[In any, Out comparable] struct {
	name string
	in   In
	want Out
}

// The first attempts that the tables share.
var (
	unsent        = rules.Attempt{Number: 1}
	sentRead      = rules.Attempt{Number: 1, Repeatable: true, MaybeSent: true}
	sentChange    = rules.Attempt{Number: 1, MaybeSent: true}
	timedOutRead  = rules.Attempt{Number: 1, Repeatable: true, MaybeSent: true, TimedOut: true}
	cutRead       = rules.Attempt{Number: 1, Repeatable: true, MaybeSent: true, Superseded: true}
	thirdCutRead  = rules.Attempt{Number: 3, Repeatable: true, MaybeSent: true, Superseded: true}
	secondAttempt = rules.Attempt{Number: 2, Repeatable: true}
)

func TestWhatFollowsAFailedAPICall(t *testing.T) {
	type attempt = rules.APIAttempt
	check(t, attempt.Next, []row[attempt, rules.Next]{
		{"no socket", attempt{Attempt: unsent}, rules.RepeatAfterTrial},
		{"a read with no answer", attempt{Attempt: sentRead}, rules.RepeatAfterProbe},
		{"a change with no answer", attempt{Attempt: sentChange}, rules.GiveUp},
		{"a read that timed out", attempt{Attempt: timedOutRead}, rules.GiveUp},
		{"a read whose connection was replaced", attempt{Attempt: cutRead}, rules.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead}, rules.GiveUp},
		{"a second failure on one connection", attempt{Attempt: secondAttempt}, rules.GiveUp},
		{"a 401 from behind the API server", attempt{Attempt: unsent, After401: rules.Passed}, rules.PassOn},
		{"a 401 that cost the connection its place", attempt{Attempt: unsent, After401: rules.Superseded}, rules.Repeat},
		{"a 401 with no verdict", attempt{Attempt: unsent, After401: rules.Slow}, rules.GiveUp},
	})
}

func TestWhatFollowsAFailedTunnel(t *testing.T) {
	type attempt = rules.TunnelAttempt
	check(t, attempt.Next, []row[attempt, rules.Next]{
		{"the API server refused it", attempt{Attempt: unsent, Reason: remoteerr.TunnelFailed}, rules.GiveUp},
		{"the credentials may be stale", attempt{Attempt: unsent, Reason: remoteerr.Unauthorized}, rules.RepeatIfTrialSupersedes},
		{"the connection was replaced", attempt{Attempt: cutRead, Reason: remoteerr.TunnelFailed}, rules.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead}, rules.GiveUp},
	})
}

func TestWhatCountsAgainstABreaker(t *testing.T) {
	type call = rules.Unanswered
	check(t, call.Consequence, []row[call, rules.Consequence]{
		{"silence", call{}, rules.CountAndProbe},
		{"the caller's own deadline", call{PastDeadline: true}, rules.ProbeOnly},
		{"one slow call among others", call{OthersAnswered: true}, rules.ProbeOnly},
		{"a caller who gave up", call{Cancelled: true}, rules.Nothing},
		{"our own defragmentation", call{Defragmenting: true}, rules.Nothing},
		{"a connection that no longer serves", call{Superseded: true, PastDeadline: true}, rules.Nothing},
	})
}
