// Package rules holds the decisions that need no memory: each is a pure function of the facts
// that it is given. The code that does the I/O gathers those facts, asks, and obeys.
//
//   - calls.go: whether a failed call is sent again.
//   - sockets.go: whether a socket may carry a call, and whether a request has been sent.
//   - reply.go and evidence.go: whether an answer is the API server's, and whether the cluster works.
//   - waits.go: how many sockets a dial tries, and how long anything waits.
//   - history.go: whether etcd is still the one that a watch began on.
//   - errors.go: how a failure becomes a connection error.
package rules

import (
	"cmp"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Error is short for the connection error. An Error that the state machine holds or has handed out is never changed:
// [Scope.Wrap] makes the copy that a caller gets.
type Error = remoteerr.RemoteClusterConnectionError

// Scope is what a failure is about.
type Scope struct {
	Cluster string
	Target  remoteerr.Target
	Node    string
}

// Wrap returns cause as a new connection error in the scope. A cause that is a
// connection error already keeps its target, reason and flags.
func (s Scope) Wrap(cause error) *Error {
	found, ok := remoteerr.Find(cause)
	if !ok {
		found = remoteerr.New(s.Target, remoteerr.Classify(cause), cause)
	}
	wrapped := *found
	wrapped.Name, wrapped.Node, wrapped.Target = s.Cluster, s.Node, cmp.Or(found.Target, s.Target)
	if wrapped.RetryAfter <= 0 {
		wrapped.RetryAfter = time.Second
	}
	return &wrapped
}

// Retarget is Wrap for a cause that concerns the whole cluster, such as the cluster's end. The error has the scope's
// target, even if the cause has another target.
func (s Scope) Retarget(cause error) *Error {
	wrapped := s.Wrap(cause)
	wrapped.Target = s.Target
	return wrapped
}

// Errorf returns a connection error in the scope.
func (s Scope) Errorf(reason remoteerr.Reason, format string, args ...any) *Error {
	return s.Wrap(remoteerr.New(s.Target, reason, fmt.Errorf(format, args...)))
}

// StartsAfresh returns a Closed error for work that must start again although the pool still manages its cluster.
func (s Scope) StartsAfresh(why string) *Error {
	return s.Wrap(remoteerr.New(s.Target, remoteerr.Closed, freshStart(why)))
}

// freshStart is the cause in an error from [Scope.StartsAfresh]. Its StartsAfresh method tells remoteerr.IsNotOurs to
// report false.
type freshStart string

func (why freshStart) Error() string { return string(why) }
func (freshStart) StartsAfresh()     {}

// NoSuchTarget marks the cause of a NotManaged error that concerns only etcd, or only the API server.
func NoSuchTarget(cause error) error { return noSuchTarget{cause} }

// noSuchTarget is the cause of a NotManaged error for a cluster that has no etcd, or no API server. kcpadapter.Result
// recognizes it by its NoSuchTarget method.
type noSuchTarget struct{ error }

func (cause noSuchTarget) Unwrap() error { return cause.error }
func (noSuchTarget) NoSuchTarget()       {}

// ForbidsDialling reports whether err says that a server is not to be dialled, rather than that anything has failed.
func ForbidsDialling(err *Error) bool {
	return err.Reason == remoteerr.NotReady || err.Reason == remoteerr.NotManaged
}

// AboutCredentials reports whether other credentials might have worked.
func AboutCredentials(err *Error) bool {
	return err.Reason == remoteerr.Unauthorized || err.Reason == remoteerr.Untrusted
}

// EtcdRestored returns the error for a stream whose etcd has been replaced or restored since the stream began.
func (s Scope) EtcdRestored() *Error {
	return s.StartsAfresh("etcd was replaced or restored from a snapshot: its revisions and leases no longer hold")
}
