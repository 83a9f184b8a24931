// Package lengthy lets etcdadmin have the pool treat a call as it does a
// defragmentation: it may take long, and holds up its member meanwhile.
//
// The request travels in a context, because etcdadmin has only the pool's public API.
package lengthy

import "context"

type key struct{}

// Mark returns a context whose etcd calls are lengthy.
func Mark(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, true) }

// Marked reports whether ctx comes from [Mark].
func Marked(ctx context.Context) bool { return ctx.Value(key{}) != nil }
