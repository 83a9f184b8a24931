package state

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides whether a new connection leads to the same cluster as the previous connection did, first for the
// API server and then for etcd. A history is a span in which a cluster has been neither replaced nor restored.
// Versions, revisions and leases are valid only within one history.

// Server is what a dial has found out about an API server.
type Server struct {
	// Path is the server's URL and that of its proxy. It may hold a password.
	Path string
	// Identity is the UID of the namespace kube-system, or empty if we may not read it.
	Identity types.UID
	// Question is the question that probes begin with: the first in the order of [rules.Question] that the server does
	// not deny us. Unready is the result of [rules.Evidence.Unready].
	Question rules.Question
	Unready  bool
}

// differ reports whether two servers are known to be of different clusters.
func differ(a, b Server) bool {
	return a.Identity != "" && b.Identity != "" && a.Identity != b.Identity
}

// handsOverTo reports whether next takes over from the serving API connection with no break: the serving connection has
// no overdue probe, and next leads to the same address and the same cluster.
func (s *serving) handsOverTo(next *connection) bool {
	was, is := s.greeting.Server, next.greeting.Server
	return s.probes.responsiveness != Overdue && was.Path == is.Path && !differ(was, is)
}

// apiServer is all that is known about the API server.
type apiServer struct {
	wanted bool
	absent bool // the profile has no kubeconfig
	secret secret[kubeconfig.API]
	server string // replaces the kubeconfig's, if it is set
	link   *link

	known Server
	// tunnelsMovedAt is the value that Machine.lastID had at the last call of moveTunnels.
	tunnelsMovedAt ID
	// breaks counts the connections that did not take over from a working one.
	breaks int
}

// checkIdentity checks a new connection's greeting for a replaced or restored cluster, before the connection serves.
func (m *Machine) checkIdentity(l *link, c *connection) {
	if l.member == nil {
		m.checkAPIServer(c.greeting.Server)
	} else {
		m.checkMember(l, c)
	}
}

func (m *Machine) checkAPIServer(found Server) {
	known := m.api.known
	m.api.known = Server{Path: found.Path, Identity: cmp.Or(found.Identity, known.Identity)}
	switch {
	case differ(known, found):
		m.do(EndAPIHistory{})
		m.forgetTunnelledEtcd()
	case known.Path != "" && known.Path != found.Path:
		m.moveTunnels()
	}
}

// moveTunnels has a trial replace each tunnel at once, because the way that it takes may not last: the API server has a
// new [Server.Path], or the machine of one of the API servers is about to go.
func (m *Machine) moveTunnels() {
	m.api.tunnelsMovedAt = m.lastID
	for _, l := range m.etcd.members {
		if s, ok := l.phase.(*serving); ok && s.isTunnel() && l.member.facts.Listing == Listed {
			m.cancelRound(s.trials.round())
			s.trials.failures = 0
			s.trials.schedule(m.now, true)
		}
	}
}

// outdated reports whether a connection is a tunnel whose dial began before the last call of moveTunnels, so that it
// may still take the former way.
func (m *Machine) outdated(c *connection) bool { return c.isTunnel() && c.id <= m.api.tunnelsMovedAt }

// forgetTunnelledEtcd is called when a new connection to the API server leads to a different cluster than the last one
// did. On a PodRoute the members are pods of the old cluster, so it drops them, and ends their calls, watches and
// keep-alives. Callers wait for the new pods.
func (m *Machine) forgetTunnelledEtcd() {
	route, throughPods := m.etcd.route.(PodRoute)
	if !throughPods {
		return
	}
	m.dropMembers(func(l *link) *rules.Error { return l.scope.StartsAfresh("the key now names another cluster") })
	m.etcd.proven = nil
	m.endEtcdHistory(0)
	m.stopWatchingPods()
	m.watchPods(route)
}

// The rest of this file detects that etcd was replaced or restored.

// checkMember detects a restore when a member connects. Only a restore makes one member's revision go backwards, so it
// compares the greeting's revision with the highest that the link's previous connection saw. But one address can lead
// to several members, as a Service's does, and a different member may only be lagging. In that case the old revision
// becomes awaitedRevision, for checkAwaitedRevision to settle.
func (m *Machine) checkMember(l *link, c *connection) {
	m.etcd.proven = c.credentials.(EtcdCredentials).TLS
	known, before, status := l.member, c.greeting.RevisionBefore, c.greeting.Member
	// A restore can bring a removed member back, so turn Removed into Unlisted, which a later member list can undo.
	known.facts.Listing = min(known.facts.Listing, Unlisted)

	switch {
	case !known.heard() || c.id <= known.heardSince:
		// The member had not reported in the current history when this dial began. So the revision in before may be
		// from an earlier history, and comparing with it could report the same restore twice.
	case status != nil && status.ID == known.facts.ID && status.Revision != 0 && status.Revision < before:
		m.onEtcdRestored(status.ClusterID)
	case known.facts.ClusterID == m.etcd.clusterID:
		known.awaitedRevision = max(known.awaitedRevision, before)
	}
	if status == nil {
		return
	}
	if status.ID == 0 && status.Learner {
		// With etcd's authentication on, a learner may give no ID. It may well have replaced the member that was at
		// this endpoint, so forget what is known of that member.
		known.facts, known.heardSince = Facts{}, 0
	}
	m.learnStatus(l, *status)
}

// checkAwaitedRevision settles whether a member lags or etcd was restored. If a member has caught up with a quorum and
// is still behind a revision that was seen earlier, etcd must have been restored.
func (m *Machine) checkAwaitedRevision(l *link, status MemberStatus) {
	switch {
	case status.ClusterID != m.etcd.clusterID: // countVotes deals with a member of another cluster.
	case status.Revision >= l.member.awaitedRevision:
		l.member.awaitedRevision = 0
	case status.Confirmed:
		m.onEtcdRestored(status.ClusterID)
	}
}

func (m *Machine) onEtcdRestored(clusterID uint64) {
	for _, l := range m.etcd.members {
		l.member.heardSince = 0
		// A restored etcd counts its terms from the start and has a new member list, so forget the old term, leader and
		// listing.
		l.member.facts.Term, l.member.facts.Leader, l.member.facts.Listing = 0, 0, Listed
	}
	m.endEtcdHistory(clusterID)
}

// countVotes adopts the first etcd cluster ID that is reported. It changes to another ID only if a majority of the
// route's members report that ID, so that one stray member misleads no one. It runs in every step, because the majority
// can change when a member leaves the route as well as when a member reports.
func (m *Machine) countVotes() {
	reported := m.ballots()
	switch result := rules.CountVotes(m.etcd.clusterID, reported); {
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

// adoptEtcd makes the etcd with this ID the cluster's etcd. What the members of any other etcd have reported no longer
// counts.
func (m *Machine) adoptEtcd(clusterID uint64) {
	for _, l := range m.etcd.members {
		if l.member.facts.ClusterID != clusterID {
			l.member.heardSince = 0
		}
	}
	m.endEtcdHistory(clusterID)
}

// ballots returns the votes on etcd's cluster ID. Each member votes for the ID that it has reported, or 0 if it has
// reported none. Members that have come from a member list do not vote. Links that have reported the same member ID
// count as one member, and the report of a link that serves is preferred.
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

// endEtcdHistory ends callers' watches and keep-alives because etcd was replaced or restored. clusterID is etcd's
// cluster ID from now on, or 0 if it is not known yet.
func (m *Machine) endEtcdHistory(clusterID uint64) {
	m.etcd.clusterID = clusterID
	if m.etcd.lists != nil {
		m.etcd.lists.removed = 0 // A restore can bring the removed member back.
	}
	for _, l := range m.etcd.members {
		l.member.awaitedRevision = 0
	}
	m.do(EndEtcdHistory{Cause: m.scope(remoteerr.Etcd).EtcdRestored()})
}
