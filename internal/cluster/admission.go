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

// This file handles admission: jobs wait for the limits that all clusters share, and API requests wait for their own
// cluster's rate limit.

// rank returns the rank at a gate for one of the cluster's jobs. Settled moves a job ahead if its cluster has been
// stable lately. Only urgent jobs get that bonus. Otherwise routine redials to a server that has just gone silent would
// get it. c.mu must be held.
func (c *Cluster) rank(urgent bool) admission.Rank {
	return admission.Rank{Urgent: urgent, Awaited: c.callers > 0, Settled: urgent && c.machine.Settled()}
}

// startWhenAdmitted starts a job that runs once its ticket is admitted. The ticket leaves the gate only after the job
// has reported its result, so that the cluster's next job is already in the queue and can take over the slot. c.mu must
// be held.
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

// startRead starts a read of the profile or of Secrets. c.mu must be held.
func (c *Cluster) startRead(id state.ID, urgent bool, read func(context.Context)) {
	c.startWhenAdmitted(id, c.settings.Slots.Join(c.rank(urgent), rules.SlotTimeAfterAnswer), read)
}

// startDial starts a dial once it has one of the pool's slots, which limit concurrent dials and reads. A job may keep
// its slot only for a limited time, and each answer from a server renews that time for the dial. c.mu must be held.
func (c *Cluster) startDial(job state.Dial) {
	previous := c.circuit(job.Link).latest
	ticket := c.settings.Slots.Join(c.rank(job.Urgent), rules.SlotTimeInSilence)
	c.startWhenAdmitted(job.ID, ticket, func(ctx context.Context) {
		c.noteAdmitted(job.ID)
		c.dial(ctx, job, previous, func() { c.settings.Slots.Renew(ticket, rules.RenewedSlotTime(c.settings.dials.recent())) })
	})
	if job.Urgent {
		c.jobs[job.ID].urgentFor = job.Link
	}
}

func (c *Cluster) noteAdmitted(id state.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if j := c.jobs[id]; j != nil {
		j.admitted = new(c.Clock().Start())
	}
}

// noteMemberDialled tells the cluster's other jobs how long a successful dial has taken. c.mu must be held.
func (c *Cluster) noteMemberDialled(dial *job) {
	took := dial.admitted.Elapsed()
	for _, j := range c.jobs {
		j.othersTook = max(j.othersTook, took)
	}
}

// IsStillDialling is for a caller whose wait for a node's member has timed out. It reports whether that says nothing
// about the member, because the pool has not given the member's dial its fair time yet. A routine dial does not count:
// it goes to a member that is known to be silent or failing.
func (c *Cluster) IsStillDialling(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.Snapshot()
	l := s.Member(node)
	if l == nil || s.Refusal(l, time.Now()) != nil {
		return false
	}
	for _, j := range c.jobs {
		fair := rules.FairDialTime(max(j.othersTook, c.settings.dials.recent()))
		if j.urgentFor == l.ID && j.conn == nil && (j.admitted == nil || j.admitted.Elapsed() < fair) {
			return true
		}
	}
	return l.Serving() // The dial has ended since the caller gave up.
}

// followHeadStart lets the cluster's urgent jobs skip the queue for slots while a head start has sockets that no member
// has taken. Otherwise the head start could end and close those sockets while the members' dials were still queued, and
// the sockets' handshakes would be wasted. c.mu must be held.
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

// Awaited records that a caller is waiting for the cluster, until done is called. Meanwhile the cluster's jobs go ahead
// of other jobs of the same urgency, and the cluster is not evicted as idle.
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

// The code below makes API requests wait for the cluster's rate limit.

// admissionSlack is how much longer than predicted a call may always wait for admission. Without it, a call whose
// predicted wait is just within its limit ([rules.Queued.Patience]) would be refused after the slightest delay.
const admissionSlack = 100 * time.Millisecond

// Admit waits until the rate limit admits a caller's request. If admission would come too late, it returns an
// [remoteerr.OverloadError] at once.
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
	// The wait may be longer than predicted, because the pool's own requests can still overtake this ticket.
	admitted, err := c.awaitAdmission(ctx, ticket, max(call.Patience(), wait+admissionSlack))
	if admitted || err != nil {
		return err
	}
	return c.shed(ctx, call, wait)
}

// AdmitOwn waits until the rate limit admits a request that the pool makes for itself. Such requests go ahead of
// callers' requests.
func (c *Cluster) AdmitOwn(ctx context.Context) error {
	admitted, err := c.awaitAdmission(ctx, c.requests.Join(admission.Rank{Urgent: true}), task.Never)
	if admitted || err != nil {
		return err
	}
	return ctx.Err()
}

// awaitAdmission waits for a ticket to be admitted. It gives up with no error when ctx ends or limit has passed. It
// gives up with an error as soon as the request would be refused anyway.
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
