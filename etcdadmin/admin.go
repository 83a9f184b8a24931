package etcdadmin

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// Pool is the part of [etcdpool.Pool] that an Admin uses.
type Pool interface {
	Etcd(ctx context.Context, key types.NamespacedName) (*etcdpool.EtcdClient, error)
	EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*etcdpool.EtcdClient, error)
	EtcdNodes(ctx context.Context, key types.NamespacedName) ([]string, error)
	Status(key types.NamespacedName) etcdpool.Status
}

// Admin works on any of a pool's clusters. It is safe for concurrent use, and has
// nothing to close.
//
// Keep one Admin for as long as the pool, and share it. Changes to an etcd are
// serialised per Admin, also if several keys lead to it. A change that has waited
// 10 s for its turn fails with a [NotYetError]. Only [WithLocker] keeps out another
// Admin or another process. An Admin also remembers what takes several calls to find
// out, such as which members have stalled, and whose data differs.
type Admin struct {
	turns  turns
	pool   Pool
	locker Locker                         // nil for none
	named  func(member, node string) bool // nil for the default
	grace  time.Duration
	memory memory
}

// Option changes a default of [New].
type Option func(*Admin)

// WithNaming replaces the rule that says whether a member's name belongs to a
// node. An inspection uses it for members that have not reported their ID on any
// node, and a match counts only if it is the only one for both. It is also that of
// [Report.MemberOn], [Report.Unaccounted] and [Admin.RemoveNode].
//
// By default the name must be the node's, in any case of letters, alone or followed
// by "-" and eight hexadecimal digits, as in RKE2 and k3s. A nil rule keeps the default.
func WithNaming(rule func(member, node string) bool) Option {
	return func(a *Admin) {
		if rule != nil {
			a.named = rule
		}
	}
}

// WithGrace sets how long [Admin.Inspect] waits for the other members once a
// majority has answered. A member that answers is Unhealthy once it has made no
// progress for ten times that. Raise it if some members are much further away than
// the rest, or an election may take longer. The default, which a value that is not positive keeps, is 1 s.
func WithGrace(grace time.Duration) Option {
	return func(a *Admin) {
		if grace > 0 {
			a.grace = grace
		}
	}
}

// New returns an Admin. It does no I/O.
func New(pool Pool, options ...Option) *Admin {
	a := &Admin{pool: pool, grace: time.Second}
	for _, option := range options {
		option(a)
	}
	return a
}
