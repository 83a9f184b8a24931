package capi

import (
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// A real outage would take two minutes to show this.
func TestFailuresCountAtClusterAPIsPaceUntilTheFirstSuccess(t *testing.T) {
	now := time.Now()
	for name, tt := range map[string]struct {
		state       etcdpool.State
		age         time.Duration
		lastSuccess time.Time
		failures    int
		want        int
	}{
		"not provisioned":      {state: etcdpool.StateNotReady, age: time.Hour},
		"just failed":          {state: etcdpool.StateDown, failures: 1, want: 1},
		"almost two minutes":   {state: etcdpool.StateDown, age: 119 * time.Second, failures: 9, want: 4},
		"two minutes":          {state: etcdpool.StateDown, age: 2 * time.Minute, failures: 1, want: 5},
		"down after answering": {state: etcdpool.StateDown, lastSuccess: now, failures: 9, want: 9},
	} {
		got := healthState(etcdpool.ConnectionStatus{State: tt.state, Since: now.Add(-tt.age), LastSuccess: tt.lastSuccess, Failures: tt.failures}, now, defaultAttemptInterval)
		if got.ConsecutiveFailures != tt.want || !got.LastProbeSuccessTime.Equal(tt.lastSuccess) {
			t.Errorf("%s: got %+v, want %d failures", name, got, tt.want)
		}
	}
}
