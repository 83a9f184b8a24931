package state

import (
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/vote"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file is identity.go for etcd: it decides when etcd has been replaced or restored.

// checkMember notices a restore by a revision that has gone backwards. One
// member's never does otherwise. But an address can lead to several, as a
// Service's does, and another member may only lag: then the revision is awaited.
func (m *Machine) checkMember(l *link, c *connection) {
	m.etcd.proven = c.credentials.(EtcdCredentials).TLS
	known, before, status := l.member, c.proof.RevisionBefore, c.proof.Member
	known.facts.Listing = min(known.facts.Listing, Unlisted) // A restore can bring a removed member back.

	switch {
	case !known.heard() || c.id <= known.heardSince: // before may be of another history.
	case status != nil && status.ID == known.facts.ID && status.Revision != 0 && status.Revision < before:
		m.onEtcdRestored(status.ClusterID)
	case known.facts.ClusterID == m.etcd.clusterID:
		known.awaitedRevision = max(known.awaitedRevision, before)
	}
	if status == nil {
		return
	}
	if status.ID == 0 && status.Learner {
		// Under etcd's authentication a learner may give no ID. It may well be
		// the successor of the member that was here.
		known.facts, known.heardSince = Facts{}, 0
	}
	m.learnStatus(l, *status)
}

// checkAwaitedRevision settles whether a member lags or etcd was restored. Only
// a restore leaves a quorum behind a revision that has been seen.
func (m *Machine) checkAwaitedRevision(l *link, status MemberStatus) {
	switch {
	case status.ClusterID != m.etcd.clusterID: // Another cluster is a matter for the vote.
	case status.Revision >= l.member.awaitedRevision:
		l.member.awaitedRevision = 0
	case status.Confirmed:
		m.onEtcdRestored(status.ClusterID)
	}
}

func (m *Machine) onEtcdRestored(clusterID uint64) {
	for _, l := range m.etcd.members {
		l.member.heardSince = 0
		// Terms start again, and the snapshot has its own members.
		l.member.facts.Term, l.member.facts.Leader, l.member.facts.Listing = 0, 0, Listed
	}
	m.endEtcdHistory(clusterID)
}

// countVotes adopts the first etcd cluster ID that is reported. It changes to
// another only for a majority of the route, so that one stray member misleads
// no one. It runs in every step, because members that leave change the majority
// just as members that report do.
func (m *Machine) countVotes() {
	reported := m.ballots()
	switch result := vote.Count(m.etcd.clusterID, reported); {
	case m.etcd.clusterID == 0:
		m.etcd.clusterID = result.Winner
	case result.Winner != m.etcd.clusterID && result.Winner != m.etcd.rejectedID && result.For > len(reported)/2:
		m.etcd.rejectedID = 0
		m.adoptEtcd(result.Winner)
	}
}

func (m *Machine) onEtcdAccepted(e EtcdAccepted) {
	if e.ClusterID != m.etcd.clusterID {
		m.etcd.rejectedID = m.etcd.clusterID
		m.adoptEtcd(e.ClusterID)
	}
}

// adoptEtcd takes another etcd for the cluster's. What members of the former one
// have reported no longer counts.
func (m *Machine) adoptEtcd(clusterID uint64) {
	for _, l := range m.etcd.members {
		if l.member.facts.ClusterID != clusterID {
			l.member.heardSince = 0
		}
	}
	m.endEtcdHistory(clusterID)
}

// ballots returns a cluster ID for each member, or 0 if it has reported none.
// Links that have reported the same member ID stand for one member, and one that
// serves speaks for it.
func (m *Machine) ballots() []uint64 {
	voters := m.configured()
	ballots := make([]uint64, 0, len(voters))
	for i, l := range voters {
		isTwin := func(other *link) bool { return l.member.facts.ID != 0 && other.member.facts.ID == l.member.facts.ID }
		if slices.ContainsFunc(voters[:i], isTwin) {
			continue
		}
		var ballot uint64
		for _, other := range voters[i:] {
			_, serves := other.phase.(*serving)
			if isTwin(other) && other.member.heard() && (ballot == 0 || serves) {
				ballot = other.member.facts.ClusterID
			}
		}
		ballots = append(ballots, ballot)
	}
	return ballots
}

func (m *Machine) endEtcdHistory(clusterID uint64) {
	m.etcd.clusterID = clusterID
	if m.etcd.discovery != nil {
		m.etcd.discovery.removed = 0 // A restore can bring it back.
	}
	for _, l := range m.etcd.members {
		l.member.awaitedRevision = 0
	}
	m.do(EndEtcdHistory{Cause: m.scope(remoteerr.Etcd).EtcdRestored()})
}
