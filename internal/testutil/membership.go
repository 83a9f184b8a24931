package testutil

import (
	"slices"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
)

// This file reads the member list from the servers' memory, which needs no quorum.

// Removed reports whether a running member knows that m was removed from the
// cluster.
func (m *Member) Removed() bool {
	return slices.ContainsFunc(m.etcd.Members(), func(other *Member) bool {
		server := other.server()
		return server != nil && server.IsIDRemoved(m.ID())
	})
}

// Votes reports whether m is running, and knows itself to be a voter.
func (m *Member) Votes() bool {
	server := m.server()
	if server == nil {
		return false
	}
	self := server.Cluster().Member(server.MemberID())
	return self != nil && !self.IsLearner
}

// listed reports whether the newest list has m's peer URL.
func (m *Member) listed() bool {
	server := m.etcd.bestInformed()
	return server != nil && slices.ContainsFunc(server.Cluster().Members(), func(listed *membership.Member) bool {
		return slices.Contains(listed.PeerURLs, m.PeerURL())
	})
}

// Quorate reports whether a majority of the voters in the newest list are running and not impaired.
func (e *Etcd) Quorate() bool {
	server := e.bestInformed()
	return server != nil && e.quorumWorks(server)
}

// MajorityRuns is Quorate, but counts impaired members too.
func (e *Etcd) MajorityRuns() bool {
	server := e.bestInformed()
	return server != nil && e.majority(server, func(*Member) bool { return true })
}

// bestInformed returns the running server that has applied the most, or nil.
func (e *Etcd) bestInformed() (best *etcdserver.EtcdServer) {
	for _, m := range e.Members() {
		if server := m.server(); server != nil && (best == nil || server.AppliedIndex() > best.AppliedIndex()) {
			best = server
		}
	}
	return best
}

// quorumWorks reports whether a majority of the voters that a server lists are running and not impaired.
func (e *Etcd) quorumWorks(server *etcdserver.EtcdServer) bool {
	return e.majority(server, func(m *Member) bool { return !m.Impaired() })
}

// majority reports whether a majority of the voters that a server lists are running, and pass a check.
func (e *Etcd) majority(server *etcdserver.EtcdServer, counts func(*Member) bool) bool {
	voters := slices.DeleteFunc(server.Cluster().Members(), func(listed *membership.Member) bool { return listed.IsLearner })
	running := 0
	for _, voter := range voters {
		if slices.ContainsFunc(e.Members(), func(m *Member) bool { return m.ID() == uint64(voter.ID) && m.Running() && counts(m) }) {
			running++
		}
	}
	// A member that is joining learns of the voters only from the log.
	return len(voters) == 0 || running > len(voters)/2
}
