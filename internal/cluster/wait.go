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

// WaitUntil blocks until ready accepts a snapshot, beginning with the latest, or
// until ctx or the cluster ends.
func (c *Cluster) WaitUntil(ctx context.Context, ready func(*Snapshot) bool) {
	for c.Alive() {
		s := c.Snapshot()
		if ready(s) {
			return
		}
		select {
		case <-s.outdated:
		case <-c.life.ctx.Done():
		case <-ctx.Done():
			return
		}
	}
}

// WaitForAPI returns the API server's link, and waits for it even through an outage. It is for the pool's own work. It
// returns nil if ctx or the cluster has ended.
func (c *Cluster) WaitForAPI(ctx context.Context) (l *Link) {
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		l = s.APILink()
		return l != nil
	})
	return l
}

// await is WaitUntil on behalf of a caller: it waits for at most MaxConnectWait, and its error says why the wait
// failed. try returns the awaited value, or an error if there is no point in waiting, or two nils if the wait should go
// on.
func await[T Link | Snapshot | state.LinkView](
	ctx context.Context, c *Cluster, scope rules.Scope, awaited string, try func(*Snapshot) (*T, *rules.Error),
) (*T, error) {
	if !c.Alive() {
		return nil, Ended(c.life.ctx, scope)
	}
	found, refusal := try(c.Snapshot())
	limit := Allow(ctx, c.settings.MaxConnectWait())
	if found == nil && refusal == nil {
		defer c.Awaited()()
		bounded, cancel := c.Clock().WithTimeout(ctx, limit)
		defer cancel()
		c.WaitUntil(bounded, func(s *Snapshot) bool {
			found, refusal = try(s)
			return found != nil || refusal != nil
		})
		if refusal != nil {
			// BreakerOpen would say that the call was turned away at once, but this caller has waited.
			refusal.BreakerOpen = false
		}
	}
	switch {
	case found != nil:
		return found, nil
	case refusal != nil:
		return nil, refusal
	case !c.Alive():
		return nil, Ended(c.life.ctx, scope)
	case ctx.Err() != nil:
		return nil, GaveUp(ctx, scope, awaited)
	default:
		return nil, scope.Errorf(remoteerr.Timeout, "waited %v for %s", limit.Round(time.Millisecond), awaited)
	}
}

// API returns the API server's link once it takes calls.
func (c *Cluster) API(ctx context.Context) (*Link, error) {
	// Handle the two usual cases without await: the link is usable, or it refuses calls. The first needs no check that
	// the cluster is alive, because a cluster that has ended has no usable link.
	if l := c.Snapshot().APILink(); l != nil {
		return l, nil
	}
	if refusal := c.APIRefusal(); refusal != nil {
		return nil, refusal
	}
	return await(ctx, c, c.Scope(remoteerr.APIServer), "a connection", func(s *Snapshot) (*Link, *rules.Error) {
		if l := s.APILink(); l != nil {
			return l, nil
		}
		c.endPause(&s.API)
		return nil, s.Refusal(&s.API, time.Now())
	})
}

// Members returns a snapshot in which the etcd members are known.
func (c *Cluster) Members(ctx context.Context) (*Snapshot, error) {
	return c.members(ctx, c.Scope(remoteerr.Etcd))
}

func (c *Cluster) members(ctx context.Context, scope rules.Scope) (*Snapshot, error) {
	return await(ctx, c, scope, "the list of members", func(s *Snapshot) (*Snapshot, *rules.Error) {
		known, refusal := s.MembersKnown(time.Now())
		switch {
		case known:
			return s, nil
		case refusal != nil:
			return nil, scope.Wrap(refusal)
		default:
			return nil, nil
		}
	})
}

// Member returns the link to the member on a node, once that link takes calls. If node is [state.AnyVoter], it picks
// the best voter whose link is not in tried.
func (c *Cluster) Member(ctx context.Context, node string, tried []state.ID) (*Link, error) {
	if l := c.Snapshot().MemberLink(node, tried); l != nil {
		return l, nil
	}
	ctx = c.settings.Budget.Begin(ctx)
	scope, awaited := c.Scope(remoteerr.Etcd), "a connection to any voter"
	if node != state.AnyVoter {
		scope.Node, awaited = node, "a connection"
	}
	s, err := c.members(ctx, scope)
	if err != nil {
		return nil, err
	}
	for i := range s.Members {
		if l := &s.Members[i]; node == state.AnyVoter && l.Serving() && l.Facts.Learner {
			// The learner may have been promoted. If the probe shows that, the member can take this call.
			c.Send(state.ProbeRequested{Use: l.Use})
		}
	}
	return await(ctx, c, scope, awaited, func(s *Snapshot) (*Link, *rules.Error) {
		if l := s.MemberLink(node, tried); l != nil {
			return l, nil
		}
		for i := range s.Members {
			if l := &s.Members[i]; node == state.AnyVoter || node == l.Scope.Node {
				c.endPause(l)
			}
		}
		return nil, s.NoMember(node, tried, time.Now())
	})
}

// Redial asks for an immediate dial to a member that has refused connections, and waits for the outcome. It returns an
// error only if the wait ends before there is an outcome. A failed dial is not an error.
func (c *Cluster) Redial(ctx context.Context, node string) error {
	scope := c.Scope(remoteerr.Etcd)
	scope.Node = node
	now, asked := time.Now(), false
	_, err := await(ctx, c, scope, "a new connection", func(s *Snapshot) (*Snapshot, *rules.Error) {
		l := s.Member(node)
		if l == nil || !l.RefusedBefore(now) {
			return s, nil
		}
		if !asked {
			asked = true
			c.Send(state.ConnectRequested{Link: l.ID})
		}
		return nil, nil
	})
	return err
}

// MemberWithID returns the link whose member has reported the given ID. If there is no such link yet, it waits for the
// links that are still being dialled.
func (c *Cluster) MemberWithID(ctx context.Context, id uint64) (*state.LinkView, error) {
	return await(ctx, c, c.Scope(remoteerr.Etcd), "a connection to the member", func(s *Snapshot) (*state.LinkView, *rules.Error) {
		return s.MemberWithID(id, time.Now())
	})
}

// endPause tells the machine that a caller is waiting for a paused link. It does nothing if the link is not paused.
func (c *Cluster) endPause(l *state.LinkView) {
	if l.Paused {
		c.Send(state.ConnectRequested{Link: l.ID})
	}
}

// GaveUp returns the error for a caller whose context or budget has ended during a wait.
// Cancellation is passed through. A deadline means that the cluster did not
// answer in time, so the error says what was awaited; it still matches
// context.DeadlineExceeded.
func GaveUp(ctx context.Context, scope rules.Scope, awaited string) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	limit := "the caller's deadline"
	if !expired(ctx) {
		limit = "the limit for a whole call"
	}
	return scope.Errorf(remoteerr.Timeout, "%s passed while waiting for %s: %w", limit, awaited, context.DeadlineExceeded)
}

// A Budget is the time that a call with no deadline has for all its waits and attempts.
//
// The budget travels in the call's context, because a call passes through client-go or clientv3 between the parts of
// the pool that use the budget. It is not a context deadline, so it needs no timer and does not end a stream that the
// call has opened.
type Budget struct {
	Limit time.Duration
	Clock *task.Clock
}

// spending is a budget that a call has begun to use.
type spending struct {
	limit time.Duration
	since task.Stopwatch
}

type budgetKey struct{}

// Begin starts a call's budget, unless the call has a budget or a deadline already.
func (b Budget) Begin(ctx context.Context) context.Context {
	if _, hasDeadline := ctx.Deadline(); hasDeadline || ctx.Value(budgetKey{}) != nil {
		return ctx
	}
	return context.WithValue(ctx, budgetKey{}, spending{limit: b.Limit, since: b.Clock.Start()})
}

// Allow returns how long one step of a call may take: the step's own limit, or
// the rest of the budget if that is less.
func Allow(ctx context.Context, limit time.Duration) time.Duration {
	if s, ok := ctx.Value(budgetKey{}).(spending); ok {
		return max(min(limit, s.limit-s.since.Elapsed()), 0)
	}
	return limit
}

// outOfTime reports whether a call's deadline has passed or its budget is spent.
func outOfTime(ctx context.Context) bool { return expired(ctx) || Allow(ctx, time.Nanosecond) == 0 }

// expired reports whether ctx has ended or its deadline has passed. It checks the clock too, because a server that was
// told the deadline can report a timeout before the context's timer has fired.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}
