package etcdadmin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// judgement is a report in the making. Nothing in it does I/O or reads a clock.
type judgement struct {
	*findings
	Report
	split bool
	// on[i] is the node of Members[i], or nil.
	on []*nodeFindings
	// leadsTo maps a node to its member, if it has one. Several nodes may lead to the same member.
	leadsTo map[*nodeFindings]*Member
}

// judge turns findings into a report, and says whether the findings had a member list. named
// is the rule from WithNaming, or nil for the default.
func judge(f *findings, named func(member, node string) bool) (Report, bool) {
	j := judgement{findings: f, Report: Report{ClusterID: f.clusterID, Naming: named}, split: f.isSplit()}
	list := j.chooseList()
	if list == nil {
		j.describeNodes()
		return j.Report, false
	}
	j.Linearizable = list == f.confirmed() && f.isExpected() && !j.split
	j.listMembers(list)
	j.place()
	j.findLeader()
	j.listAlarms()

	healthy := 0
	for i := range j.Members {
		m := &j.Members[i]
		m.describe(j.on[i])
		m.Health, m.Cause = j.health(m, j.on[i])
		if m.isHealthyVoter() {
			healthy++
		}
		if m.Health == Healthy {
			j.Revision = max(j.Revision, m.Revision)
		}
	}
	j.findVersions()
	j.FaultTolerance = max(0, healthy-j.majority())
	j.findDisagreements(list)
	return j.Report, true
}

// chooseList returns the confirmed list, or else the copy of the member that has applied the
// most. After a split it returns a list with the members of both sides.
func (j *judgement) chooseList() *clientv3.MemberListResponse {
	if j.split {
		return j.allLists()
	}
	if confirmed := j.confirmed(); confirmed != nil {
		return confirmed
	}
	var best *clientv3.MemberListResponse
	var most uint64
	for i := range j.nodes {
		n := &j.nodes[i]
		if applied := (*pb.StatusResponse)(n.status).GetRaftAppliedIndex(); n.lists(j.ClusterID) && (best == nil || applied > most) {
			best, most = n.list, applied
		}
	}
	return best
}

func (j *judgement) allLists() *clientv3.MemberListResponse {
	all := &clientv3.MemberListResponse{}
	for i := range j.nodes {
		if n := &j.nodes[i]; n.lists(j.ClusterID) {
			for _, m := range n.list.Members {
				if !hasMember(all, m.GetID()) {
					all.Members = append(all.Members, m)
				}
			}
		}
	}
	return all
}

// describeNodes fills Members with one entry for each node. It is used when no node has given a member list.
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

// countVoters counts the voters whose node, which may be nil, passes a test.
func (j *judgement) countVoters(test func(*nodeFindings) bool) int {
	count := 0
	for i, n := range j.on {
		if !j.Members[i].Learner && test(n) {
			count++
		}
	}
	return count
}

func (j *judgement) majority() int {
	return j.countVoters(func(*nodeFindings) bool { return true })/2 + 1
}

// findLeader sets Quorum if a voter has served a linearizable list and there is no split. Only
// then does it set Leader, to the leader of the latest term. It is not enough that most members
// name the same leader, because a member whose disk has stalled goes on naming its last leader.
func (j *judgement) findLeader() {
	j.Quorum = j.confirmed() != nil && !j.split
	var term uint64
	for _, n := range j.on {
		if j.Quorum && n != nil && n.in(j.ClusterID) && n.status.Leader != 0 && n.status.RaftTerm >= term {
			j.Leader, term = n.status.Leader, n.status.RaftTerm
		}
	}
}

// newestStatus returns the status that has applied the most, of those that pass a test, or nil.
func (j *judgement) newestStatus(passes func(*clientv3.StatusResponse) bool) (newest *clientv3.StatusResponse) {
	for _, n := range j.on {
		if n != nil && n.in(j.ClusterID) && passes(n.status) && (newest == nil || n.status.RaftAppliedIndex > newest.RaftAppliedIndex) {
			newest = n.status
		}
	}
	return newest
}

func (j *judgement) findVersions() {
	newest := j.newestStatus(func(s *clientv3.StatusResponse) bool { return s.DowngradeInfo != nil })
	if newest != nil && newest.DowngradeInfo.GetEnabled() {
		j.DowngradeTo = minorOf(newest.DowngradeInfo.GetTargetVersion()).String()
	}
	j.ClusterVersion = clusterVersionOf(j.Members, j.DowngradeTo)
}

// listAlarms takes the alarms from the member that has applied the most. Alarms
// are raised and disarmed through the log, so that member has the newest set.
func (j *judgement) listAlarms() {
	newest := j.newestStatus(func(*clientv3.StatusResponse) bool { return true })
	if newest == nil {
		return
	}
	j.Alarms, _ = alarmsIn(newest) // whyNotWorking reports this error, so the member will not be Healthy.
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
	m.Node, m.ByTunnel, m.CertificateIssuer, m.CertificateExpiry = n.name, n.byTunnel, n.issuer, n.expiry
	if s := n.status; s != nil {
		m.Answered, m.Version, m.Leader, m.Latency = true, s.Version, s.Leader, n.latency
		m.StorageVersion, m.Revision = s.StorageVersion, s.Header.GetRevision()
		m.DBSize, m.DBSizeInUse, m.DBSizeQuota = s.DbSize, s.DbSizeInUse, s.DbSizeQuota
		if m.DBSizeQuota == 0 && hidesDefaultQuota.include(m.Version) {
			m.DBSizeQuota = defaultQuota
		}
		m.RaftTerm, m.RaftIndex, m.RaftAppliedIndex = s.RaftTerm, s.RaftIndex, s.RaftAppliedIndex
	}
}

func (j *judgement) foreign(n *nodeFindings) string {
	return fmt.Sprintf("the etcd on node %s belongs to cluster %x, not to %x", n.name, n.status.Header.GetClusterId(), j.ClusterID)
}

func (j *judgement) findDisagreements(list *clientv3.MemberListResponse) {
	add := func(kind DisagreementKind, node string, id uint64, message string) {
		j.Disagreements = append(j.Disagreements, Disagreement{Kind: kind, Node: node, MemberID: id, Message: message})
	}
	if j.split {
		add(ClusterSplit, "", 0, "the members have split into clusters with the same ID, as after --force-new-cluster: "+j.sides())
	}
	if j.isReplaced() {
		add(ClusterReplaced, "", 0, fmt.Sprintf("etcd cluster %x answers and the known one, %x, does not: etcd was restored or replaced, or the route leads to another", j.ClusterID, j.expectedID))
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
		} else if !j.split && n.lists(j.ClusterID) && !sameMembers(n.list.Members, list.Members) {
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

// sides describes the sides of a split for a message. It groups the nodes' names by the member list that they gave.
func (j *judgement) sides() string {
	var sides []string
	for i := range j.nodes {
		var nodes []string
		for k := range j.nodes {
			if a, b := &j.nodes[i], &j.nodes[k]; a.lists(j.ClusterID) && b.lists(j.ClusterID) && sameMembers(a.list.Members, b.list.Members) {
				nodes = append(nodes, b.name)
			}
		}
		if side := strings.Join(nodes, ", "); side != "" && !slices.Contains(sides, side) {
			sides = append(sides, side)
		}
	}
	return "one on " + strings.Join(sides, "; one on ")
}

// The functions below find out which member each node leads to. Members are told apart by ID, because several
// nodes may lead to the same member: for example, one found through its pod and one named by its address.

// place decides which node each member is on, and fills j.on and j.leadsTo. It matches first by
// the member ID that a node reports now or has last reported, then by name, and then by address.
func (j *judgement) place() {
	j.on, j.leadsTo = make([]*nodeFindings, len(j.Members)), map[*nodeFindings]*Member{}
	for i := range j.Members {
		for k := range j.nodes {
			if n := &j.nodes[k]; n.id == j.Members[i].ID {
				j.put(i, n)
			}
		}
	}
	j.placeByName()

	// A silent node may be a second way to a member that has been placed already.
	for k := range j.nodes {
		n := &j.nodes[k]
		if j.leadsTo[n] != nil || n.status != nil || n.leftOut() {
			continue
		}
		var candidates []int
		for i := range j.Members {
			if m := &j.Members[i]; j.on[i] != nil && j.isNamedAfter(*m, n.name) || m.hasAddress(n.name) {
				candidates = append(candidates, i)
			}
		}
		if len(candidates) == 1 {
			j.put(candidates[0], n)
		}
	}

	// A node that refuses connections cannot lead to a member that answers on another node.
	for i, best := range j.on {
		for n, m := range j.leadsTo {
			if m == &j.Members[i] && refused(n.statusErr) && best.in(j.ClusterID) {
				delete(j.leadsTo, n)
			}
		}
	}
}

// placeByName places the members that have no node yet. It skips nodes that
// answer for this cluster, since they have reported their member's ID. A node
// that answers for another cluster still gets the member that is named after it.
func (j *judgement) placeByName() {
	type match struct {
		member int
		node   *nodeFindings
	}
	var matches []match
	for i := range j.Members {
		if j.on[i] != nil || j.Members[i].Name == "" {
			continue
		}
		for k := range j.nodes {
			if n := &j.nodes[k]; !n.in(j.ClusterID) && !n.leftOut() && j.leadsTo[n] == nil && j.isNamedAfter(j.Members[i], n.name) {
				matches = append(matches, match{i, n})
			}
		}
	}
	for _, m := range matches {
		if !slices.ContainsFunc(matches, func(rival match) bool { return rival != m && (rival.member == m.member || rival.node == m.node) }) {
			j.put(m.member, m.node)
		}
	}
}

// put records that a node leads to a member. If several do, the member is
// placed on the node with the most evidence. A tie goes to the node that the
// member is named after, or else to the node that is the member's own address.
func (j *judgement) put(member int, n *nodeFindings) {
	m, rival := &j.Members[member], j.on[member]
	j.leadsTo[n] = m
	isItsOwn := j.isNamedAfter(*m, n.name) || m.hasAddress(n.name) && (rival == nil || !j.isNamedAfter(*m, rival.name))
	if rival == nil || j.evidence(n) > j.evidence(rival) || j.evidence(n) == j.evidence(rival) && isItsOwn {
		j.on[member] = n
	}
}

// evidence ranks a node by how much its answer tells about its member. A higher rank tells more.
func (j *judgement) evidence(n *nodeFindings) int {
	switch {
	case n.in(j.ClusterID):
		return 2
	case n.status != nil, refused(n.statusErr):
		return 1
	default:
		return 0
	}
}

// hasAddress reports whether one of the member's client URLs is at "host:port".
func (m *Member) hasAddress(address string) bool {
	return slices.ContainsFunc(m.ClientURLs, func(url string) bool { return url == "https://"+address || url == "http://"+address })
}
