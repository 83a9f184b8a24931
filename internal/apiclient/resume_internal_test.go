package apiclient

import (
	"testing"
	"time"
)

func TestAWatchIsInDoubtAfterAGapThatCouldHoldARestore(t *testing.T) {
	ago := func(seconds int) time.Time { return time.Now().Add(-time.Duration(seconds) * time.Second) }
	for name, tc := range map[string]struct {
		heard, resumed time.Time
		breaks         int
		want           bool
	}{
		"no gap":                          {heard: ago(600)},
		"a short break":                   {heard: ago(0), breaks: 1},
		"a long break":                    {heard: ago(60), breaks: 1, want: true},
		"it stopped before a pause":       {heard: ago(60), resumed: ago(1), want: true},
		"it stopped just after a pause":   {heard: ago(0), resumed: ago(1), want: true},
		"it went on long after the pause": {heard: ago(0), resumed: ago(60)},
	} {
		p := position{"/api/v1", "nodes", "7"}
		s := stops{at: map[position]stop{p: {heard: tc.heard}}}
		if got := s.inDoubt(p, tc.breaks, tc.resumed); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
