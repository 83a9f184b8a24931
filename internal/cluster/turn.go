package cluster

import (
	"context"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file has jobs wait for the limits that all clusters share.

// rank places one of the cluster's jobs at a gate. A calm past speaks only for
// urgent work: a server that has gone silent has one too. c.mu must be held.
func (c *Cluster) rank(urgent bool) admission.Rank {
	return admission.Rank{Urgent: urgent, Awaited: c.callers > 0, Settled: urgent && c.machine.Settled()}
}

// startInTurn starts a job that runs once its ticket is admitted. The ticket
// leaves after the job's result, so its slot can pass to the cluster's next job.
// c.mu must be held.
func (c *Cluster) startInTurn(id state.ID, ticket *admission.Ticket, run func(context.Context)) {
	c.start(id, func(ctx context.Context) {
		defer ticket.Leave()
		select {
		case <-ticket.Admitted():
			run(ctx)
		case <-ctx.Done():
		}
	})
	c.jobs[id].ticket = ticket
}

// startRead starts a read, which has DialTimeout from its turn. c.mu must be held.
func (c *Cluster) startRead(id state.ID, urgent bool, read func(context.Context)) {
	c.startInTurn(id, c.Slots.Join(c.rank(urgent), rules.AnswerHold), func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, c.DialTimeout)
		defer cancel()
		read(ctx)
	})
}

// startDial starts a dial, whose slot is renewed whenever a server answers it.
// c.mu must be held.
func (c *Cluster) startDial(job state.Dial) {
	previous := c.circuit(job.Link).latest
	ticket := c.Slots.Join(c.rank(job.Urgent), rules.SilenceHold)
	c.startInTurn(job.ID, ticket, func(ctx context.Context) {
		c.dial(ctx, job, previous, func() { c.Slots.Renew(ticket, rules.RenewedHold(c.dials.recent())) })
	})
}

// followHeadStart lets the urgent jobs skip the queue while a head start's sockets
// wait. Their handshakes have been paid for, and would be wasted. c.mu must be held.
func (c *Cluster) followHeadStart() {
	if api := c.Snapshot().APILink(); api == nil || !api.Conn.hasSocketsAhead() {
		return
	}
	for _, j := range c.jobs {
		if j.ticket != nil {
			c.Slots.Hurry(j.ticket)
		}
	}
}

// Awaited says that a caller waits for the cluster until done is called. Its
// jobs then go ahead of others of their kind, and it is not evicted as idle.
func (c *Cluster) Awaited() (done func()) {
	release := c.Hold()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.callers++
	if c.callers == 1 {
		for _, j := range c.jobs {
			if j.ticket != nil {
				j.ticket.Await()
			}
		}
	}
	return func() {
		defer release()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.callers--
	}
}
