package etcdadmin

import (
	"context"
	"strings"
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
// Admin or another process. An Admin also remembers which members are not worth
// waiting for.
type Admin struct {
	turns    turns
	pool     Pool
	locker   Locker                         // nil for none
	named    func(member, node string) bool // nil for the default
	grace    time.Duration
	laggards laggards
}

// Option changes a default of [New].
type Option func(*Admin)

// WithNaming replaces the rule that says whether a member's name belongs to a
// node. The rule is used only for members that have not reported their ID on
// any node, and a match counts only if it is the only one for both. It is also
// that of [Report.MemberOn] and [Admin.RemoveNode].
//
// By default the name must be the node's, alone or followed by "-" and eight
// hexadecimal digits, as in RKE2 and k3s. A nil rule keeps the default.
func WithNaming(rule func(member, node string) bool) Option {
	return func(a *Admin) {
		if rule != nil {
			a.named = rule
		}
	}
}

// WithGrace sets how long [Admin.Inspect] waits for the other members once a
// majority has answered. Raise it if some members are much further away than
// the rest. The default, which a value that is not positive keeps, is 1 s.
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

func namedAfter(member, node string) bool {
	suffix, ok := strings.CutPrefix(member, node)
	return ok && (suffix == "" || len(suffix) == 9 && suffix[0] == '-' && strings.Trim(suffix[1:], "0123456789abcdef") == "")
}
