package etcdpool

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// State is how a connection stands. More states may be added.
type State string

// The states.
const (
	// StateIdle means that the pool holds nothing for the cluster.
	StateIdle State = "Idle"
	// StateNotReady means that the pool may not dial: the cluster is being
	// provisioned or is not this pool's.
	StateNotReady State = "NotReady"
	// StateConnecting means that the first dial is under way.
	StateConnecting State = "Connecting"
	// StateConnected means that all is well.
	StateConnected State = "Connected"
	// StateDegraded means that the held connection works and new ones fail.
	StateDegraded State = "Degraded"
	// StateDown means that calls fail at once while the pool reconnects.
	StateDown State = "Down"
)

// Up reports whether calls can be made.
func (s State) Up() bool { return s == StateConnected || s == StateDegraded }

// ConnectionStatus is a snapshot of the connection to one server.
type ConnectionStatus struct {
	State State
	// Since is when the state began.
	Since time.Time
	// Err is why the state is NotReady, Degraded or Down. It is a connection
	// error, or nil.
	Err error
	// LastProbe is the latest probe, dial or answered call, and LastSuccess the
	// latest that worked. They are zero if there has been none.
	LastProbe, LastSuccess time.Time
	// Failures counts those in a row.
	Failures int
	// BreakerOpen is set while the pool waits to dial again after a failure.
	BreakerOpen bool
}

// Status is a snapshot of a cluster.
type Status struct {
	// ConnectionStatus is that of the API server. If only etcd is used, and
	// directly, it is that of a member that is up, or else of the first.
	ConnectionStatus
	// Members is sorted by node. It is empty until etcd has been asked for.
	Members []MemberStatus
	// EtcdErr is why no member can be dialled: no credentials, or no route.
	EtcdErr error
	// RefreshErr is why what the Secrets hold now is not in use, while older
	// credentials are.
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
}

// Status returns a snapshot of a cluster. It does no I/O, does not start a
// connection, and does not count as use.
func (p *Pool) Status(key types.NamespacedName) Status {
	if r := p.lookup(key).running(); r != nil {
		return r.status()
	}
	return Status{ConnectionStatus: ConnectionStatus{State: StateIdle}}
}

func (r *run) status() Status {
	api := r.api.Status()
	members, etcdErr := r.etcd.Status()
	status := Status{ConnectionStatus: connectionStatus(api), EtcdErr: asError(etcdErr), Members: make([]MemberStatus, len(members))}
	rejected := cmp.Or(r.refresher.api.unusable.Load(), api.Rejected, r.refresher.etcd.unusable.Load())
	for i, m := range members {
		status.Members[i] = MemberStatus{ConnectionStatus: connectionStatus(m.Status), Node: m.Node, ID: m.ID}
		rejected = cmp.Or(rejected, m.Rejected)
	}
	status.RefreshErr = asError(rejected)

	if !r.refresher.usesAPI() {
		switch up := slices.IndexFunc(status.Members, func(m MemberStatus) bool { return m.State.Up() }); {
		case len(members) > 0:
			status.ConnectionStatus = status.Members[max(up, 0)].ConnectionStatus
		case etcdErr != nil && !gated(etcdErr):
			status.State, status.Err = StateDown, status.EtcdErr
		case etcdErr != nil:
			status.State, status.Err = StateNotReady, status.EtcdErr
		}
	}

	if credentials := r.api.Current().Kubeconfig; credentials != nil {
		status.Expiries = credentials.Expiries()
	}
	if credentials := r.etcd.Current(); credentials != nil {
		status.Expiries = append(status.Expiries, credentials.Expiries()...)
	}
	return status
}

func connectionStatus(s keeper.Status) ConnectionStatus {
	return ConnectionStatus{
		State: State(s.State), Since: s.Since, Err: asError(s.Err),
		LastProbe: s.LastProbe, LastSuccess: s.LastSuccess, Failures: s.Failures, BreakerOpen: s.BreakerOpen,
	}
}

// asError returns a copy that the caller may change, or a true nil.
func asError(err *keeper.Error) error {
	if err == nil {
		return nil
	}
	return new(*err)
}

// member returns the zero value for a node that has none.
func (s *Status) member(node string) MemberStatus {
	if i := slices.IndexFunc(s.Members, func(m MemberStatus) bool { return m.Node == node }); i >= 0 {
		return s.Members[i]
	}
	return MemberStatus{}
}
