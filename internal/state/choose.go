package state

import (
	"fmt"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides which link serves a caller, and whether a caller who has
// none should wait or be refused. Each error is the caller's own copy.

// Breakers are the links' circuit breakers. They read the clock, so the driver
// holds them.
type Breakers interface {
	// BreakerErr returns nil while a link's breaker is closed, and otherwise a
	// new error.
	BreakerErr(link ID) *Error
}

// Refusal returns why a caller should not wait for a link, or nil if it serves
// or a dial is worth waiting for.
func (v *View) Refusal(l *LinkView, breakers Breakers) *Error {
	if l.Serving() {
		return nil
	}
	if l.withdrawn != nil {
		return l.Scope.Wrap(l.withdrawn)
	}
	if open := breakers.BreakerErr(l.ID); open != nil || !l.tunnelled {
		return open
	}
	if outage := v.Refusal(&v.API, breakers); outage != nil {
		return l.Scope.Wrap(outage)
	}
	return nil
}

// MembersKnown reports whether Members can be relied on. If not, an error means
// that waiting is no use. It waits for both the route and the credentials, so
// that the error of a cluster that lacks both does not depend on which was
// read first.
func (v *View) MembersKnown(breakers Breakers) (bool, *Error) {
	if v.listed {
		return v.etcdRead, nil
	}
	if v.listNeedsAPI {
		outage := v.Refusal(&v.API, breakers)
		if outage != nil && (v.etcdWithdrawn == nil || !forbidsDialling(outage)) {
			return false, v.etcdScope.Wrap(outage)
		}
	}
	return false, v.EtcdErr()
}

// Nodes returns the nodes of the members, once those are known.
func (v *View) Nodes() ([]string, *Error) {
	if v.etcdWithdrawn != nil && len(v.Members) == 0 {
		return nil, v.EtcdErr()
	}
	nodes := make([]string, len(v.Members))
	for i := range v.Members {
		nodes[i] = v.Members[i].Scope.Node
	}
	return nodes, nil
}

// AnyVoter stands in place of a node, and leaves the choice of member to the pool.
const AnyVoter = ""

// Choose returns the link for a call to a node's member or to [AnyVoter], or
// nil. A call to any voter passes over the links that it has tried.
func (v *View) Choose(node string, tried []ID) *LinkView {
	if node == AnyVoter {
		return v.bestVoter(tried)
	}
	return v.Member(node)
}

// NoMember returns why Choose finds no link that serves, or nil if one is worth
// waiting for.
func (v *View) NoMember(node string, tried []ID, breakers Breakers) *Error {
	scope := v.etcdScope
	scope.Node = node
	switch known, refusal := v.MembersKnown(breakers); {
	case refusal != nil:
		return scope.Wrap(refusal)
	case !known:
		return nil
	case v.etcdWithdrawn != nil:
		return scope.Wrap(v.etcdWithdrawn)
	case node == AnyVoter:
		return v.noVoter(tried, breakers)
	case v.Member(node) == nil:
		return unknownNode(scope, len(v.Members) == 0 || v.Members[0].tunnelled)
	default:
		return v.Refusal(v.Member(node), breakers)
	}
}

func (v *View) noVoter(tried []ID, breakers Breakers) *Error {
	var all refusals
	for i := range v.Members {
		l := &v.Members[i]
		if slices.Contains(tried, l.ID) {
			continue
		}
		refusal := v.refusalAsVoter(l, breakers)
		if refusal == nil {
			return nil
		}
		all = append(all, refusal)
	}
	if len(all) == 0 {
		return v.etcdScope.Errorf(remoteerr.Unreachable, "no member is known: the route finds no etcd pod or endpoint")
	}
	return all.merge()
}

func (v *View) refusalAsVoter(l *LinkView, breakers Breakers) *Error {
	switch {
	case l.Serving() && l.Facts.Learner:
		return l.Scope.Errorf(remoteerr.Unreachable, "it is a learner")
	case l.Serving() && v.isStray(l):
		return l.Scope.Errorf(remoteerr.Unreachable, "it belongs to etcd cluster %x, not to %x: if etcd was restored there, call Pool.AcceptEtcd", l.Facts.ClusterID, v.EtcdClusterID)
	default:
		return v.Refusal(l, breakers)
	}
}

// MemberWithID returns the link on which a member has reported an ID. If there
// is none, an error means that no link is still being dialled.
func (v *View) MemberWithID(id uint64, breakers Breakers) (*LinkView, *Error) {
	if l := v.linkTo(id); l != nil {
		return l, nil
	}
	for i := range v.Members {
		if l := &v.Members[i]; !l.Serving() && v.Refusal(l, breakers) == nil {
			return nil, nil
		}
	}
	return nil, v.etcdScope.Errorf(remoteerr.Unreachable, "member %x is on none of the nodes that can be reached", id)
}

// refusals are the failures of several members.
type refusals []*Error

// merge returns one error with the first member's reason and every cause. If
// the API server is behind them all, its cause is given once.
func (r refusals) merge() *Error {
	merged := *r[0]
	merged.Node = ""
	for _, refusal := range r {
		merged.RetryAfter = min(merged.RetryAfter, refusal.RetryAfter)
		if refusal.Target != remoteerr.APIServer {
			merged.Err = r
		}
	}
	return &merged
}

func (r refusals) Error() string {
	causes := make([]string, len(r))
	for i, refusal := range r {
		causes[i] = fmt.Sprintf("%s (%s): %v", refusal.Node, refusal.Reason, refusal.Err)
	}
	return strings.Join(causes, "; ")
}

func (r refusals) Unwrap() []error {
	causes := make([]error, len(r))
	for i, refusal := range r {
		causes[i] = refusal.Err
	}
	return causes
}
