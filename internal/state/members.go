package state

import (
	"cmp"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Route is the way to the members: a [PodRoute], a [DirectRoute] or a [MemberListRoute].
type Route interface{ route() }

// PodRoute leads through the API server, to the pods that Selector finds.
type PodRoute struct {
	Namespace, Selector string
	Port                int
	ServerName          string
	Plain               bool
	// ByPod is set if each pod is a member. An endpoint's Node is then the name of its pod.
	ByPod bool
}

// DirectRoute leads straight to the members' addresses. No two of its endpoints have the same node.
type DirectRoute []Endpoint

func (PodRoute) route()    {}
func (DirectRoute) route() {}

// etcdCluster is all that is known about etcd.
type etcdCluster struct {
	wanted bool
	secret secret[kubeconfig.Etcd]
	// withheld is why etcd's credentials must not be used even if they are valid. It is set when the kubeconfig is
	// withdrawn and tunnels are the only way to the members, because tunnels must not outlive the kubeconfig that
	// opened them.
	withheld *rules.Error
	// proven are the credentials that last opened a connection to any member. A new link starts with them, in case the
	// newest credentials do not work.
	proven *kubeconfig.Etcd

	// These are the inputs of membersOf. route is nil until a profile has been read.
	route    Route
	fallback DirectRoute  // of a PodRoute
	pods     *podWatch    // nil unless the route is a PodRoute
	lists    *memberLists // nil unless the route is a MemberListRoute

	// members has a link for each of endpoints, and is sorted by node.
	members   []*link
	endpoints []Endpoint
	// named is set once a route has named the members. Until then, listErr holds the error of the watch on pods, if
	// that watch has failed.
	named   bool
	listErr *rules.Error
	// excess is set while the route names too many members.
	excess *rules.Error

	clusterID uint64 // 0 until a member has reported one
	// rejectedID is the former cluster ID, if the user has accepted another etcd in its place. That ID cannot win the
	// vote, however many of its members come back.
	rejectedID uint64
}

// podWatch is what is known of a route's pods.
type podWatch struct {
	id ID
	// endpoints are the latest list, once there has been one.
	endpoints []Endpoint
	listed    bool
	// unlistable is set while the API server is down or has failed to give a first list of pods, so that the fallback
	// addresses must stand in for the list. It is never set if there is no fallback.
	unlistable bool
}

// Fallback is where a member is dialled if no tunnel to it opens.
type Fallback struct {
	Address, ServerName string
	Plain               bool
}

// membersOf returns the members' endpoints. named is false if the route cannot name the members yet, in which case the
// members of the previous route stay. pods is for a PodRoute, and advertised holds the endpoints that etcd's member
// lists have named on a MemberListRoute.
func membersOf(route Route, fallback DirectRoute, pods *podWatch, advertised []Endpoint) (endpoints []Endpoint, named bool) {
	switch r := route.(type) {
	case DirectRoute:
		return r, true
	case MemberListRoute:
		endpoints = slices.Clip(r.Seeds)
		for _, e := range advertised {
			// Skip an endpoint that is also a seed. That can happen if the seeds have changed since the list arrived.
			if !slices.ContainsFunc(r.Seeds, func(seed Endpoint) bool { return seed.Node == e.Node || seed.Address == e.Address }) {
				endpoints = append(endpoints, e)
			}
		}
		return endpoints, true
	case PodRoute:
		if len(fallback) == 0 {
			return pods.endpoints, pods.listed
		}
		// A member with a pod is dialled through a tunnel or, failing that, at its node's fallback address. While the
		// pods cannot be listed, the fallback addresses of nodes with no known pod are members too.
		endpoints = slices.Clone(pods.endpoints)
		for _, to := range fallback {
			if i := slices.IndexFunc(pods.endpoints, func(pod Endpoint) bool { return pod.Node == to.Node }); i >= 0 {
				endpoints[i].Fallback = Fallback{Address: to.Address, ServerName: to.ServerName, Plain: to.Plain}
			} else if pods.unlistable {
				endpoints = append(endpoints, to)
			}
		}
		return endpoints, pods.listed || pods.unlistable
	default:
		return nil, false
	}
}

// membersKnown reports whether callers may rely on the members. On a MemberListRoute, callers wait until the seeds have
// had the chance to name the other members.
func (e *etcdCluster) membersKnown() bool {
	return e.named && e.excess == nil && (e.lists == nil || e.lists.seedsTried)
}

func (e *etcdCluster) withdrawal() *rules.Error { return cmp.Or(e.withheld, e.secret.withdrawal()) }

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

// takeRoute records the route from a profile, and starts or stops the watch on pods.
func (m *Machine) takeRoute(route Route, fallback DirectRoute) {
	e := &m.etcd
	pods, throughPods := route.(PodRoute)
	if before, was := e.route.(PodRoute); !throughPods || !was || before != pods {
		m.stopWatchingPods()
	}
	if throughPods && e.pods == nil {
		m.api.wanted = true
		m.watchPods(pods)
	}
	if e.pods != nil && e.pods.unlistable && !e.pods.listed && len(fallback) == 0 {
		// No pod was ever listed, so all the members came from the fallback, and the new profile has no fallback.
		m.dropMembers(func(l *link) *rules.Error { return unknownNode(l.scope, false, false) })
	}
	e.route, e.fallback, e.lists = route, fallback, e.lists.on(route, m.maxMembers)
}

func (m *Machine) watchPods(route PodRoute) {
	m.etcd.pods = &podWatch{id: m.begin(watchingPods, nil)}
	m.do(WatchPods{ID: m.etcd.pods.id, Route: route})
}

func (m *Machine) onPodsListed(e PodsListed) {
	m.etcd.pods.endpoints, m.etcd.pods.listed = e.Endpoints, true
	for _, l := range m.etcd.members {
		l.member.podAdvanced = l.member.podAdvanced || slices.Contains(e.Advanced, l.member.endpoint.Pod.Name)
	}
}

func (e *etcdCluster) byPod() bool {
	route, _ := e.route.(PodRoute)
	return route.ByPod
}

func (m *Machine) stopWatchingPods() {
	if m.etcd.pods != nil {
		m.cancel(m.etcd.pods.id, nil)
		m.etcd.pods = nil
	}
}

// onPodsFailed leaves known members alone: open tunnels work without the API server.
func (m *Machine) onPodsFailed(e PodsFailed) {
	if !m.etcd.named {
		m.etcd.listErr = m.scope(remoteerr.Etcd).Wrap(e.Err)
	}
}

// dropMembers ends all links to members. Callers then wait until the route names some.
func (m *Machine) dropMembers(cause func(*link) *rules.Error) {
	for _, l := range m.etcd.members {
		m.stop(l, cause(l))
	}
	m.etcd.members, m.etcd.named, m.etcd.listErr, m.etcd.excess = nil, false, nil, nil
}

// followRoute brings the links in line with [membersOf].
func (m *Machine) followRoute() {
	e := &m.etcd
	if pods := e.pods; pods != nil {
		pods.unlistable = len(e.fallback) > 0 && (m.apiFailure() != nil || !pods.listed && (pods.unlistable || e.listErr != nil))
	}
	endpoints, named := membersOf(e.route, e.fallback, e.pods, e.lists.advertised())
	if named {
		endpoints = m.withinLimit(endpoints)
	}
	if !named || e.named && slices.Equal(endpoints, e.endpoints) {
		return
	}
	members := make([]*link, len(endpoints))
	for i, endpoint := range endpoints {
		members[i] = m.memberAt(endpoint)
	}
	for _, l := range e.members {
		if !slices.Contains(members, l) {
			m.stop(l, cmp.Or(e.excess, unknownNode(l.scope, l.tunnelled(), l.member.endpoint.PodUID != "")))
		}
	}
	slices.SortFunc(members, func(a, b *link) int { return cmp.Compare(a.scope.Node, b.scope.Node) })
	e.members, e.endpoints, e.named, e.listErr = members, endpoints, true, nil
}

// withinLimit returns the endpoints to dial. If there are too many, it records the error for callers, and returns none.
// It does not return just as many as the limit allows, because an inspection would take those for all the members. On a
// MemberListRoute it still returns the seeds, because only a new list from a seed can show that the number has fallen.
func (m *Machine) withinLimit(endpoints []Endpoint) []Endpoint {
	e, count := &m.etcd, len(endpoints)
	var seeds []Endpoint
	if e.lists != nil {
		count, seeds = max(count, e.lists.length), e.lists.route.Seeds
	}
	if count <= m.maxMembers {
		e.excess = nil
		return endpoints
	}
	if e.excess == nil {
		counted := "nodes"
		if e.byPod() {
			counted = "pods"
		}
		e.excess = m.scope(remoteerr.Etcd).Errorf(remoteerr.TooLarge,
			"the route has more than %d %s: check its selector or its endpoints, or raise Options.Limits.Members", m.maxMembers, counted)
	}
	return seeds
}

// memberAt returns the link for an endpoint. A node keeps its link when its endpoint changes, and the link then tries
// the new endpoint as it would try any new credentials.
//
// memberAt makes a new link if the member's ID has changed, or its pod has been replaced. It also does so if the
// endpoint has changed and the newest certificates have not worked yet: the old link would dial the new endpoint with
// the newest certificates only, whereas a new link also dials it with the proven certificates.
func (m *Machine) memberAt(endpoint Endpoint) *link {
	for _, l := range m.etcd.members {
		before := l.member.endpoint
		same := before.Node == endpoint.Node && before.MemberID == endpoint.MemberID && !endpoint.replacesPodOf(before)
		if same && (before == endpoint || m.etcd.proven == m.etcd.secret.newest) {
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

func unknownNode(scope rules.Scope, tunnelled, byPod bool) *rules.Error {
	switch {
	case byPod:
		return scope.Errorf(remoteerr.TunnelFailed, "no etcd pod named %q is found", scope.Node)
	case tunnelled:
		return scope.Errorf(remoteerr.TunnelFailed, "no etcd pod is found on node %q", scope.Node)
	default:
		return scope.Errorf(remoteerr.Unreachable, "the route has no endpoint for node %q", scope.Node)
	}
}
