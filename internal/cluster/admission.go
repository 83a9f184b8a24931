package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has jobs wait for the limits that all clusters share.

// rank places one of the cluster's jobs at a gate. A calm past speaks only for
// urgent work: a server that has gone silent has one too. c.mu must be held.
func (c *Cluster) rank(urgent bool) admission.Rank {
	return admission.Rank{Urgent: urgent, Awaited: c.callers > 0, Settled: urgent && c.machine.Settled()}
}

// startWhenAdmitted starts a job that runs once its ticket is admitted. The ticket
// leaves after the job's result, so its slot can pass to the cluster's next job.
// c.mu must be held.
func (c *Cluster) startWhenAdmitted(id state.ID, ticket *admission.Ticket, run func(context.Context)) {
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
	c.startWhenAdmitted(id, c.settings.Slots.Join(c.rank(urgent), rules.SlotTimeAfterAnswer), func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, c.settings.DialTimeout)
		defer cancel()
		read(ctx)
	})
}

// startDial starts a dial, whose slot is renewed whenever a server answers it.
// c.mu must be held.
func (c *Cluster) startDial(job state.Dial) {
	previous := c.circuit(job.Link).latest
	ticket := c.settings.Slots.Join(c.rank(job.Urgent), rules.SlotTimeInSilence)
	c.startWhenAdmitted(job.ID, ticket, func(ctx context.Context) {
		c.dial(ctx, job, previous, func() { c.settings.Slots.Renew(ticket, rules.RenewedSlotTime(c.settings.dials.recent())) })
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
			c.settings.Slots.Hurry(j.ticket)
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

// This file has API requests wait for the cluster's rate limit.

// admissionSlack is how late a turn may come for a call that has no patience to spare.
const admissionSlack = 100 * time.Millisecond

// Admit waits for the turn of a caller's request. If that would come too late
// it returns an [remoteerr.OverloadError] at once.
func (c *Cluster) Admit(ctx context.Context) error {
	if outOfTime(ctx) {
		return GaveUp(ctx, c.Scope(remoteerr.APIServer), "an answer")
	}
	call := rules.Queued{Limit: c.settings.QueueLimit, Left: Allow(ctx, task.Never)}
	if l := c.Snapshot().APILink(); l != nil {
		call.Latency = l.Conn.latency.recent()
	}
	if deadline, ok := ctx.Deadline(); ok {
		call.Limit, call.Left = c.settings.QueueLimitWithDeadline, min(call.Left, time.Until(deadline))
	}
	ticket, wait := c.requests.JoinWithin(call.Patience())
	if ticket == nil {
		return c.shed(ctx, call, wait)
	}
	// The pool's own requests may yet overtake it.
	admitted, err := c.awaitAdmission(ctx, ticket, max(call.Patience(), wait+admissionSlack))
	if admitted || err != nil {
		return err
	}
	return c.shed(ctx, call, wait)
}

// AdmitOwn waits for the turn of a request that the pool makes for itself, which
// goes ahead of callers'.
func (c *Cluster) AdmitOwn(ctx context.Context) error {
	admitted, err := c.awaitAdmission(ctx, c.requests.Join(admission.Rank{Urgent: true}), task.Never)
	if admitted || err != nil {
		return err
	}
	return ctx.Err()
}

// awaitAdmission gives up when ctx ends or limit has passed, and with an error as soon
// as the request would be refused anyway.
func (c *Cluster) awaitAdmission(ctx context.Context, ticket *admission.Ticket, limit time.Duration) (admitted bool, err error) {
	defer ticket.Leave()
	select {
	case <-ticket.Admitted():
		return true, nil
	default:
	}
	defer c.Hold()()
	for late := time.After(limit); ; {
		stepped := c.Snapshot().outdated
		if refusal := c.APIRefusal(); refusal != nil {
			return false, refusal
		}
		select {
		case <-ticket.Admitted():
			return true, nil
		case <-stepped:
		case <-c.life.ctx.Done():
		case <-ctx.Done():
			return false, nil
		case <-late:
			return false, nil
		}
	}
}

func (c *Cluster) shed(ctx context.Context, call rules.Queued, wait time.Duration) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	c.meter.Shed()
	queue := fmt.Sprintf("at %v requests a second, the rate limiter's queue takes %v", c.settings.QPS, wait.Round(time.Millisecond))
	cause := fmt.Errorf("%s, and MaxQueueWait is %v", queue, call.Limit)
	if call.Patience() < call.Limit {
		cause = fmt.Errorf("%s, which leaves no time for an answer: %w", queue, context.DeadlineExceeded)
	}
	return &remoteerr.OverloadError{Name: c.name, RetryAfter: c.settings.Jitter(max(wait, time.Second)), Err: cause}
}

// Queued returns how many requests wait for the rate limit.
func (c *Cluster) Queued() int { return c.requests.Len() }
