package etcdpool

import (
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/breaker"
)

func TestLimitBackoffOnlyShortens(t *testing.T) {
	for name, tt := range map[string]struct{ limit, wait, most time.Duration }{
		"no limit":         {0, time.Minute, time.Minute},
		"a negative limit": {-time.Second, time.Minute, time.Minute},
		"under the limit":  {time.Minute, time.Second, time.Second},
		"over the limit":   {10 * time.Second, time.Minute, 10 * time.Second},
	} {
		p := &Pool{options: Options{Breaker: breaker.Options{MinBackoff: tt.wait, MaxBackoff: tt.wait}}}
		p.LimitBackoff(tt.limit)
		if got := p.backoff(1); got < tt.most*4/5 || got > tt.most { // Jitter takes off up to a fifth.
			t.Errorf("%s: got %v, want nearly %v", name, got, tt.most)
		}
	}
}
