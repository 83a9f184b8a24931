package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has API requests wait for the cluster's rate limit.

// turnSlack is how late a turn may come for a call that has no patience to spare.
const turnSlack = 100 * time.Millisecond

// Admit waits for the turn of a caller's request. If that would come too late
// it returns an [remoteerr.OverloadError] at once.
func (c *Cluster) Admit(ctx context.Context) error {
	if outOfTime(ctx) {
		return GaveUp(ctx, c.Scope(remoteerr.APIServer), "an answer")
	}
	call := rules.Queued{Limit: c.QueueLimit, Left: Allow(ctx, task.Never)}
	if l := c.Snapshot().APILink(); l != nil {
		call.Latency = l.Conn.latency.recent()
	}
	if deadline, ok := ctx.Deadline(); ok {
		call.Limit, call.Left = c.QueueLimitWithDeadline, min(call.Left, time.Until(deadline))
	}
	ticket, wait := c.requests.JoinWithin(call.Patience())
	if ticket == nil {
		return c.shed(ctx, call, wait)
	}
	// The pool's own requests may yet overtake it.
	admitted, err := c.awaitTurn(ctx, ticket, max(call.Patience(), wait+turnSlack))
	if admitted || err != nil {
		return err
	}
	return c.shed(ctx, call, wait)
}

// AdmitOwn waits for the turn of a request that the pool makes for itself, which
// goes ahead of callers'.
func (c *Cluster) AdmitOwn(ctx context.Context) error {
	admitted, err := c.awaitTurn(ctx, c.requests.Join(admission.Rank{Urgent: true}), task.Never)
	if admitted || err != nil {
		return err
	}
	return ctx.Err()
}

// awaitTurn gives up when ctx ends or limit has passed, and with an error as soon
// as the request would be refused anyway.
func (c *Cluster) awaitTurn(ctx context.Context, ticket *admission.Ticket, limit time.Duration) (admitted bool, err error) {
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
	queue := fmt.Sprintf("at %v requests a second, the rate limiter's queue takes %v", c.QPS, wait.Round(time.Millisecond))
	cause := fmt.Errorf("%s, and MaxQueueWait is %v", queue, call.Limit)
	if call.Patience() < call.Limit {
		cause = fmt.Errorf("%s, which leaves no time for an answer: %w", queue, context.DeadlineExceeded)
	}
	return &remoteerr.OverloadError{Name: c.name, RetryAfter: c.Jitter(max(wait, time.Second)), Err: cause}
}

// Queued returns how many requests wait for the rate limit.
func (c *Cluster) Queued() int { return c.requests.Len() }
