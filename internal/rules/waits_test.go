package rules_test

import (
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

func TestAQueuedCallKeepsTimeForItsAnswer(t *testing.T) {
	const s, ms = time.Second, time.Millisecond
	for call, want := range map[rules.Queued]time.Duration{
		{Limit: 30 * s, Left: 45 * s, Latency: 50 * ms}: 30 * s,
		{Limit: 30 * s, Left: 20 * s, Latency: 50 * ms}: 19 * s,
		{Limit: 30 * s, Left: s, Latency: 10 * ms}:      900 * ms,
		{Limit: 30 * s, Left: s, Latency: 300 * ms}:     400 * ms,
		{Limit: 30 * s, Left: s, Latency: 600 * ms}:     -200 * ms,
	} {
		if got := call.Patience(); got != want {
			t.Errorf("%+v: got %v, want %v", call, got, want)
		}
	}
}

func TestTheLatencyFollowsATrendAndNotOneSlowCall(t *testing.T) {
	const usual, slow = 50 * time.Millisecond, 5 * time.Second
	latency := rules.NextLatency(usual, slow)
	if latency > 2*usual {
		t.Errorf("one slow call makes it %v", latency)
	}
	for _, took := range []time.Duration{slow, usual} {
		for range 50 {
			latency = rules.NextLatency(latency, took)
		}
		if (latency - took).Abs() > took/5 {
			t.Errorf("50 calls of %v make it %v", took, latency)
		}
	}
}

func TestAnAnsweredDialKeepsItsSlotLongerWhileOthersAreSlow(t *testing.T) {
	for dialsTake, want := range map[time.Duration]time.Duration{0: rules.SlotTimeAfterAnswer, 400 * time.Millisecond: rules.SlotTimeAfterAnswer, 3 * time.Second: 6 * time.Second} {
		if got := rules.RenewedSlotTime(dialsTake); got != want {
			t.Errorf("while dials take %v: got %v, want %v", dialsTake, got, want)
		}
	}
}

func TestRoutineWorkGivesWayOnlyBriefly(t *testing.T) {
	for _, tc := range []struct{ probe, refresh, want time.Duration }{
		{time.Second, time.Hour, time.Second},
		{time.Hour, time.Second, time.Second},
		{time.Hour, time.Hour, 10 * time.Second},
	} {
		if got := (rules.Timings{ProbeInterval: tc.probe, RefreshInterval: tc.refresh}).GiveWay(); got != tc.want {
			t.Errorf("with the intervals %v and %v: got %v", tc.probe, tc.refresh, got)
		}
	}
}
