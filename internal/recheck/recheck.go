// Package recheck lets an inspection have the pool dial a member that has refused
// connections, in place of repeating that refusal until its backoff is over. The
// member may have started since, and a refusal is taken for proof that it is down.
//
// The request travels in a context, because etcdadmin has only the pool's public API.
package recheck

import "context"

type key struct{}

// Mark returns a context with which getting a member's client waits for such a dial.
func Mark(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, true) }

// Marked reports whether ctx comes from [Mark].
func Marked(ctx context.Context) bool { return ctx.Value(key{}) != nil }
