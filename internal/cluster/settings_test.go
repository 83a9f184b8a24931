package cluster

import (
	"testing"
	"time"
)

func TestBackoffLimitOnlyShortens(t *testing.T) {
	for name, tt := range map[string]struct{ limit, wait, least, most time.Duration }{
		"no limit":         {0, time.Minute, time.Minute, time.Minute},
		"a negative limit": {-time.Second, time.Minute, time.Minute, time.Minute},
		"under the limit":  {time.Minute, time.Second, time.Second, time.Second},
		"over the limit":   {10 * time.Second, time.Minute, 8 * time.Second, 10 * time.Second},
	} {
		var s Settings
		s.BackoffLimit.Store(int64(tt.limit))
		if got := s.Limited(tt.wait); got < tt.least || got > tt.most {
			t.Errorf("%s: got %v, want %v to %v", name, got, tt.least, tt.most)
		}
	}
}
