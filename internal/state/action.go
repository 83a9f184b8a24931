package state

import (
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Action is something for the driver to do. This file declares every Action. An action whose Urgent field is set goes
// ahead of the pool's routine work.
type Action interface{ action() }

// AwaitAdmission waits at the pool's gate that limits the rate of reads after a failure. Its result is [Admitted].
type AwaitAdmission struct {
	ID     ID
	Urgent bool
}

// ReadProfile begins a refresh. Its result is [ProfileRead].
type ReadProfile struct {
	ID      ID
	Trigger Trigger
	Urgent  bool
}

// Load reads and parses one kind of credentials, as the latest profile says.
type Load[T kubeconfig.API | kubeconfig.Etcd] struct {
	ID ID
	// Previous holds the credentials read last, or nil. The driver returns this pointer if they have not changed.
	Previous *T
	// Live says to bypass caches.
	Live   bool
	Urgent bool
}

// LoadKubeconfig has the result [KubeconfigLoaded].
type LoadKubeconfig struct{ Load[kubeconfig.API] }

// LoadEtcd has the result [EtcdLoaded].
type LoadEtcd struct{ Load[kubeconfig.Etcd] }

// WatchPods watches a route's pods until the job is cancelled. Its results are [PodsListed] and [PodsFailed].
type WatchPods struct {
	ID    ID
	Route PodRoute
}

// Dial opens a connection and makes its greeting, which is one authenticated call. Its result is [Dialled].
type Dial struct {
	ID          ID
	Link        ID
	Credentials Credentials
	Search      rules.Search
	Urgent      bool
	// HeadStart says to begin [View.HeadStart] beside the first attempt.
	HeadStart bool
}

// Probe makes one small call on a connection. Its result is [Probed].
type Probe struct {
	ID, Connection ID
	// First is the question that a probe of an API server asks first. A probe of an etcd member ignores it.
	First rules.Question
}

// Serve gives a link's callers a connection.
type Serve struct{ Link, Connection ID }

// SwapToken keeps Connection in service and gives it the token of the connection From. The machine closes From with its
// next action.
type SwapToken struct{ Connection, From ID }

// Drain closes a connection once the calls on it have ended. Its result is [Drained].
type Drain struct{ ID ID }

// Cancel ends a job at once. Cancelling a dial also closes any connection that the dial has opened or goes on to open.
// Calls on a closed connection fail with Cause.
type Cancel struct {
	ID    ID
	Cause *rules.Error
}

// Trip opens a link's breaker, or counts one more failure if it is open. The driver must then send [Tripped].
type Trip struct {
	Link  ID
	Cause *rules.Error
}

// ResetBreaker closes a link's breaker.
type ResetBreaker struct{ Link ID }

// CountSuccess ends the streak of failures in a link's breaker.
type CountSuccess struct{ Link ID }

// Answer gives a waiter its verdict.
type Answer struct {
	Waiter  Waiter
	Verdict rules.Verdict
}

// CloseTunnels closes the tunnels that callers have opened to pods.
type CloseTunnels struct{ Cause *rules.Error }

// EndAPIHistory discards what discovery has learned from the API server, because the cluster was replaced.
type EndAPIHistory struct{}

// EndEtcdHistory ends callers' watches and keep-alives with Cause.
type EndEtcdHistory struct{ Cause *rules.Error }

// End stops the cluster, and with it this machine.
type End struct {
	Kind  Ending
	Cause *rules.Error
}

// Ending is why a cluster stops.
type Ending int

const (
	// Idle means that nobody uses the cluster. The driver does not stop it if
	// a caller has come since the last Tick.
	Idle Ending = iota + 1
	// Orphaned means that the cluster's Secrets are gone. As after Idle, the cluster starts again on its next use.
	Orphaned
	// Forgotten means that the cluster stops for good.
	Forgotten
)

func (AwaitAdmission) action() {}
func (ReadProfile) action()    {}
func (LoadKubeconfig) action() {}
func (LoadEtcd) action()       {}
func (WatchPods) action()      {}
func (Dial) action()           {}
func (Probe) action()          {}
func (Serve) action()          {}
func (SwapToken) action()      {}
func (Drain) action()          {}
func (Cancel) action()         {}
func (Trip) action()           {}
func (ResetBreaker) action()   {}
func (CountSuccess) action()   {}
func (Answer) action()         {}
func (CloseTunnels) action()   {}
func (EndAPIHistory) action()  {}
func (EndEtcdHistory) action() {}
func (End) action()            {}
