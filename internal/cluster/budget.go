package cluster

import (
	"context"
	"time"
)

// A call ends by its caller's deadline. One that has none gets a budget, which
// all its waits and attempts draw on. A budget is a value in the context and no
// deadline: it costs no timer, and does not end a stream that the call has opened.

type budgetKey struct{}

// WithBudget begins a call's budget, unless it has one or has a deadline.
func (s *Settings) WithBudget(ctx context.Context) context.Context {
	if _, hasDeadline := ctx.Deadline(); hasDeadline || ctx.Value(budgetKey{}) != nil {
		return ctx
	}
	return context.WithValue(ctx, budgetKey{}, time.Now().Add(s.CallLimit))
}

// Allow returns how long one step of a call may take: the step's own limit, or
// the rest of the budget if that is less.
func Allow(ctx context.Context, limit time.Duration) time.Duration {
	if end, ok := ctx.Value(budgetKey{}).(time.Time); ok {
		return max(min(limit, time.Until(end)), 0)
	}
	return limit
}

// outOfTime reports whether a call's deadline has passed or its budget is spent.
func outOfTime(ctx context.Context) bool { return expired(ctx) || Allow(ctx, time.Nanosecond) == 0 }

// expired reports whether ctx has ended. A server that was told the deadline
// can report it before the context's timer has fired.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}
