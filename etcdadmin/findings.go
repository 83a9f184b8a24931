package etcdadmin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// findings are all that an inspection gathered. A nil response means that none came.
type findings struct {
	nodes []nodeFindings // sorted
	// anyVoterErr is why the pool has no voter to send a call to.
	anyVoterErr error
	// mustReadFirst is set if the pass found out too late that some member cannot serve a linearizable
	// list (see listsLocally). The pass's lists then do not show that any member is current, so
	// Inspect must make another pass, in which a linearizable read comes before each list.
	mustReadFirst bool
	// expectedID is the ID of the etcd that the pool believes to be the
	// cluster's, or 0. clusterID is the ID of the etcd that the report describes.
	expectedID, clusterID uint64
	// accepted is set if the user has chosen expectedID with Pool.AcceptEtcd.
	accepted bool
	// stillDialling is the connection error of a node that the pool did not connect in time for the pass, or nil.
	stillDialling error
}

type nodeFindings struct {
	name string
	// connected measures from when the pool gave a client for the node. It is nil if the pool gave none.
	connected *task.Stopwatch
	status    *clientv3.StatusResponse
	statusErr error
	latency   time.Duration
	// read is the answer to the request for a linearizable member list. list is the
	// same answer if there was one, and otherwise the member's local copy of the list.
	read, list       *clientv3.MemberListResponse
	readErr, listErr error
	// current is set if list is linearizable. That shows that a quorum has
	// confirmed the leader's log, and that the member has applied all of it.
	current bool
	// id is the member ID that the node reports now, or else the ID that it last reported, or 0.
	id       uint64
	byTunnel bool
	// issuer and expiry describe the member's serving certificate.
	issuer string
	expiry time.Time
}

// in reports whether the node gave its status, and that status has the given cluster ID.
func (n *nodeFindings) in(cluster uint64) bool {
	return n.status != nil && n.status.Header.GetClusterId() == cluster
}

// lists reports whether the node gave a member list that is not empty and has the given cluster ID.
func (n *nodeFindings) lists(cluster uint64) bool {
	return n.list != nil && n.list.Header.GetClusterId() == cluster && len(n.list.Members) > 0
}

// leftOut reports whether the pool did not ask the node's member for its status, because the
// member is missing from the newest member list that the pool knows (see hint.SkipUnlisted).
func (n *nodeFindings) leftOut() bool { return errors.Is(n.statusErr, hint.ErrUnlisted) }

// confirmed returns a linearizable list, the leader's if there is a choice, or nil.
func (f *findings) confirmed() (list *clientv3.MemberListResponse) {
	for i := range f.nodes {
		if n := &f.nodes[i]; n.current && n.lists(f.clusterID) && (list == nil || n.status != nil && n.status.Leader == n.id) {
			list = n.list
		}
	}
	return list
}

// wronglyLeftOut returns the nodes that the pool may skip as unlisted although their member has not
// been removed. Such a member is in the confirmed list or, after a split, in its own side's list.
func (f *findings) wronglyLeftOut() (nodes []string) {
	confirmed, split := f.confirmed(), f.isSplit()
	for i := range f.nodes {
		if n := &f.nodes[i]; n.leftOut() && hasMember(confirmed, n.id) || split && hasMember(n.list, n.id) {
			nodes = append(nodes, n.name)
		}
	}
	return nodes
}

func hasMember(list *clientv3.MemberListResponse, id uint64) bool {
	return list != nil && slices.ContainsFunc(list.Members, func(m *pb.Member) bool { return m.GetID() == id })
}

// commonClusterID returns the cluster ID that most members report in their
// status. But if the user has accepted an etcd and any member answers for it,
// that etcd's ID wins. A tie goes to the expected cluster, and then to the first
// node's. If no node has given its status, the ID comes from a member list.
func (f *findings) commonClusterID() uint64 {
	if f.accepted && f.expectedAnswers() {
		return f.expectedID
	}
	var reported []uint64
	var listed uint64
	for i := range f.nodes {
		if n := &f.nodes[i]; n.status != nil && !slices.ContainsFunc(f.nodes[:i], n.sameAnswerer) {
			reported = append(reported, n.status.Header.GetClusterId())
		} else if n.list != nil {
			listed = cmp.Or(listed, n.list.Header.GetClusterId())
		}
	}
	if len(reported) == 0 {
		return listed
	}
	return rules.CountVotes(f.expectedID, reported).Winner
}

// sameAnswerer reports whether the statuses of both nodes came from the same member.
func (n *nodeFindings) sameAnswerer(other nodeFindings) bool {
	return n.id != 0 && n.id == other.id && other.in(n.status.Header.GetClusterId())
}

func (f *findings) isExpected() bool { return f.expectedID == 0 || f.expectedID == f.clusterID }

// isReplaced reports whether another etcd answers, and the expected one does not.
func (f *findings) isReplaced() bool { return !f.isExpected() && !f.expectedAnswers() }

func (f *findings) expectedAnswers() bool {
	return slices.ContainsFunc(f.nodes, func(n nodeFindings) bool { return n.in(f.expectedID) || n.lists(f.expectedID) })
}

// isSplit reports whether members with one cluster ID form two clusters, as after
// --force-new-cluster on one of them.
func (f *findings) isSplit() bool {
	for i := range f.nodes {
		for k := range i {
			a, b := &f.nodes[i], &f.nodes[k]
			if a.lists(f.clusterID) && b.lists(f.clusterID) && !sameMembers(a.list.Members, b.list.Members) &&
				!followTheSameLeader(a, b) && f.hasOwnQuorum(a) && f.hasOwnQuorum(b) {
				return true
			}
		}
	}
	return false
}

// followTheSameLeader reports whether two members name the same leader in the same term.
// If their lists differ, one of them is merely further through a change of membership.
func followTheSameLeader(a, b *nodeFindings) bool {
	return a.status != nil && b.status != nil && a.status.Leader != 0 && a.status.Leader == b.status.Leader && a.status.RaftTerm == b.status.RaftTerm
}

// hasOwnQuorum reports whether n's member belongs to a group that could act as a cluster by itself. Either
// the member has served a linearizable list, or a majority of the voters in its list have answered with that
// same list. A member that was cut off and then removed also has a list that differs, but it has no quorum.
func (f *findings) hasOwnQuorum(n *nodeFindings) bool {
	voters, agreeing := 0, 0
	for _, m := range n.list.Members {
		if m.GetIsLearner() {
			continue
		}
		voters++
		if slices.ContainsFunc(f.nodes, func(other nodeFindings) bool {
			return other.lists(f.clusterID) && other.list.Header.GetMemberId() == m.GetID() && sameMembers(other.list.Members, n.list.Members)
		}) {
			agreeing++
		}
	}
	return n.current || agreeing > voters/2
}

func sameMembers(these, those []*pb.Member) bool {
	for _, a := range these {
		if !slices.ContainsFunc(those, func(b *pb.Member) bool { return a.GetID() == b.GetID() && a.GetIsLearner() == b.GetIsLearner() }) {
			return false
		}
	}
	return len(these) == len(those)
}

// committed returns how far the log is known to be committed, or 0 without a quorum.
func (f *findings) committed() (index uint64) {
	for i := range f.nodes {
		if n := &f.nodes[i]; n.current && n.in(f.clusterID) {
			index = max(index, n.status.RaftIndex)
		}
	}
	return index
}

// whyNoList explains why no member list came. It prefers anyVoterErr, which includes the cause for every voter.
func (f *findings) whyNoList(key types.NamespacedName) error {
	causes := []error{f.anyVoterErr}
	for i := range f.nodes {
		causes = append(causes, f.nodes[i].listErr)
	}
	for _, cause := range causes {
		if errors.Is(cause, remoteerr.ErrConnection) {
			return cause
		}
	}
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf("cluster %s: listing the etcd members: %w", key, err)
	}
	if slices.ContainsFunc(f.nodes, func(n nodeFindings) bool { return n.lists(0) }) {
		return fmt.Errorf("cluster %s: listing the etcd members: %w", key, hint.ErrProxyList)
	}
	return fmt.Errorf("cluster %s: listing the etcd members: the only lists came from another etcd cluster; check the endpoints", key)
}

// refused reports whether err shows that a member's host was reached and etcd
// does not listen there.
func refused(err error) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Target == remoteerr.Etcd && failure.Reason == remoteerr.Refused
}
