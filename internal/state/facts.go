package state

import "slices"

// This file keeps what is known of each etcd member.

// member is the part of a link that only an etcd member has.
type member struct {
	endpoint Endpoint
	facts    Facts
	// heardSince is the latest ID from before this member first reported in the
	// current history, or 0 if it has not. Only then does it have a vote, and a
	// revision to compare with.
	heardSince       ID
	defragmentations int
}

func (m *member) heard() bool { return m.heardSince != 0 }

// Facts are what a member last said of itself. The zero value means nothing yet.
type Facts struct {
	ID, ClusterID, Leader uint64
	Learner               bool
}

// MemberStatus is a member's answer to a dial or a probe.
type MemberStatus struct {
	Facts
	Revision int64
}

// learn records what a member says of itself.
func (m *Machine) learn(l *link, facts Facts) {
	if !l.member.heard() || facts.ID != l.member.facts.ID {
		l.member.heardSince = m.lastID
	}
	l.member.facts = facts
}

func (m *Machine) onMemberReported(l *link, e MemberReported) {
	m.learn(l, e.Facts)
	if p := &l.phase.(*serving).probes; p.standing == Overdue {
		p.standing = Suspected
	}
}

// onMemberRefused records what a refusal shows, until a probe says more.
func (m *Machine) onMemberRefused(l *link, e MemberRefused) {
	switch e.Answer {
	case IsLearner:
		l.member.facts.Learner = true
	case HasNoLeader:
		l.member.facts.Leader = 0
	default:
		return
	}
	l.phase.(*serving).probes.suspect(nobody)
}

// onMemberRemoved steers calls away from the member that is leaving. It asks
// for no probe: etcd 3.5 to 3.7 panic on a status request between a member's
// removal and its exit. A routine probe can still fall in that window.
func (m *Machine) onMemberRemoved(e MemberRemoved) {
	for _, l := range m.etcd.members {
		if !slices.Contains(e.Remaining, l.member.facts.ID) {
			l.member.facts.Leader = 0
		}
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
