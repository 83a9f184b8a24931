package state

import (
	"cmp"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// This file decides whether a new connection leads to the cluster that the one
// before it did. A history is a span in which a cluster has been neither
// replaced nor restored. Versions, revisions and leases hold within one only.

// Server is what a dial has found out about an API server.
type Server struct {
	// Path is the server's URL and that of its proxy. It may hold a password.
	Path string
	// Identity is the UID of the namespace kube-system, or empty if we may not read it.
	Identity types.UID
	// Question is the first that it lets us ask, and Unready is [Evidence.Unready].
	Question Question
	Unready  bool
}

// differ reports whether two servers are known to be of different clusters.
func differ(a, b Server) bool {
	return a.Identity != "" && b.Identity != "" && a.Identity != b.Identity
}

// handsOverTo reports whether a connection to the API server still works when another
// opens to the same place.
func (s *serving) handsOverTo(next *connection) bool {
	was, is := s.proof.Server, next.proof.Server
	return s.probes.standing != Overdue && was.Path == is.Path && !differ(was, is)
}

// apiServer is all that is known about the API server.
type apiServer struct {
	wanted bool
	absent bool // the profile has no kubeconfig
	secret secret[kubeconfig.API]
	server string // replaces the kubeconfig's, if it is set
	link   *link

	known Server
	// movedAt is the latest ID from before the path last changed.
	movedAt ID
	// breaks counts the connections that did not take over from a working one.
	breaks int
}

// checkIdentity takes in what a dial has found, before its connection serves.
func (m *Machine) checkIdentity(l *link, c *connection) {
	if l.member == nil {
		m.checkAPIServer(c.proof.Server)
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
		m.api.movedAt = m.lastID
		m.moveTunnels()
	}
}

// moveTunnels has each tunnel replaced by one along the API server's new path.
func (m *Machine) moveTunnels() {
	for _, l := range m.etcd.members {
		if s, ok := l.phase.(*serving); ok && s.isTunnel() {
			m.cancelRound(s.trials.round())
			s.trials.stage, s.trials.failures = scheduled{at: m.now, urgent: true}, 0
		}
	}
}

// outdated reports whether a connection may be a tunnel along a former path.
func (m *Machine) outdated(c *connection) bool { return c.isTunnel() && c.id <= m.api.movedAt }

// forgetTunnelledEtcd drops the members of the cluster that the key used to
// name, with their calls, watches and leases. Callers wait for the new pods.
func (m *Machine) forgetTunnelledEtcd() {
	pods := m.etcd.pods
	if pods == nil {
		return
	}
	for _, l := range m.etcd.members {
		m.stop(l, l.scope.startsAfresh("the key now names another cluster"))
	}
	m.etcd.members, m.etcd.listed, m.etcd.listErr, m.etcd.proven = nil, false, nil, nil
	m.endEtcdHistory(0)
	m.stopWatchingPods()
	m.watchPods(pods.route)
}
