package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// View is what callers may know of the machine after a step. It shares nothing
// with the machine that can change, so any goroutine may read it.
type View struct {
	API LinkView
	// Members is sorted by node.
	Members   []LinkView
	HeadStart HeadStart
	lists     *memberLists
	overview
}

// overview is the part of a View that can be compared with ==.
type overview struct {
	// WantsAPI and WantsEtcd are set once the target has been [Wanted].
	WantsAPI, WantsEtcd bool
	// UsesAPI is set if the API server is wanted and has a kubeconfig. [View.Overall] then returns the API server's
	// link.
	UsesAPI bool
	// EtcdClusterID is the ID of the etcd that counts as the cluster's, or 0. EtcdAccepted is set if the user has
	// chosen that etcd.
	EtcdClusterID uint64
	EtcdAccepted  bool

	// RefreshErr is set while older credentials stay in use because the current contents of the Secrets cannot be read
	// or do not work. It says why.
	RefreshErr *rules.Error
	// Rotations counts the times that the credentials in use have been replaced by different ones.
	Rotations int

	kubeconfig    *kubeconfig.API // in use, or nil
	etcdTLS       *kubeconfig.Etcd
	etcdScope     rules.Scope
	etcdRead      bool // etcd's credentials have been read, successfully or not
	etcdWithdrawn *rules.Error
	listNeedsAPI  bool // the route leads through pods
	byPod         bool // each of those pods is a member
	membersKnown  bool
	tooMany       bool // the route has more nodes than the limit
	listErr       *rules.Error
}

// LinkView is what callers may know of one link.
type LinkView struct {
	ID    ID
	Scope rules.Scope

	State State
	Since time.Time
	// Err is why the state is NotReady, Degraded or Down.
	Err *rules.Error
	// LastProbe is the time of the machine's latest probe, dial or read, and LastSuccess is the time of the latest
	// probe or dial that worked. A [Tick] also advances LastSuccess to the latest answer that a caller has had.
	LastProbe, LastSuccess time.Time
	// Failures counts the consecutive reads that have left the link without credentials. When the driver builds a
	// status, it adds the failures that the breaker has counted.
	Failures int
	// BreakerOpen is set while callers are refused with Err.
	BreakerOpen bool

	// Use.Connection is 0 unless the link is serving.
	Use            Use
	Responsiveness Responsiveness
	// Breaks counts the API connections that did not take over from a working connection to the same address. While the
	// count stays the same, there has been no known gap in which the cluster could have been restored.
	Breaks int
	// Paused is set while the link waits out a pause before its next dial. [ConnectRequested] would end the pause.
	Paused bool

	// Defragmenting is set while a caller defragments the member. On the API server's link it is set while a caller
	// defragments any member, since that member may be the only one that the API server uses.
	Defragmenting bool

	// These are set for an etcd member only.
	Endpoint Endpoint
	Facts    Facts
	// ByTunnel is set if Facts are certain to have come through a tunnel.
	ByTunnel bool
	// Certificate is the one that the member showed to the latest dial, and ServesSince is when the latest connection
	// began to serve. The driver fills them in when it builds a status.
	Certificate Certificate
	ServesSince time.Time

	withdrawn *rules.Error
	needsAPI  bool
	// While the breaker is open, retryAt is the time of the next dial. Callers are told to wait
	// at least shortestBackoff, since that dial may be under way already.
	retryAt         time.Time
	shortestBackoff time.Duration
}

// Certificate describes a member's serving certificate. It is zero for a member that speaks plain HTTP.
type Certificate struct {
	Issuer string
	// IssuerKey is a hash of the key that signed the certificate.
	IssuerKey uint64
	NotAfter  time.Time
}

// Serving reports whether the link has a connection for callers.
func (l *LinkView) Serving() bool { return l.Use.Connection != 0 }

// View returns a picture of the machine.
func (m *Machine) View() View {
	v := View{API: m.viewOf(m.api.link), Members: make([]LinkView, len(m.etcd.members)), HeadStart: m.headStart(), overview: m.overview()}
	if m.etcd.lists != nil {
		v.lists = new(*m.etcd.lists)
	}
	for i, l := range m.etcd.members {
		v.Members[i] = m.viewOf(l)
	}
	return v
}

// StillShows reports true only if View would return the same as v, apart from LastProbe and LastSuccess on links that
// serve. That is so after a routine probe, which is most of a cluster's steps, and the driver then keeps its snapshot.
func (m *Machine) StillShows(v *View) bool {
	same := func(l *link, before LinkView) bool {
		now := m.viewOf(l)
		if now.Serving() {
			now.LastProbe, now.LastSuccess = before.LastProbe, before.LastSuccess
		}
		return now == before
	}
	return m.overview() == v.overview && same(m.api.link, v.API) && slices.EqualFunc(m.etcd.members, v.Members, same) &&
		v.HeadStart.IsEmpty() && m.headStart().IsEmpty() && v.lists == nil && m.etcd.lists == nil
}

func (m *Machine) overview() overview {
	inUse, _ := m.api.link.inUse.(APICredentials)
	o := overview{
		WantsAPI: m.api.wanted, WantsEtcd: m.etcd.wanted, UsesAPI: m.usesAPI(),
		RefreshErr: cmp.Or(m.api.secret.unusable(), m.api.link.rejected, m.etcd.secret.unusable()),
		kubeconfig: inUse.Kubeconfig, etcdTLS: m.etcd.inUse(), Rotations: m.rotations.count,

		etcdScope: m.scope(remoteerr.Etcd), EtcdClusterID: m.etcd.clusterID, EtcdAccepted: m.etcd.rejectedID != 0,
		etcdRead: m.etcd.secret.newest != nil || m.etcd.withdrawal() != nil, etcdWithdrawn: m.etcd.withdrawal(),
		listNeedsAPI: m.etcd.pods != nil, membersKnown: m.etcd.membersKnown(), listErr: cmp.Or(m.etcd.excess, m.etcd.listErr),
		tooMany: m.etcd.excess != nil, byPod: m.etcd.byPod(),
	}
	for _, l := range m.etcd.members {
		o.RefreshErr = cmp.Or(o.RefreshErr, l.rejected)
	}
	return o
}

func (m *Machine) viewOf(l *link) LinkView {
	v := LinkView{
		ID: l.id, Scope: l.scope, needsAPI: l.needsAPI(),
		State: l.state, Since: l.since, Err: l.cause,
		LastProbe: l.lastProbe, LastSuccess: l.lastSuccess, Failures: l.failedReads,
	}
	switch p := l.phase.(type) {
	case withdrawn:
		v.withdrawn = p.cause
	case paused:
		v.Paused = !m.due(p.until)
	case down:
		v.BreakerOpen, v.retryAt, v.shortestBackoff = true, cmp.Or(p.backoffEnds, p.retryAt), m.timings.Backoff(1)
	case dialling:
		v.BreakerOpen, v.retryAt, v.shortestBackoff = p.retry, p.backoffEnds, m.timings.Backoff(1)
	case *serving:
		v.Use, v.Responsiveness = p.use(), p.probes.responsiveness
	}
	if l.member == nil {
		v.Defragmenting, v.Breaks = m.defragmenting(), m.api.breaks
	} else {
		v.Endpoint, v.Facts, v.Defragmenting = l.member.endpoint, l.member.facts, l.defragmenting()
		s, serves := l.phase.(*serving)
		v.ByTunnel = serves && s.isTunnel() || !serves && l.needsAPI()
	}
	return v
}

// EtcdErr returns why no member can be dialled: no credentials, or no route.
func (v *View) EtcdErr() *rules.Error {
	if cause := cmp.Or(v.etcdWithdrawn, v.listErr); cause != nil {
		return v.etcdScope.Wrap(cause)
	}
	return nil
}

// Member returns the link to the member on a node, or nil.
func (v *View) Member(node string) *LinkView {
	for i := range v.Members {
		if v.Members[i].Scope.Node == node {
			return &v.Members[i]
		}
	}
	return nil
}

// Overall returns the link that stands for the whole cluster. That is the API server's link, unless only etcd is used
// and it is reached without tunnels. Then it is the link of a member that is up, or else of the first member.
func (v *View) Overall() LinkView {
	overall := v.API
	switch cause := v.EtcdErr(); {
	case v.UsesAPI:
	case len(v.Members) > 0:
		up := slices.IndexFunc(v.Members, func(l LinkView) bool { return l.State.Up() })
		overall = v.Members[max(up, 0)]
	case cause != nil && rules.ForbidsDialling(cause):
		overall.State, overall.Err = NotReady, cause
	case cause != nil:
		overall.State, overall.Err = Down, cause
	}
	return overall
}

// Expiries says when the credentials in use expire.
func (v *View) Expiries() (expiries []kubeconfig.Expiry) {
	if v.kubeconfig != nil {
		expiries = v.kubeconfig.Expiries()
	}
	if v.etcdTLS != nil {
		expiries = append(expiries, v.etcdTLS.Expiries()...)
	}
	return expiries
}
