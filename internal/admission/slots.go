package admission

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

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
// hold at most.
func (s *Slots) Join(rank Rank, hold time.Duration) *Ticket {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.join(rank, hold)
}

// Renew has an admitted ticket count for hold from now, also if it had ceased
// to. That may overfill the slots, and others then wait until it is made up.
func (s *Slots) Renew(t *Ticket, hold time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.left {
		s.holders[t] = time.Now().Add(hold)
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
		s.holders[t] = time.Now().Add(t.hold)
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
	s.holders[t] = now.Add(t.hold)
	return 0
}

func (s *Slots) giveBack(t *Ticket) { delete(s.holders, t) }
