package state

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides which link serves a caller, including which voter serves a call that names no member. If no link
// serves, it decides whether the caller should wait or be refused. Each error that it returns is a new copy, which the
// caller may change.

// Refusal returns why a caller should not wait for a link. It returns nil if the link serves, or if a dial is worth
// waiting for.
func (v *View) Refusal(l *LinkView, now time.Time) *rules.Error {
	if l.Serving() {
		return nil
	}
	if l.withdrawn != nil {
		return l.Scope.Wrap(l.withdrawn)
	}
	if l.BreakerOpen {
		refusal := *l.Err
		refusal.BreakerOpen, refusal.MaybeSent, refusal.RetryAfter = true, false, max(l.retryAt.Sub(now), l.shortestBackoff)
		return &refusal
	}
	if !l.needsAPI {
		return nil
	}
	if outage := v.Refusal(&v.API, now); outage != nil {
		return l.Scope.Wrap(outage)
	}
	return nil
}

// MembersKnown reports whether Members can be relied on. If not, the caller should wait, unless MembersKnown also
// returns an error, which says why waiting is no use. The members count as known only after the route has named them
// and etcd's credentials have been read. Otherwise a cluster with neither members nor credentials would give one error
// or the other, depending on which result came first.
func (v *View) MembersKnown(now time.Time) (bool, *rules.Error) {
	if v.membersKnown {
		return v.etcdRead, nil
	}
	if v.listNeedsAPI {
		outage := v.Refusal(&v.API, now)
		if outage != nil && (v.etcdWithdrawn == nil || !rules.ForbidsDialling(outage)) {
			return false, v.etcdScope.Wrap(outage)
		}
	}
	return false, v.EtcdErr()
}

// Nodes returns the nodes of the members, once those are known.
func (v *View) Nodes() ([]string, *rules.Error) {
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

// Choose returns the link for a call to a node's member or to [AnyVoter], or nil if there is no such link. For
// AnyVoter, it skips the links in tried.
func (v *View) Choose(node string, tried []ID) *LinkView {
	switch {
	case v.tooMany:
		return nil
	case node == AnyVoter:
		return v.bestVoter(tried)
	default:
		return v.Member(node)
	}
}

// NoMember returns why Choose finds no link that serves. It returns nil if the caller should wait, because a link may
// serve soon.
func (v *View) NoMember(node string, tried []ID, now time.Time) *rules.Error {
	scope := v.etcdScope
	scope.Node = node
	switch known, refusal := v.MembersKnown(now); {
	case refusal != nil:
		return scope.Wrap(refusal)
	case !known:
		return nil
	case v.etcdWithdrawn != nil:
		return scope.Wrap(v.etcdWithdrawn)
	case node == AnyVoter:
		return v.noVoter(tried, now)
	case v.Member(node) == nil:
		return unknownNode(scope, len(v.Members) == 0 || v.Members[0].needsAPI, v.byPod)
	default:
		return v.Refusal(v.Member(node), now)
	}
}

func (v *View) noVoter(tried []ID, now time.Time) *rules.Error {
	var all refusals
	for i := range v.Members {
		l := &v.Members[i]
		if slices.Contains(tried, l.ID) {
			continue
		}
		refusal := v.refusalAsVoter(l, now)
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

func (v *View) refusalAsVoter(l *LinkView, now time.Time) *rules.Error {
	switch {
	case l.Serving() && l.Facts.Learner:
		return l.Scope.Errorf(remoteerr.Unreachable, "it is a learner")
	case l.Serving() && v.isStray(l):
		return l.Scope.Errorf(remoteerr.Unreachable, "it belongs to etcd cluster %x, not to %x: if etcd was restored there, call Pool.AcceptEtcd", l.Facts.ClusterID, v.EtcdClusterID)
	default:
		return v.Refusal(l, now)
	}
}

// MemberWithID returns the link whose member has reported this member ID. If there is no such link, it returns an
// error. But while some link may still connect and report the ID, both results are nil, and the caller should wait.
func (v *View) MemberWithID(id uint64, now time.Time) (*LinkView, *rules.Error) {
	if l := v.linkTo(id); l != nil {
		return l, nil
	}
	for i := range v.Members {
		if l := &v.Members[i]; !l.Serving() && v.Refusal(l, now) == nil {
			return nil, nil
		}
	}
	return nil, v.etcdScope.Errorf(remoteerr.Unreachable, "member %x is on none of the nodes that can be reached", id)
}

// refusals are the failures of several members.
type refusals []*rules.Error

// merge returns one error with the first member's reason and every member's cause. If all the members have failed
// because of the API server, the API server's cause is given only once.
func (r refusals) merge() *rules.Error {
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

func (v *View) bestVoter(tried []ID) *LinkView {
	var best *LinkView
	leader, most := v.leader(), 0
	for i := range v.Members {
		l := &v.Members[i]
		if !l.Serving() || l.Facts.Learner || v.isStray(l) || slices.Contains(tried, l.ID) {
			continue
		}
		if merit := v.merit(l, leader); best == nil || merit > most {
			best, most = l, merit
		}
	}
	return best
}

// merit scores a voter, and higher is better. Each quality in the list outweighs all the later ones together.
func (v *View) merit(l *LinkView, leader uint64) (merit int) {
	for _, has := range [...]bool{
		l.Facts.Listing == Listed,
		l.Responsiveness != Overdue && !v.defragments(l),
		!l.Facts.Leaderless,
		l.Responsiveness == Responsive,
		// A follower would have to forward writes to the leader, so a call to the leader saves a hop.
		leader != 0 && l.Facts.ID == leader,
	} {
		merit *= 2
		if has {
			merit++
		}
	}
	return merit
}

// leader returns the leader of the latest term, or 0 if no member has named it.
func (v *View) leader() (leader uint64) {
	var term uint64
	for i := range v.Members {
		switch l := &v.Members[i]; {
		case !l.Serving(), l.Facts.Leaderless, v.isStray(l):
		case l.Facts.Term > term, l.Facts.Term == term && leader == 0:
			term, leader = l.Facts.Term, l.Facts.Leader
		}
	}
	return leader
}

// defragments reports whether a link's member is being defragmented, through
// this link or another.
func (v *View) defragments(l *LinkView) bool {
	for i := range v.Members {
		if other := &v.Members[i]; other.Defragmenting && (other == l || l.Facts.ID != 0 && other.Facts.ID == l.Facts.ID) {
			return true
		}
	}
	return false
}

// linkTo returns a link whose member has reported this member ID, or nil. If there are several such links, it prefers a
// link that serves.
func (v *View) linkTo(id uint64) (found *LinkView) {
	for i := range v.Members {
		if l := &v.Members[i]; l.Facts.ID == id && (found == nil || !found.Serving() && l.Serving()) {
			found = l
		}
	}
	return found
}

// isStray reports whether a member belongs to another etcd cluster than ours.
func (v *View) isStray(l *LinkView) bool {
	return l.Facts.ClusterID != 0 && l.Facts.ClusterID != v.EtcdClusterID
}

// HasLeader reports whether a serving voter last said that it had a leader.
func (v *View) HasLeader() bool {
	best := v.bestVoter(nil)
	return best != nil && !best.Facts.Leaderless
}
