package state

import (
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file keeps what is known of each etcd member.
//
// Dials and probes never ask a member for its status, because etcd 3.5 to 3.7 panic on that request between a member's
// removal and its exit. The requests that they do make show whether a member has a leader, but not which member leads.
// The machine learns who leads only when a caller asks a member for its status.

// member is the part of a link that only an etcd member has.
type member struct {
	endpoint Endpoint
	facts    Facts
	// heardSince is the value that Machine.lastID had when this member first reported in the current history, or 0 if
	// it has not reported. A member reports by giving its member ID in an answer. Until it has, it has no vote on
	// etcd's cluster ID, and checkMember does not compare its revisions.
	heardSince ID
	// awaitedRevision is a revision that an earlier connection of this link saw. The member that the link now leads to
	// must reach it, or else etcd was restored: see checkAwaitedRevision. It is 0 if there is no such revision, or once
	// the member has been seen to reach it.
	awaitedRevision  int64
	defragmentations int
	// podAdvanced is set if the member's pod has started or become ready. It ends the link's next wait for a dial, so it
	// also counts if it comes during a dial that fails. A link that serves has no use for it.
	podAdvanced bool
}

func (m *member) heard() bool { return m.heardSince != 0 }

// Facts are what is known of a member. The zero value means that nothing is known yet.
type Facts struct {
	// ID, ClusterID and Term are 0 if the member has answered only with refusals.
	ID, ClusterID, Term uint64
	// Leader is the ID of the member's leader in Term, or 0 if that is not known.
	Leader uint64
	// Leaderless is set if the member has said that it has no leader.
	Leaderless bool
	Learner    bool
	Listing    Listing
}

// Listing is what etcd's member lists say of a member.
type Listing int

const (
	// Listed means that no list has shown the member to be gone.
	Listed Listing = iota
	// Unlisted means that the latest confirmed list lacks the member.
	Unlisted
	// Removed means that a caller has removed the member. If a later list still has the member, that list was already
	// in flight during the removal, so the member stays Removed.
	Removed
)

// With returns f updated with a member's answer, which may leave some facts out.
func (f Facts) With(said Facts) Facts {
	if said.ID == 0 {
		said.ID, said.ClusterID, said.Term = f.ID, f.ClusterID, f.Term
	}
	if said.ID != f.ID || said.ClusterID != f.ClusterID {
		return said
	}
	if said.Leader == 0 && !said.Leaderless && said.Term == f.Term {
		// A term has only one leader, so the leader that is known for this term still holds.
		said.Leader = f.Leader
	}
	said.Listing = max(said.Listing, f.Listing)
	return said
}

// after returns f updated with what a member list says of the member.
func (f Facts) after(list MembersListed) Facts {
	if f.ID == 0 || f.ClusterID != list.ClusterID {
		return f
	}
	// A voter never becomes a learner, so even an old list proves a promotion.
	voter := slices.Contains(list.Voters, f.ID)
	f.Learner = f.Learner && !voter
	switch {
	case f.ID == list.Removed:
		f.Listing = Removed
	case !list.Confirmed, f.Listing == Removed:
	case list.has(f.ID):
		f.Listing = Listed
	default:
		f.Listing = Unlisted
	}
	return f
}

// IsNews reports whether a member list changes what is known of any member.
func (v *View) IsNews(list MembersListed) bool {
	for i := range v.Members {
		if facts := v.Members[i].Facts; facts.after(list) != facts {
			return true
		}
	}
	return v.lists.isNews(list)
}

// MemberStatus is a member's answer to a dial or a probe.
type MemberStatus struct {
	Facts
	// Revision is 0 if the member has not reported a revision.
	Revision int64
	// Confirmed is set if the member first caught up with a quorum, so that
	// Revision is that of the whole cluster.
	Confirmed bool
	// List is the member's own copy of the member list, if the route follows that list and the member has sent it.
	List *MembersListed
}

// learn records what a member says of itself.
func (m *Machine) learn(l *link, said Facts) {
	if said.ID != 0 && (!l.member.heard() || said.ID != l.member.facts.ID) {
		l.member.heardSince = m.lastID
	}
	l.member.facts = l.member.facts.With(said)
}

// learnStatus records the answer to a dial or a probe.
func (m *Machine) learnStatus(l *link, status MemberStatus) {
	m.checkAwaitedRevision(l, status)
	m.learn(l, status.Facts)
}

func (m *Machine) onMemberReported(l *link, e MemberReported) {
	m.learn(l, e.Facts)
	if p := &l.phase.(*serving).probes; p.responsiveness == Overdue {
		p.responsiveness = Suspected
	}
}

// onMemberRefused records that a member is a learner or has no leader, if its refusal of a call shows that. It then
// asks for a probe, to bring the member's other facts up to date.
func (m *Machine) onMemberRefused(l *link, e MemberRefused) {
	switch e.Answer {
	case rules.IsLearner:
		l.member.facts.Learner = true
	case rules.HasNoLeader:
		l.member.facts.Leader, l.member.facts.Leaderless = 0, true
	default:
		return
	}
	l.phase.(*serving).probes.suspect(nobody)
}

func (m *Machine) onMembersListed(e MembersListed) {
	m.hearFromCaller(e)
	stackLeaves := false
	for _, l := range m.etcd.members {
		before := l.member.facts
		l.member.facts = before.after(e)
		stackLeaves = stackLeaves || l.tunnelled() && before.Listing == Listed && l.member.facts.Listing != Listed
	}
	if stackLeaves {
		m.leaveRemovedServer()
	}
}

// leaveRemovedServer is called when a member in a pod has left etcd. On a stacked control plane, the API server beside
// it can serve no more, and its machine is about to be switched off. Tunnels through that server work until then, and
// would go silent together. Nothing shows which those are, so all are replaced. The server cannot open a new tunnel.
func (m *Machine) leaveRemovedServer() {
	m.moveTunnels()
	if s, ok := m.api.link.phase.(*serving); ok {
		s.probes.suspect(nobody)
	}
}

func (m *Machine) onRolesChanged() {
	for _, l := range m.etcd.members {
		if s, ok := l.phase.(*serving); ok {
			s.probes.suspect(nobody)
		}
	}
}

func (m *Machine) onDefragmenting(e Defragmenting) {
	switch l := m.link(e.Link); {
	case l == nil:
	case e.Ended:
		l.member.defragmentations--
	default:
		l.member.defragmentations++
	}
}
