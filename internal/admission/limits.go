package admission

import (
	"time"

	"golang.org/x/time/rate"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Rate is a gate that admits a fixed number of tickets a second.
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

// Join queues a new ticket, on which the caller must call Leave.
func (r *Rate) Join(rank Rank) *Ticket {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.join(rank, 0)
}

// JoinWithin queues a ticket of the lowest rank, and returns the ticket and how long it is expected to wait. If that
// wait would be longer than patience, JoinWithin queues nothing, and returns nil and the wait.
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

// Slots is a gate that limits how much work is under way. An admitted ticket occupies a slot until it leaves, but for
// no longer than the slotTime given to Join, even if the work goes on. Work that takes longer is probably waiting for a
// silent server, which puts no load on anything.
//
// When urgent work asks for a slot, the slots that routine work occupies count as free. While the process is late,
// meaning that it has just been stopped or short of CPU, routine work that no caller waits for is admitted only when
// seven eighths of the slots are free.
type Slots struct {
	Gate
	size    int
	late    func() bool
	holders map[*Ticket]time.Time // when each holder stops occupying its slot
}

// NewSlots returns a gate with size slots. late reports whether the process has lost time recently, as
// [task.Clock.Late] does, and must not block.
func NewSlots(size int, late func() bool) *Slots {
	s := &Slots{size: size, late: late, holders: map[*Ticket]time.Time{}}
	s.limit = s
	return s
}

// Join queues a new ticket, on which the caller must call Leave. Once admitted, the ticket occupies a slot for at most
// slotTime.
func (s *Slots) Join(rank Rank, slotTime time.Duration) *Ticket {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.join(rank, slotTime)
}

// Renew makes an admitted ticket occupy a slot for slotTime from now, even if its time had run out. That may overfill
// the slots, and other tickets then wait until there is room again.
func (s *Slots) Renew(t *Ticket, slotTime time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.left {
		s.holders[t] = time.Now().Add(slotTime)
	}
}

// Hurry admits a ticket at once if the ticket is urgent and is waiting at this gate. Like Renew, it may overfill the
// slots.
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
	size := s.size
	if t.rank.weight() == 0 && s.late() {
		size = max(size/8, 1)
	}
	if len(s.holders) >= size {
		rivals, wait := 0, task.Never
		for holder, until := range s.holders {
			switch {
			case !until.After(now):
				delete(s.holders, holder)
			case holder.rank.Urgent || !t.rank.Urgent:
				rivals, wait = rivals+1, min(wait, until.Sub(now))
			}
		}
		if rivals >= size {
			return wait
		}
	}
	s.holders[t] = now.Add(t.slotTime)
	return 0
}

func (s *Slots) giveBack(t *Ticket) { delete(s.holders, t) }
