package etcdadmin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/vote"
)

var (
	errNeverStarted = errors.New("the member was added and has never started: start it or remove it")
	errNoNode       = errors.New("the member is on none of the known nodes, so it cannot be asked")
	errNoLeader     = errors.New("the member has no leader")
	errNoQuorum     = errors.New("too few voters follow the member's leader to make a quorum")
	errUnconfirmed  = errors.New("the member has a leader, but too few voters answered to confirm it")
	errNoList       = errors.New("the member answered, but there is no member list to judge it by")
	errCorrupt      = errors.New("the member has a CORRUPT alarm")
)

// judgement is a report in the making. Nothing in it does I/O or reads a clock.
type judgement struct {
	*findings
	Report
	// on holds, for each of Members, its node or nil.
	on []*nodeFindings
	// leadsTo holds the member of each node that has one. Several may have the same.
	leadsTo map[*nodeFindings]*Member
}

// judge turns findings into a report, and says whether they had a member list.
func judge(f *findings, named func(member, node string) bool) (Report, bool) {
	j := judgement{findings: f, Report: Report{ClusterID: f.clusterID()}}
	list := j.chooseList()
	if list == nil {
		j.describeNodes()
		return j.Report, false
	}
	j.Linearizable = list == f.confirmed
	j.listMembers(list)
	j.place(named)
	j.findLeader()
	j.listAlarms()

	healthy := 0
	for i := range j.Members {
		m := &j.Members[i]
		m.describe(j.on[i])
		m.Health, m.Cause = j.health(m, j.on[i])
		if m.Health == Healthy && !m.Learner {
			healthy++
		}
	}
	j.FaultTolerance = max(0, healthy-j.majority())
	j.findDisagreements(list)
	return j.Report, true
}

// clusterID returns the ID that most members report in their status. A tie goes
// to the cluster that the pool sends calls to, and then to the first node's. If no
// node has given its status, the ID comes from a member list.
func (f *findings) clusterID() uint64 {
	var served uint64
	if f.confirmed != nil {
		served = f.confirmed.Header.GetClusterId()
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
	return cmp.Or(vote.Count(served, reported).Winner, listed)
}

// sameAnswerer reports whether one member has given the status of both nodes.
func (n *nodeFindings) sameAnswerer(other nodeFindings) bool {
	return n.id != 0 && n.id == other.id && other.in(n.status.Header.GetClusterId())
}

func (j *judgement) ours(list *clientv3.MemberListResponse) bool {
	return list != nil && list.Header.GetClusterId() == j.ClusterID && len(list.Members) > 0
}

// chooseList returns the confirmed list, or else the copy of the member that
// has applied the most.
func (j *judgement) chooseList() *clientv3.MemberListResponse {
	if j.ours(j.confirmed) {
		return j.confirmed
	}
	var best *clientv3.MemberListResponse
	var most uint64
	for i := range j.nodes {
		n := &j.nodes[i]
		if applied := (*pb.StatusResponse)(n.status).GetRaftAppliedIndex(); j.ours(n.list) && (best == nil || applied > most) {
			best, most = n.list, applied
		}
	}
	return best
}

// describeNodes stands in for the members when nobody has listed them.
func (j *judgement) describeNodes() {
	for i := range j.nodes {
		n := &j.nodes[i]
		m := Member{ID: n.id, Learner: n.status != nil && n.status.IsLearner, Cause: cmp.Or(n.statusErr, errNoList)}
		m.describe(n)
		if refused(n.statusErr) {
			m.Health = Unhealthy
		}
		j.Members = append(j.Members, m)
	}
}

func (j *judgement) listMembers(list *clientv3.MemberListResponse) {
	j.Members = make([]Member, len(list.Members))
	for i, m := range list.Members {
		j.Members[i] = Member{ID: m.GetID(), Name: m.GetName(), PeerURLs: m.GetPeerURLs(), ClientURLs: m.GetClientURLs(), Learner: m.GetIsLearner()}
	}
	slices.SortFunc(j.Members, func(a, b Member) int {
		if (a.Name == "") != (b.Name == "") {
			return cmp.Compare(b.Name, a.Name)
		}
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	})
}

// voters counts the voters whose node, which may be nil, passes a test.
func (j *judgement) voters(test func(*nodeFindings) bool) int {
	count := 0
	for i, n := range j.on {
		if !j.Members[i].Learner && test(n) {
			count++
		}
	}
	return count
}

func (j *judgement) majority() int { return j.voters(func(*nodeFindings) bool { return true })/2 + 1 }

func (j *judgement) follows(n *nodeFindings, leader uint64) bool {
	return n != nil && n.in(j.ClusterID) && n.status.Leader == leader
}

// findLeader takes the leader that a majority names. If too few answered for
// that and a quorum is proven all the same, it takes the latest term's.
func (j *judgement) findLeader() {
	j.Quorum = j.Linearizable
	var term uint64
	for _, n := range j.on {
		if n == nil || !n.in(j.ClusterID) || n.status.Leader == 0 {
			continue
		}
		leader := n.status.Leader
		if j.voters(func(other *nodeFindings) bool { return j.follows(other, leader) }) >= j.majority() {
			j.Leader, j.Quorum = leader, true
			return
		}
		if j.Linearizable && n.status.RaftTerm >= term {
			j.Leader, term = leader, n.status.RaftTerm
		}
	}
}

func (j *judgement) listAlarms() {
	if j.alarms == nil {
		return
	}
	for _, a := range j.alarms.Alarms {
		j.Alarms = append(j.Alarms, Alarm{MemberID: a.GetMemberID(), Type: AlarmType(a.GetAlarm().String())})
	}
	slices.SortFunc(j.Alarms, func(a, b Alarm) int { return cmp.Or(cmp.Compare(a.MemberID, b.MemberID), cmp.Compare(a.Type, b.Type)) })
	for _, a := range j.Alarms {
		for i := range j.Members {
			if m := &j.Members[i]; (a.MemberID == m.ID || a.MemberID == 0) && !slices.Contains(m.Alarms, a.Type) {
				m.Alarms = append(m.Alarms, a.Type)
			}
		}
	}
}

// describe copies in what the member's node, which may be nil, has said.
func (m *Member) describe(n *nodeFindings) {
	if n == nil {
		return
	}
	m.Node = n.name
	if s := n.status; s != nil {
		m.Answered, m.Version, m.Leader, m.Latency = true, s.Version, s.Leader, n.latency
		m.DBSize, m.DBSizeInUse, m.DBSizeQuota = s.DbSize, s.DbSizeInUse, s.DbSizeQuota
		m.RaftTerm, m.RaftIndex, m.RaftAppliedIndex = s.RaftTerm, s.RaftIndex, s.RaftAppliedIndex
	}
}

func (j *judgement) health(m *Member, n *nodeFindings) (Health, error) {
	switch {
	case slices.Contains(m.Alarms, AlarmCorrupt):
		return Unhealthy, errCorrupt
	case m.Name == "" && !m.Answered:
		return Unhealthy, errNeverStarted
	case n == nil:
		return Unknown, errNoNode
	case refused(n.statusErr):
		return Unhealthy, n.statusErr
	case !m.Answered:
		return Unknown, n.statusErr
	case !n.in(j.ClusterID):
		return Unhealthy, errors.New(j.foreign(n))
	case m.Leader == 0:
		return Unhealthy, errNoLeader
	case j.Leader == 0 && j.mayLead(m.Leader):
		return Unknown, errUnconfirmed
	case j.Leader == 0:
		return Unhealthy, errNoQuorum
	case m.Leader != j.Leader:
		return Unhealthy, fmt.Errorf("the member follows %x, and the majority follows %x", m.Leader, j.Leader)
	case n.alarmed() && j.alarms == nil:
		return Unknown, fmt.Errorf("the member reports an alarm, and the alarms could not be listed: %w", cmp.Or(j.alarmsErr, errNoQuorum))
	default:
		return Healthy, nil
	}
}

// mayLead reports whether a leader has a majority if all the voters that could
// not be asked follow it.
func (j *judgement) mayLead(leader uint64) bool {
	return j.voters(func(n *nodeFindings) bool {
		return n == nil || n.status == nil && !refused(n.statusErr) || j.follows(n, leader)
	}) >= j.majority()
}

func (j *judgement) foreign(n *nodeFindings) string {
	return fmt.Sprintf("the etcd on node %s belongs to cluster %x, not to %x", n.name, n.status.Header.GetClusterId(), j.ClusterID)
}

func (j *judgement) findDisagreements(list *clientv3.MemberListResponse) {
	add := func(kind DisagreementKind, node string, id uint64, message string) {
		j.Disagreements = append(j.Disagreements, Disagreement{Kind: kind, Node: node, MemberID: id, Message: message})
	}
	for i := range j.nodes {
		n := &j.nodes[i]
		var id uint64
		if m := j.leadsTo[n]; m != nil {
			id = m.ID
		} else {
			add(NodeWithoutMember, n.name, 0, fmt.Sprintf("no etcd member is known to be on node %s", n.name))
		}
		if n.status != nil && !n.in(j.ClusterID) {
			add(ClusterIDMismatch, n.name, id, j.foreign(n))
		} else if j.ours(n.list) && !sameMembers(n.list.Members, list.Members) {
			add(MemberListMismatch, n.name, id, fmt.Sprintf("the etcd on node %s has a different member list", n.name))
		}
	}
	for i := range j.Members {
		switch m := &j.Members[i]; {
		case m.Name == "" && !m.Answered:
			add(MemberNeverStarted, m.Node, m.ID, fmt.Sprintf("etcd member %x was added and has never started", m.ID))
		case m.Node == "":
			add(MemberWithoutNode, "", m.ID, fmt.Sprintf("etcd member %s (%x) is on no known node", m.label(), m.ID))
		}
	}
	slices.SortFunc(j.Disagreements, func(a, b Disagreement) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Node, b.Node), cmp.Compare(a.MemberID, b.MemberID))
	})
}

func sameMembers(these, those []*pb.Member) bool {
	for _, a := range these {
		if !slices.ContainsFunc(those, func(b *pb.Member) bool { return a.GetID() == b.GetID() && a.GetIsLearner() == b.GetIsLearner() }) {
			return false
		}
	}
	return len(these) == len(those)
}
