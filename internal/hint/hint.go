// Package hint lets etcdadmin and capi ask the pool to treat an etcd call specially.
//
// A hint travels in the call's context. etcdadmin reaches the pool through an interface that users implement, and the
// calls are clientv3's, so there is no way to pass a hint as an extra argument.
package hint

import (
	"context"
	"crypto/tls"
	"errors"
)

// A Hint is one request to the pool.
type Hint int

const (
	// Lengthy says that a call may take long and holds up its member, as a defragmentation does.
	Lengthy Hint = iota
	// Redial makes the pool dial a member that has refused connections, because the member may have started since.
	// Without the hint, the pool returns the old refusal until the member's backoff is over.
	Redial
	// SkipUnlisted has a status request fail with [ErrUnlisted] if etcd's newest member list lacks
	// the member. etcd 3.5 to 3.7 panic on that request between a member's removal and its exit.
	SkipUnlisted
)

// ErrUnlisted is the result of a status request that was held back.
var ErrUnlisted = errors.New("the member was not asked for its status, because the newest member list lacks it")

// ErrStillDialling is among the causes of a timeout if the pool, and not the member, is why there is no connection yet.
var ErrStillDialling = errors.New("the pool is still dialling the member")

// ErrProxyList is the cause of an inspection's failure if the only member list is that of "etcd grpc-proxy", which has no
// cluster ID and names the proxy alone.
var ErrProxyList = errors.New("the member list has no cluster ID, like that of etcd's grpc-proxy, which hides the members: give their own addresses")

// On returns a context that has the hint.
func (h Hint) On(ctx context.Context) context.Context { return context.WithValue(ctx, h, true) }

// In reports whether a context has the hint.
func (h Hint) In(ctx context.Context) bool { return ctx.Value(h) != nil }

// A Resumption asks for one more TLS handshake with the member whose client is asked for.
type Resumption struct {
	// Sessions has the session to offer, and is given any new one.
	Sessions tls.ClientSessionCache

	// The pool sets the rest, unless the member speaks plain HTTP. Listener names the address or the pod's port that
	// was dialled. Member is the ID that was given there, or 0 if none was, as by a learner.
	Resumed  bool
	Listener string
	Member   uint64
}

type resumptionKey struct{}

// On returns a context that has the request.
func (r *Resumption) On(ctx context.Context) context.Context {
	return context.WithValue(ctx, resumptionKey{}, r)
}

// ResumptionIn returns a context's request, or nil.
func ResumptionIn(ctx context.Context) *Resumption {
	r, _ := ctx.Value(resumptionKey{}).(*Resumption)
	return r
}
