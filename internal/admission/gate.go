// Package admission shares out limited resources: a cluster's API requests, the pool's dials and reads, and the pool's
// re-reads after failures. Each of the three has a [Gate].
//
// Work takes a ticket and waits. Nothing is reserved for a ticket before it is admitted, so a ticket that leaves the
// queue early has cost the other tickets nothing.
package admission

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// Rank orders the tickets at a gate.
type Rank struct {
	// Urgent work, such as a cluster's first connection, goes before all other work, which is called routine.
	Urgent bool
	// Awaited is set if a caller waits for the work. Settled is set if the work's cluster has been connected before,
	// and has needed little urgent work lately. Each of the two raises the priority by one step, but even both together
	// do not put routine work ahead of urgent work.
	Awaited, Settled bool
}

func (r Rank) weight() (weight int) {
	if r.Urgent {
		weight += 3
	}
	if r.Awaited {
		weight++
	}
	if r.Settled {
		weight++
	}
	return weight
}

// Gate is a queue before a limit. It is safe for concurrent use, and never blocks.
type Gate struct {
	mu      sync.Mutex
	limit   limit
	queue   []*Ticket // in the order of admission
	tickets int       // given out so far
	timer   *time.Timer
}

// limit is what a gate guards. Its methods are called under the gate's mutex.
type limit interface {
	// take returns 0 if it has made room for the ticket. Otherwise it returns how long it will be until there may be
	// room.
	take(now time.Time, t *Ticket) time.Duration
	// giveBack is called when a ticket leaves, admitted or not.
	giveBack(t *Ticket)
}

// Ticket is a place in a gate's queue, and then a share of its limit.
type Ticket struct {
	gate     *Gate
	number   int
	admitted chan struct{}

	// Under the gate's mutex.
	rank     Rank
	slotTime time.Duration // see Slots
	left     bool
}

// inOrder orders tickets by rank. Within a rank, routine work is served oldest first, and urgent work newest first.
// That keeps a cluster from being stuck behind a crowd of earlier clusters. It also lets a cluster that has begun to
// connect finish: each step of connecting takes a new ticket, which would otherwise go to the back of the queue.
func inOrder(a, b *Ticket) int {
	byArrival := cmp.Compare(a.number, b.number)
	if a.rank.Urgent {
		byArrival = -byArrival
	}
	return cmp.Or(cmp.Compare(b.rank.weight(), a.rank.weight()), byArrival)
}

// Len returns how many tickets are waiting.
func (g *Gate) Len() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.queue)
}

// Admitted returns a channel that is closed when the work may begin.
func (t *Ticket) Admitted() <-chan struct{} { return t.admitted }

// Await records that a caller now waits for the work, which raises the ticket's rank if it is still in the queue.
func (t *Ticket) Await() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	waiting := g.remove(t)
	if waiting {
		t.rank.Awaited = true
		g.insert(t)
	}
}

// Leave gives up the ticket's place or share. It may be called again.
func (t *Ticket) Leave() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	t.left = true
	g.remove(t)
	g.limit.giveBack(t)
	g.admit()
}

// The gate's mutex must be held for all the methods below.

func (g *Gate) join(rank Rank, slotTime time.Duration) *Ticket {
	g.tickets++
	t := &Ticket{gate: g, number: g.tickets, admitted: make(chan struct{}), rank: rank, slotTime: slotTime}
	g.insert(t)
	g.admit()
	return t
}

func (g *Gate) insert(t *Ticket) {
	i, _ := slices.BinarySearchFunc(g.queue, t, inOrder)
	g.queue = slices.Insert(g.queue, i, t)
}

// remove reports whether the ticket was waiting.
func (g *Gate) remove(t *Ticket) bool {
	i, waiting := slices.BinarySearchFunc(g.queue, t, inOrder)
	if waiting {
		g.queue = slices.Delete(g.queue, i, i+1)
	}
	return waiting
}

// admit lets in as many tickets as the limit allows, and sets the timer for the rest.
func (g *Gate) admit() {
	if g.timer != nil {
		g.timer.Stop()
	}
	for now := time.Now(); len(g.queue) > 0; g.queue = slices.Delete(g.queue, 0, 1) {
		if wait := g.limit.take(now, g.queue[0]); wait > 0 {
			g.timer = time.AfterFunc(wait, func() {
				g.mu.Lock()
				defer g.mu.Unlock()
				g.admit()
			})
			return
		}
		close(g.queue[0].admitted)
	}
}
