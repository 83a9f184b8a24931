// Package unlisted lets an inspection, or package capi, ask the pool not to send a
// status request to a member that etcd's newest member list lacks. etcd 3.5 to 3.7
// panic on one between a member's removal and its exit.
//
// The request travels in a context, because etcdadmin has only the pool's public
// API, and only the pool sees the lists and removals of all its callers.
//
// capi is another module, and may be older than this one, so keep Skip and Err.
package unlisted

import (
	"context"
	"errors"
)

// Err is the result of a status request that was held back.
var Err = errors.New("the member was not asked for its status, because the newest member list lacks it")

type key struct{}

// Skip returns a context whose status requests fail with [Err] in place of
// going to an unlisted member.
func Skip(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, true) }

// Skipped reports whether ctx comes from [Skip].
func Skipped(ctx context.Context) bool { return ctx.Value(key{}) != nil }
