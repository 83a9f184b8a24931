package admission

import (
	"time"

	"golang.org/x/time/rate"
)

// Rereads is the budget for reads that follow a failure. It keeps a failing
// fleet from flooding the management cluster. Clusters that keep failing queue
// apart, so they do not hold up one whose token has just been revoked.
type Rereads struct{ first, again *rate.Limiter }

// NewRereads allows qps reads a second in each of the two queues.
func NewRereads(qps float32) *Rereads {
	burst := max(1, int(2*qps))
	return &Rereads{first: rate.NewLimiter(rate.Limit(qps), burst), again: rate.NewLimiter(rate.Limit(qps), burst)}
}

// Book takes a turn, and returns how far off it is.
func (r *Rereads) Book(again bool) time.Duration {
	if again {
		return r.again.Reserve().Delay()
	}
	return r.first.Reserve().Delay()
}
