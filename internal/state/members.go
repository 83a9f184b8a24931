package state

import (
	"cmp"
	"slices"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Route is the way to the members: a [PodRoute], a [DirectRoute] or a [DiscoveryRoute].
type Route interface{ route() }

// PodRoute leads through the API server, to the pods that Selector finds.
type PodRoute struct {
	Namespace, Selector string
	Port                int
	ServerName          string
}

// DirectRoute leads to addresses. Its nodes are distinct.
type DirectRoute []Endpoint

func (PodRoute) route()    {}
func (DirectRoute) route() {}

// etcdCluster is all that is known about etcd.
type etcdCluster struct {
	wanted bool
	secret secret[kubeconfig.Etcd]
	// withheld is why the credentials may not be used although they may be
	// good: tunnels must not outlive the kubeconfig that opened them.
	withheld *Error
	// proven last opened a connection. A new member starts with them, in case
	// the newest do not work.
	proven *kubeconfig.Etcd

	pods      *podWatch   // nil unless the route is a PodRoute
	fallback  DirectRoute // of that route
	discovery *discovery  // nil unless the route is a DiscoveryRoute
	members   []*link     // sorted by node
	// listed is set once the route has named the members. Until then, listErr
	// may say why it has not.
	listed  bool
	listErr *Error

	clusterID uint64 // 0 until a member has reported one
	// rejectedID is the cluster in whose place the user has accepted another. Its
	// members win no vote, however many of them come back.
	rejectedID uint64
}

type podWatch struct {
	id    ID
	route PodRoute
	// endpoints are the latest list, once there has been one.
	endpoints []Endpoint
	listed    bool
	// blind is set while the fallback stands in for the list.
	blind bool
}

func (e *etcdCluster) withdrawal() *Error { return cmp.Or(e.withheld, e.secret.withdrawal()) }

// inUse returns the credentials of a member that is up, or else the newest, or nil.
func (e *etcdCluster) inUse() *kubeconfig.Etcd {
	for _, l := range e.members {
		if l.state.Up() {
			return l.inUse.(EtcdCredentials).TLS
		}
	}
	if e.withheld != nil {
		return nil
	}
	return e.secret.newest
}

// follow takes the route from a profile. On a change to a PodRoute, the members
// that are known stay until the pods have been listed.
func (m *Machine) follow(route Route, fallback DirectRoute) {
	m.etcd.fallback = fallback
	if _, discovers := route.(DiscoveryRoute); !discovers {
		m.etcd.discovery = nil
	}
	switch r := route.(type) {
	case PodRoute:
		m.api.wanted = true
		if m.etcd.pods == nil || m.etcd.pods.route != r {
			m.stopWatchingPods()
			m.watchPods(r)
		} else if m.etcd.pods.listed || m.etcd.pods.blind {
			m.setPodMembers()
		}
	case DirectRoute:
		m.stopWatchingPods()
		m.setMembers(r)
	case DiscoveryRoute:
		m.stopWatchingPods()
		m.discover(r)
	}
}

func (m *Machine) watchPods(route PodRoute) {
	m.etcd.pods = &podWatch{id: m.begin(watchingPods, nil), route: route}
	m.do(WatchPods{ID: m.etcd.pods.id, Route: route})
}

func (m *Machine) stopWatchingPods() {
	if m.etcd.pods != nil {
		m.cancel(m.etcd.pods.id, nil)
		m.etcd.pods = nil
	}
}

// onPodsFailed leaves known members alone: open tunnels work without the API server.
func (m *Machine) onPodsFailed(e PodsFailed) {
	if !m.etcd.listed {
		m.etcd.listErr = m.scope(remoteerr.Etcd).Wrap(e.Err)
	}
}

func (m *Machine) setMembers(endpoints []Endpoint) {
	members := make([]*link, len(endpoints))
	for i, endpoint := range endpoints {
		members[i] = m.memberAt(endpoint)
	}
	for _, l := range m.etcd.members {
		if !slices.Contains(members, l) {
			m.stop(l, unknownNode(l.scope, l.tunnelled()))
		}
	}
	slices.SortFunc(members, func(a, b *link) int { return cmp.Compare(a.scope.Node, b.scope.Node) })
	m.etcd.members, m.etcd.listed, m.etcd.listErr = members, true, nil
}

// memberAt returns the link for an endpoint. A node keeps its link when its
// endpoint changes, which is then tried as any new credentials are.
//
// A name that a list now gives to another member gets a new link. So does one
// when the newest certificates have not worked yet. The old
// link would dial only those at the new endpoint. So it is closed, and a new link
// dials there with both the newest and the proven ones.
func (m *Machine) memberAt(endpoint Endpoint) *link {
	for _, l := range m.etcd.members {
		if l.scope.Node == endpoint.Node && l.member.endpoint.MemberID == endpoint.MemberID && (l.member.endpoint == endpoint || m.etcd.proven == m.etcd.secret.newest) {
			l.member.endpoint = endpoint
			return l
		}
	}
	scope := m.scope(remoteerr.Etcd)
	scope.Node = endpoint.Node
	return m.newLink(scope, &member{endpoint: endpoint})
}

func (m *Machine) defragmenting() bool {
	return slices.ContainsFunc(m.etcd.members, (*link).defragmenting)
}

func unknownNode(scope Scope, tunnelled bool) *Error {
	if tunnelled {
		return scope.Errorf(remoteerr.TunnelFailed, "no etcd pod is found on node %q", scope.Node)
	}
	return scope.Errorf(remoteerr.Unreachable, "the route has no endpoint for node %q", scope.Node)
}
