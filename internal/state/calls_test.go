package state_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/state"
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
	unsent        = state.Attempt{Number: 1}
	sentRead      = state.Attempt{Number: 1, Repeatable: true, MaybeSent: true}
	sentChange    = state.Attempt{Number: 1, MaybeSent: true}
	timedOutRead  = state.Attempt{Number: 1, Repeatable: true, MaybeSent: true, TimedOut: true}
	cutRead       = state.Attempt{Number: 1, Repeatable: true, MaybeSent: true, Superseded: true}
	thirdCutRead  = state.Attempt{Number: 3, Repeatable: true, MaybeSent: true, Superseded: true}
	secondAttempt = state.Attempt{Number: 2, Repeatable: true}
)

func TestWhatFollowsAFailedAPICall(t *testing.T) {
	type attempt = state.APIAttempt
	check(t, attempt.Next, []row[attempt, state.Next]{
		{"no socket", attempt{Attempt: unsent}, state.RepeatAfterTrial},
		{"a read with no answer", attempt{Attempt: sentRead}, state.RepeatAfterProbe},
		{"a change with no answer", attempt{Attempt: sentChange}, state.GiveUp},
		{"a read that timed out", attempt{Attempt: timedOutRead}, state.GiveUp},
		{"a read whose connection was replaced", attempt{Attempt: cutRead}, state.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead}, state.GiveUp},
		{"a second failure on one connection", attempt{Attempt: secondAttempt}, state.GiveUp},
		{"a 401 from behind the API server", attempt{Attempt: unsent, After401: state.Passed}, state.PassOn},
		{"a 401 that cost the connection its place", attempt{Attempt: unsent, After401: state.Superseded}, state.Repeat},
		{"a 401 with no verdict", attempt{Attempt: unsent, After401: state.Slow}, state.GiveUp},
	})
}

func TestWhatFollowsAFailedTunnel(t *testing.T) {
	type attempt = state.TunnelAttempt
	check(t, attempt.Next, []row[attempt, state.Next]{
		{"the API server refused it", attempt{Attempt: unsent, Reason: remoteerr.TunnelFailed}, state.GiveUp},
		{"the credentials may be stale", attempt{Attempt: unsent, Reason: remoteerr.Unauthorized}, state.RepeatIfTrialSupersedes},
		{"the connection was replaced", attempt{Attempt: cutRead, Reason: remoteerr.TunnelFailed}, state.Repeat},
		{"the same for the third time", attempt{Attempt: thirdCutRead}, state.GiveUp},
	})
}

func TestWhatCountsAgainstABreaker(t *testing.T) {
	type call = state.Unanswered
	check(t, call.Consequence, []row[call, state.Consequence]{
		{"silence", call{}, state.CountAndProbe},
		{"the caller's own deadline", call{PastDeadline: true}, state.ProbeOnly},
		{"one slow call among others", call{OthersAnswered: true}, state.ProbeOnly},
		{"a caller who gave up", call{Cancelled: true}, state.Nothing},
		{"our own defragmentation", call{Defragmenting: true}, state.Nothing},
		{"a connection that no longer serves", call{Superseded: true, PastDeadline: true}, state.Nothing},
	})
}
