package state

import (
	"github.com/goetcdpool/go-etcdpool/internal/vote"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file is identity.go for etcd: it decides when etcd has been replaced or restored.

// checkMember notices a restore by a revision that has gone backwards.
func (m *Machine) checkMember(l *link, c *connection) {
	m.etcd.proven = c.credentials.(EtcdCredentials).TLS
	status := c.proof.Member
	if status == nil {
		return
	}
	sameMember := l.member.heard() && c.id > l.member.heardSince && status.ID == l.member.facts.ID
	if sameMember && status.Revision < c.proof.RevisionBefore {
		for _, other := range m.etcd.members {
			other.member.heardSince = 0
		}
		m.endEtcdHistory(status.ClusterID)
	}
	m.learn(l, status.Facts)
}

// countVotes adopts the first etcd cluster ID that is reported. It changes to
// another only for a majority of the route, so that one stray member misleads
// no one. It runs in every step, because members that leave change the majority
// just as members that report do.
func (m *Machine) countVotes() {
	reported := make([]uint64, len(m.etcd.members))
	for i, l := range m.etcd.members {
		if l.member.heard() {
			reported[i] = l.member.facts.ClusterID
		}
	}
	switch result := vote.Count(m.etcd.clusterID, reported); {
	case m.etcd.clusterID == 0:
		m.etcd.clusterID = result.Winner
	case result.Winner != m.etcd.clusterID && result.For > len(reported)/2:
		for _, l := range m.etcd.members {
			if l.member.facts.ClusterID != result.Winner {
				l.member.heardSince = 0
			}
		}
		m.endEtcdHistory(result.Winner)
	}
}

func (m *Machine) endEtcdHistory(clusterID uint64) {
	m.etcd.clusterID = clusterID
	m.do(EndEtcdHistory{Cause: m.scope(remoteerr.Etcd).Errorf(remoteerr.Closed,
		"etcd was replaced or restored from a snapshot: its revisions and leases no longer hold")})
}
