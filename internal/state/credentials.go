package state

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Credentials are all that a connection is opened from: where the server is,
// and how to authenticate to it. They are an [APICredentials] or an
// [EtcdCredentials]. Equal values open equal connections, and nil means none.
type Credentials interface {
	// Origin names where the credentials came from, for messages.
	Origin() string
}

// APICredentials lead to an API server.
type APICredentials struct {
	Kubeconfig *kubeconfig.API
	// Server, if set, is dialled directly in place of the kubeconfig's.
	Server string
}

// Origin implements [Credentials].
func (c APICredentials) Origin() string { return c.Kubeconfig.Origin() }

// EtcdCredentials lead to an etcd member.
type EtcdCredentials struct {
	TLS      *kubeconfig.Etcd
	Endpoint Endpoint
}

// Origin implements [Credentials].
func (c EtcdCredentials) Origin() string { return c.TLS.Origin() }

// Endpoint is where one member is reached: at a pod's port, or at an address.
type Endpoint struct {
	Node    string
	Pod     types.NamespacedName
	Port    int
	Address string
	// PodUID is set if the member is Pod itself, and not Pod's node.
	PodUID types.UID
	// ServerName is the name that the member's certificate must have. If ServerName is empty, only the certificate's
	// chain is verified.
	ServerName string
	// Plain is set if the member is spoken to in plain HTTP, with no TLS.
	Plain bool
	// Fallback is where to dial if no tunnel opens. It may be set only if Pod is.
	Fallback Fallback
	// Proxied is set if Pod may be a proxy rather than etcd itself. A refused connection then does not show that the
	// member is down.
	Proxied bool
	// NoLoopback is set if Pod's etcd might not listen at Port on loopback, which is where a tunnel ends. As with
	// Proxied, a refused connection then does not show that the member is down.
	NoLoopback bool
	// Others are the member's further addresses. They may be set only if Address is.
	Others Addresses
	// Lists is set if the route follows etcd's member list. MemberID and ClusterID are set if the endpoint has come
	// from such a list, and the member must then report the same IDs.
	Lists               bool
	MemberID, ClusterID uint64
	// MayBeLoopback is set if an address from a member list is allowed to resolve to loopback: see
	// [MemberListRoute.Loopback].
	MayBeLoopback bool
}

// Tunnelled reports whether the way to the member leads through the API server.
func (e Endpoint) Tunnelled() bool { return e.Address == "" }

// replacesPodOf reports whether the member's pod has been deleted and made again. A tunnel to the old pod is then of no
// use, although it may stay open for long if that pod's node is dead.
func (e Endpoint) replacesPodOf(before Endpoint) bool {
	return e.PodUID != "" && before.PodUID != "" && e.PodUID != before.PodUID
}

func isTunnel(c Credentials) bool {
	etcd, ok := c.(EtcdCredentials)
	return ok && etcd.Endpoint.Tunnelled()
}

// differOnlyInToken reports whether a and b differ only in their token, so that a's sockets can be used with b.
func differOnlyInToken(a, b Credentials) bool {
	old, isAPI := a.(APICredentials)
	next, _ := b.(APICredentials)
	return isAPI && old != next && old.Server == next.Server && old.Kubeconfig.SameButToken(next.Kubeconfig)
}

// newest returns the credentials that a link should use, or nil if there are none.
func (m *Machine) newest(l *link) Credentials {
	switch {
	case l.member == nil && m.api.secret.newest != nil:
		return reuse(l.newest, APICredentials{Kubeconfig: m.api.secret.newest, Server: m.api.server})
	case l.member != nil && m.etcd.secret.newest != nil:
		return reuse(l.newest, EtcdCredentials{TLS: m.etcd.secret.newest, Endpoint: l.member.endpoint})
	default:
		return nil
	}
}

// reuse returns c as a Credentials. If held equals c, it returns held, which is an interface value already. Otherwise
// the conversion of c would allocate for each link in every step.
func reuse[C Credentials](held Credentials, c C) Credentials {
	if held == Credentials(c) {
		return held
	}
	return c
}

// withdrawal returns why a link's credentials are withdrawn, or nil if they are not.
func (m *Machine) withdrawal(l *link) *rules.Error {
	if l.member == nil {
		return m.api.secret.withdrawal()
	}
	return m.etcd.withdrawal()
}

// followCredentials brings a link in line with the cluster's newest credentials.
func (m *Machine) followCredentials(l *link) {
	if cause := m.withdrawal(l); cause != nil {
		m.becomeWithdrawn(l, cause)
		return
	}
	newest := m.newest(l)
	if r := l.round(); newest == l.newest || r != nil && r.defersChanges() {
		return
	}
	l.newest, l.rejected = newest, nil
	switch p := l.phase.(type) {
	case unread, withdrawn:
		l.inUse = newest
		if l.member != nil && m.etcd.proven != nil {
			l.inUse = EtcdCredentials{TLS: m.etcd.proven, Endpoint: l.member.endpoint}
		}
		l.becomePaused(m.now, false)
	case paused, down:
		m.skipWait(l)
	case dialling:
		m.forgetNewest(p.round)
	case rereading:
		m.forgetNewest(p.round)
		l.becomeDialling(p.round)
	case *serving:
		m.tryNewest(l, p)
	}
}

// closeTunnels closes the tunnels that were opened with a kubeconfig that is now withdrawn. It also withdraws each
// member's link whose credentials in use name a tunnel. If etcd's own credentials are still usable, followCredentials
// then starts that link again, so a member that has a fallback or a new address is dialled directly.
func (m *Machine) closeTunnels(cause *rules.Error) {
	m.do(CloseTunnels{Cause: cause})
	for _, l := range m.etcd.members {
		if isTunnel(l.inUse) && m.withdrawal(l) == nil {
			m.becomeWithdrawn(l, cause)
		}
	}
}

// rotations counts the times that the credentials in use, for the API server or for etcd, have been replaced by
// different ones.
type rotations struct {
	count int
	// The credentials that were last in use. They are kept after a withdrawal, but only so that the next credentials
	// can be compared with them. They are never dialled with.
	api  Credentials
	etcd *kubeconfig.Etcd
}

func (m *Machine) countRotations() {
	r := &m.rotations
	if api := m.api.link.inUse; api != nil {
		if r.api != nil && r.api != api {
			r.count++
		}
		r.api = api
	}
	if etcd := m.etcd.inUse(); etcd != nil {
		if r.etcd != nil && r.etcd != etcd {
			r.count++
		}
		r.etcd = etcd
	}
}
