package admission

import (
	"time"

	"golang.org/x/time/rate"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Rate is a gate that admits so many tickets a second.
type Rate struct {
	Gate
	bucket *rate.Limiter
}

// NewRate admits qps tickets a second, and up to burst at once. A negative qps
// is no limit.
func NewRate(qps float32, burst int) *Rate {
	limit := rate.Limit(qps)
	if qps < 0 {
		limit = rate.Inf
	}
	r := &Rate{bucket: rate.NewLimiter(limit, burst)}
	r.limit = r
	return r
}

// Join returns a ticket, which must leave.
func (r *Rate) Join(rank Rank) *Ticket {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.join(rank, 0)
}

// JoinWithin returns how long a ticket of the lowest rank would wait, and the
// ticket unless it would wait longer than patience.
func (r *Rate) JoinWithin(patience time.Duration) (*Ticket, time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	wait := r.timeToAdmit(time.Now(), len(r.queue)+1)
	if wait > max(patience, 0) {
		return nil, wait
	}
	return r.join(Rank{}, 0), wait
}

func (r *Rate) timeToAdmit(now time.Time, tickets int) time.Duration {
	if r.bucket.Limit() == rate.Inf {
		return 0
	}
	seconds := (float64(tickets) - r.bucket.TokensAt(now)) / float64(r.bucket.Limit())
	return time.Duration(min(max(seconds, 0), task.Never.Seconds()) * float64(time.Second))
}

func (r *Rate) take(now time.Time, _ *Ticket) time.Duration {
	allowed := r.bucket.AllowN(now, 1)
	if allowed {
		return 0
	}
	return max(r.timeToAdmit(now, 1), time.Nanosecond)
}

func (*Rate) giveBack(*Ticket) {}
