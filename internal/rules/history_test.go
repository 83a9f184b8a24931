package rules

import (
	"strings"
	"testing"
)

func TestWhenAnEtcdWatchResumes(t *testing.T) {
	at := func(revision, index int64) LogPosition {
		return LogPosition{Revision: revision, Applied: index, Committed: index}
	}
	original, restored := LandmarkOf(at(100, 120), at(100, 120)), LandmarkOf(at(100, 10), at(100, 10))
	for name, tt := range map[string]struct {
		Resumption
		says string
	}{
		"the log goes on":                     {Resumption{Landmark: original, Now: at(200, 220)}, ""},
		"a new log":                           {Resumption{Landmark: original, Now: at(200, 130), Anchor: Matches, AnchorRevision: 100}, "was replaced or restored"},
		"the watch's own event differs":       {Resumption{Landmark: restored, Now: at(200, 110), Anchor: Matches, AnchorRevision: 100, Delivered: Differs}, "was replaced or restored"},
		"the anchor differs":                  {Resumption{Landmark: original, Now: at(200, 220), Anchor: Differs}, "was replaced or restored"},
		"a restored log, and the anchor":      {Resumption{Landmark: restored, Now: at(200, 110), Anchor: Matches, AnchorRevision: 100}, ""},
		"a restored log, and an older anchor": {Resumption{Landmark: restored, Now: at(200, 110), Anchor: Matches, AnchorRevision: 99}, "may have been restored"},
		"a restored log, and no anchor":       {Resumption{Landmark: restored, Now: at(200, 110)}, "may have been restored"},
		"no status, and the anchor":           {Resumption{Anchor: Matches, AnchorRevision: 100}, ""},
		"no status, and no anchor":            {Resumption{Now: LogPosition{Revision: 101}}, "may have been restored"},
		"no write since":                      {Resumption{Now: LogPosition{Revision: 100}}, ""},
	} {
		tt.Reached = 100
		if got := tt.Refusal(Scope{}); (got == nil) != (tt.says == "") || got != nil && !strings.Contains(got.Error(), tt.says) {
			t.Errorf("%s: got %v, want %q", name, got, tt.says)
		}
	}
}
