package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Call is one use of a connection. Report its outcome once, with Answered, Fail
// or Abandon, and Release it when the connection is no longer needed.
type Call struct {
	*Link
	began time.Time
	count func(error) // reports to the breaker
	slow  *task.Timer
}

// Begin borrows the link's connection for a call. It returns nil if the connection has just stopped serving or the
// breaker is open, and the caller should then get the link again.
func (l *Link) Begin() *Call { return l.begin(l.Conn.borrow) }

// BeginEvenIfDraining is like Begin, but also accepts a draining connection. It is for a call that must use the same
// connection as a stream that is already open. It returns nil if the connection has closed or the breaker is open.
func (l *Link) BeginEvenIfDraining() *Call { return l.begin(l.Conn.borrowIfOpen) }

func (l *Link) begin(borrow func() bool) *Call {
	count, open := l.circuit.Allow()
	if open != nil {
		// Another call has opened the breaker, and may not have told the machine yet.
		l.reportFailure()
		return nil
	}
	borrowed := borrow()
	if !borrowed {
		count(context.Canceled)
		return nil
	}
	return &Call{Link: l, began: time.Now(), count: count, slow: l.Clock().AfterFunc(l.cluster.settings.SlowCall(), l.RequestProbe)}
}

// reportFailure is called after the breaker has counted a failure. If the breaker is open, it tells the machine of the
// trip. Otherwise it asks for a probe of the connection.
func (l *Link) reportFailure() {
	c := l.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	if trip := l.circuit.tripped(l.ID); trip != nil {
		c.step(trip)
	} else {
		c.step(state.ProbeRequested{Use: l.Use})
	}
}

// Answered reports that the server has answered, whatever it said.
func (c *Call) Answered() {
	c.slow.Stop()
	c.count(nil)
	c.circuit.lastAnswer.Touch()
	c.cluster.meter.Answered(c.Scope.Target, c.began)
}

// Abandon reports an outcome that says nothing about the server.
func (c *Call) Abandon() {
	c.slow.Stop()
	c.count(context.Canceled)
}

// Fail reports that no answer came, and returns the error to give to the caller. ctx is the context of the caller's
// call, and maybeSent says whether the request may have reached the server.
func (c *Call) Fail(ctx context.Context, cause error, maybeSent bool) error {
	err := c.Explain(ctx, cause, maybeSent)
	now := c.cluster.Snapshot().link(c.ID)
	timedOut, lastRead := errors.Is(cause, context.DeadlineExceeded), c.Conn.transport.LastRead()
	unanswered := rules.Unanswered{
		Cancelled:      errors.Is(ctx.Err(), context.Canceled),
		PastDeadline:   outOfTime(ctx),
		Superseded:     c.Conn.Superseded(),
		OthersAnswered: c.circuit.lastAnswer.Time().After(c.began) || c.circuit.lastCheck.Time().After(c.began),
		Crowded:        timedOut && time.Since(lastRead) < min(c.cluster.settings.SlowCall(), time.Since(c.began)/2),
		Defragmenting:  timedOut && now != nil && now.Defragmenting,
	}
	switch unanswered.Consequence() {
	case rules.Nothing:
		c.Abandon()
	case rules.ProbeOnly:
		c.Abandon()
		c.RequestProbe()
	case rules.CountAndProbe:
		c.slow.Stop()
		c.count(c.Scope.Wrap(err)) // The breaker keeps the error, so give it a copy.
		c.reportFailure()
	}
	return err
}

// Explain returns the error that Fail would, and reports nothing to the breaker.
func (c *Call) Explain(ctx context.Context, cause error, maybeSent bool) error {
	closedFor, closedByMachine := remoteerr.Find(context.Cause(c.Conn.life.ctx))
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case !c.cluster.Alive():
		cause = Ended(c.cluster.life.ctx, c.Scope)
	// A timeout that is already a connection error says what was awaited. Keep it, since GaveUp would lose that.
	case errors.Is(cause, remoteerr.ErrConnection) && errors.Is(cause, context.DeadlineExceeded):
	case expired(ctx):
		cause = GaveUp(ctx, c.Scope, "an answer")
	case closedByMachine:
		cause = closedFor
	}
	failure := c.Scope.Wrap(cause)
	failure.MaybeSent, failure.BreakerOpen = maybeSent, false
	c.cluster.meter.Failed(c.Scope.Target, failure)
	return failure
}

// Release gives the connection back.
func (c *Call) Release() { c.Conn.giveBack() }

// Send steps the link's machine with an event.
func (l *Link) Send(event state.Event) { l.cluster.Send(event) }

// Clock returns the clock of the link's cluster.
func (l *Link) Clock() *task.Clock { return l.cluster.Clock() }

// RequestProbe asks for a probe of the link's connection, and does not wait for the result.
func (l *Link) RequestProbe() { l.Send(state.ProbeRequested{Use: l.Use}) }

// Probe returns the verdict of a probe that begins after this call.
func (l *Link) Probe(ctx context.Context) rules.Verdict {
	return l.cluster.check(ctx, func(w state.Waiter) state.Event { return state.ProbeRequested{Use: l.Use, Waiter: w} })
}

// Trial returns the verdict of a trial that begins after this call.
func (l *Link) Trial(ctx context.Context) rules.Verdict {
	return l.cluster.check(ctx, func(w state.Waiter) state.Event { return state.TrialRequested{Use: l.Use, Waiter: w} })
}

// check asks the machine for a verdict and waits for it. It returns Slow if no verdict has come when ctx ends or
// MaxConnectWait has passed.
func (c *Cluster) check(ctx context.Context, request func(state.Waiter) state.Event) rules.Verdict {
	defer c.Awaited()()
	verdict := make(chan rules.Verdict, 1)
	c.mu.Lock()
	c.lastWaiter++
	c.waiters[c.lastWaiter] = verdict
	c.step(request(c.lastWaiter))
	c.mu.Unlock()

	ctx, cancel := c.Clock().WithTimeout(ctx, Allow(ctx, c.settings.MaxConnectWait()))
	defer cancel()
	select {
	case v := <-verdict:
		// The verdict is sent during a step. Taking the mutex waits until that step has published its snapshot.
		c.mu.Lock()
		defer c.mu.Unlock()
		return v
	case <-c.life.ctx.Done():
		return rules.Superseded
	case <-ctx.Done():
		return rules.Slow
	}
}
