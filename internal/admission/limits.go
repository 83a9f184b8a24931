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

// Slots is a gate that limits how much work is under way. Work counts only for
// the time that it was given, since one that waits for a silent server puts no
// load on anything. And routine work never counts against urgent work.
type Slots struct {
	Gate
	size    int
	holders map[*Ticket]time.Time // until when each counts
}

// NewSlots returns a gate with size slots.
func NewSlots(size int) *Slots {
	s := &Slots{size: size, holders: map[*Ticket]time.Time{}}
	s.limit = s
	return s
}

// Join returns a ticket, which must leave. From its admission it counts for
// slotTime at most.
func (s *Slots) Join(rank Rank, slotTime time.Duration) *Ticket {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.join(rank, slotTime)
}

// Renew has an admitted ticket count for slotTime from now, also if it had ceased
// to. That may overfill the slots, and others then wait until it is made up.
func (s *Slots) Renew(t *Ticket, slotTime time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.left {
		s.holders[t] = time.Now().Add(slotTime)
	}
}

// Hurry admits a ticket at once if it is urgent and waits here. Like Renew, it may
// overfill the slots.
func (s *Slots) Hurry(t *Ticket) {
	if t.gate != &s.Gate {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.rank.Urgent && s.remove(t) {
		s.holders[t] = time.Now().Add(t.slotTime)
		close(t.admitted)
	}
}

func (s *Slots) take(now time.Time, t *Ticket) time.Duration {
	if len(s.holders) >= s.size {
		rivals, wait := 0, task.Never
		for holder, until := range s.holders {
			switch {
			case !until.After(now):
				delete(s.holders, holder)
			case holder.rank.Urgent || !t.rank.Urgent:
				rivals, wait = rivals+1, min(wait, until.Sub(now))
			}
		}
		if rivals >= s.size {
			return wait
		}
	}
	s.holders[t] = now.Add(t.slotTime)
	return 0
}

func (s *Slots) giveBack(t *Ticket) { delete(s.holders, t) }
