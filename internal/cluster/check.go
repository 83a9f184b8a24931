package cluster

import (
	"context"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// Send steps the link's machine with an event.
func (l *Link) Send(event state.Event) { l.cluster.Send(event) }

// RequestProbe has the link's connection probed, and does not wait for that.
func (l *Link) RequestProbe() { l.Send(state.ProbeRequested{Use: l.Use}) }

// Probe returns the verdict of a probe that begins after this call.
func (l *Link) Probe(ctx context.Context) rules.Verdict {
	return l.cluster.check(ctx, func(w state.Waiter) state.Event { return state.ProbeRequested{Use: l.Use, Waiter: w} })
}

// Trial returns the verdict of a trial that begins after this call.
func (l *Link) Trial(ctx context.Context) rules.Verdict {
	return l.cluster.check(ctx, func(w state.Waiter) state.Event { return state.TrialRequested{Use: l.Use, Waiter: w} })
}

// check asks for a verdict and waits for it. If none has come when ctx ends or
// MaxConnectWait has passed, it is Slow.
func (c *Cluster) check(ctx context.Context, request func(state.Waiter) state.Event) rules.Verdict {
	defer c.Awaited()()
	verdict := make(chan rules.Verdict, 1)
	c.mu.Lock()
	c.waited++
	c.waiters[c.waited] = verdict
	c.step(request(c.waited))
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, Allow(ctx, c.MaxConnectWait()))
	defer cancel()
	select {
	case v := <-verdict:
		// The answer is given during a step. Wait for its snapshot.
		c.mu.Lock()
		defer c.mu.Unlock()
		return v
	case <-c.life.ctx.Done():
		return rules.Superseded
	case <-ctx.Done():
		return rules.Slow
	}
}
