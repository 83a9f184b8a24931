package etcdpool

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/events"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// State is the state of a connection. More states may be added.
type State string

// The states.
const (
	// StateIdle means that the pool holds nothing for the cluster.
	StateIdle State = "Idle"
	// StateNotReady means that the pool may not dial: the cluster is being
	// provisioned or is not this pool's.
	StateNotReady = State(state.NotReady)
	// StateConnecting means that the first dial is under way.
	StateConnecting = State(state.Connecting)
	// StateConnected means that all is well.
	StateConnected = State(state.Connected)
	// StateDegraded means that the connection that is open still works, but new connections to the server fail.
	StateDegraded = State(state.Degraded)
	// StateDown means that calls fail at once while the pool reconnects.
	StateDown = State(state.Down)
)

// Up reports whether calls can be made.
func (s State) Up() bool { return state.State(s).Up() }

// ConnectionStatus is a snapshot of the connection to one server.
type ConnectionStatus struct {
	State State
	// Since is when the state began.
	Since time.Time
	// Err is why the state is NotReady, Degraded or Down. It is a connection
	// error, or nil.
	Err error
	// LastProbe is the time of the latest probe, dial or answered call, and LastSuccess is the time of the latest that
	// worked. They are zero if there has been none.
	LastProbe, LastSuccess time.Time
	// Failures counts consecutive failures.
	Failures int
	// BreakerOpen is set while the pool waits to dial again after a failure.
	BreakerOpen bool
}

// Status is a snapshot of a cluster.
type Status struct {
	// ConnectionStatus is the API server's status. If only etcd is used, and it is reached directly, this is the status
	// of a member that is up, or else of the first member.
	ConnectionStatus
	// Members is sorted by node. It is empty until etcd has been asked for.
	Members []MemberStatus
	// EtcdClusterID is the ID of the etcd that the pool treats as this cluster's etcd, or 0 if no member has answered
	// yet. EtcdAccepted is set if [Pool.AcceptEtcd] has chosen that etcd.
	EtcdClusterID uint64
	EtcdAccepted  bool
	// EtcdErr is why no member can be dialled: no credentials, or no route.
	EtcdErr error
	// RefreshErr is set while the pool keeps using older credentials. It says why the present contents of the Secrets
	// are not in use.
	RefreshErr error
	// Expiries says when the credentials in use expire.
	Expiries []kubeconfig.Expiry
}

// MemberStatus is a snapshot of the connection to one etcd member.
type MemberStatus struct {
	ConnectionStatus
	Node string
	// ID is the member ID last reported on this node, or 0.
	ID uint64
	// Etcd identifies the etcd cluster that the member belongs to, or is empty if that is not known yet. It is the same
	// for all cluster keys that lead to that etcd. Unrelated etcd clusters can have the same cluster ID, so the value
	// also depends on the member's CA.
	Etcd string
	// ByTunnel is set if the member is reached through a pod on the node, and not at an address.
	ByTunnel bool
	// ConnectedAt is when the latest connection to the member was taken into use, or zero.
	ConnectedAt time.Time
	// CertificateIssuer and CertificateExpiry describe the serving certificate that the member showed to the latest
	// dial. They are zero before the first, and over plain HTTP.
	CertificateIssuer string
	CertificateExpiry time.Time
}

// Status returns a snapshot of a cluster. It does no I/O, does not start a
// connection, and does not count as use.
func (p *Pool) Status(key types.NamespacedName) Status {
	a := p.held(key)
	if a == nil {
		return Status{ConnectionStatus: ConnectionStatus{State: StateIdle}}
	}
	view := a.cluster.Status()
	status := Status{
		ConnectionStatus: connectionStatus(view.Overall()), Members: make([]MemberStatus, len(view.Members)),
		EtcdClusterID: view.EtcdClusterID, EtcdAccepted: view.EtcdAccepted,
		EtcdErr: asError(view.EtcdErr()), RefreshErr: asError(view.RefreshErr), Expiries: view.Expiries(),
	}
	for i, l := range view.Members {
		status.Members[i] = MemberStatus{
			ConnectionStatus: connectionStatus(l), Node: l.Scope.Node, ID: l.Facts.ID, ByTunnel: l.ByTunnel, ConnectedAt: l.ServesSince,
			CertificateIssuer: l.Certificate.Issuer, CertificateExpiry: l.Certificate.NotAfter,
		}
		if l.Facts.ClusterID != 0 {
			status.Members[i].Etcd = fmt.Sprintf("%x-%x", l.Facts.ClusterID, l.Certificate.IssuerKey)
		}
	}
	return status
}

// held returns the key's active cluster, or nil if there is none or it has ended. Unlike use, it neither starts the
// cluster nor delays its eviction.
func (p *Pool) held(key types.NamespacedName) *activeCluster {
	if h := p.lookup(key); h != nil {
		if a := h.active.Load(); a != nil && a.cluster.Alive() {
			return a
		}
	}
	return nil
}

func connectionStatus(l state.LinkView) ConnectionStatus {
	return ConnectionStatus{
		State: State(l.State), Since: l.Since, Err: asError(l.Err),
		LastProbe: l.LastProbe, LastSuccess: l.LastSuccess, Failures: l.Failures, BreakerOpen: l.BreakerOpen,
	}
}

// asError returns a copy of err that the caller may change. For a nil pointer it returns a nil error, and not an
// interface that holds a nil pointer.
func asError(err *rules.Error) error {
	if err == nil {
		return nil
	}
	return new(*err)
}

// EventType says what has happened. More types may be added.
type EventType string

// The event types.
const (
	// EventConnected means that the cluster's state has become Connected.
	EventConnected = EventType(events.Connected)
	// EventDegraded means that the cluster's state has become Degraded.
	EventDegraded = EventType(events.Degraded)
	// EventDisconnected means that the cluster's state has become Down, or that a cluster that was up is no longer
	// ready or was forgotten. Err says which.
	EventDisconnected = EventType(events.Disconnected)
	// EventStillDown means that the cluster has been disconnected for DownFor.
	EventStillDown = EventType(events.StillDown)
	// EventCredentialsChanged means that other credentials are now in use.
	EventCredentialsChanged = EventType(events.CredentialsChanged)
	// EventMemberUp means that the etcd member on Node has become reachable.
	EventMemberUp = EventType(events.MemberUp)
	// EventMemberDown means that the etcd member on Node has become unreachable, or is no longer among the members that
	// the cluster's [Route] finds.
	EventMemberDown = EventType(events.MemberDown)
)

// Event is a change in a cluster's [Status].
type Event struct {
	Cluster types.NamespacedName
	Type    EventType
	// Node is set for a member's events.
	Node string
	// Err is the connection error that caused the event, if the event reports a failure.
	Err error
	// DownFor is set for EventStillDown. It says which of the durations given to [Pool.Subscribe] has passed.
	DownFor time.Duration
}

// Subscribe returns the events of all clusters, beginning with the present state of each. For each duration in downFor,
// it adds an EventStillDown when a cluster has been disconnected for that long. The channel is closed when ctx ends or
// the pool is closed.
//
// A slow reader delays neither the pool nor other readers. It may miss changes, but never the latest change.
func (p *Pool) Subscribe(ctx context.Context, downFor ...time.Duration) <-chan Event {
	hub, out := p.settings.Hub, make(chan Event)
	s := hub.Subscribe(downFor)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		hub.Unsubscribe(s)
		close(out)
		return out
	}
	p.subscriptions.Go(func() {
		ctx, cancel := task.Until(ctx, p.ctx)
		defer cancel()
		defer close(out)
		defer hub.Unsubscribe(s)
		for e, ok := hub.Next(ctx, s); ok; e, ok = hub.Next(ctx, s) {
			select {
			case out <- Event{Cluster: e.Cluster, Type: EventType(e.Type), Node: e.Node, Err: asError(e.Err), DownFor: e.DownFor}:
			case <-ctx.Done():
			}
		}
	})
	return out
}
