// Package remoteerr defines the one error that stands for "the remote cluster
// could not be reached", and tells its causes apart.
//
// What a server answered (NotFound, Conflict, Forbidden, no leader) is never
// such an error, and neither is the caller's own cancellation.
package remoteerr

import (
	"errors"
	"strings"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/errtree"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// Target is the part of a cluster that could not be reached.
type Target string

// The targets.
const (
	// APIServer is the cluster's kube-apiserver. It is also the target when an
	// etcd call fails because the API server, which carries the tunnel, is out
	// of reach.
	APIServer Target = "APIServer"
	// Etcd is the cluster's etcd, or one of its members.
	Etcd Target = "Etcd"
)

// Reason says why a connection failed. More reasons may be added, so a switch
// over them needs a default.
type Reason string

// The reasons.
const (
	// CredentialsMissing means that the Secret or its key is not there, or
	// cannot be read right now.
	CredentialsMissing Reason = "CredentialsMissing"
	// CredentialsInvalid means that the Secret is there and cannot be used.
	CredentialsInvalid Reason = "CredentialsInvalid"
	// Unauthorized means that the server rejected our token or certificate, or
	// forbids every request.
	Unauthorized Reason = "Unauthorized"
	// Untrusted means that the server's certificate did not verify.
	Untrusted Reason = "Untrusted"
	// Refused means that the host was reached and nothing listens. For etcd it also covers a tunnel whose far end
	// reports that nothing listens on the pod's port.
	Refused Reason = "Refused"
	// Unreachable covers DNS failures, no route, a reset, a balancer with no
	// ready server, a gateway that has lost the cluster, an answer that is not
	// the API server's, and a cluster with no known etcd member.
	Unreachable Reason = "Unreachable"
	// Timeout means that no answer came in time.
	Timeout Reason = "Timeout"
	// StorageUnavailable means that the API server answers but cannot reach its etcd, and that the pool has found no
	// working API server behind the same address.
	StorageUnavailable Reason = "StorageUnavailable"
	// CacheNotSynced means that the cluster answers, but an informer's list or watch has not caught up.
	CacheNotSynced Reason = "CacheNotSynced"
	// TunnelFailed means that the API server answered, but the pod, the
	// kubelet or RBAC stopped the port-forward.
	TunnelFailed Reason = "TunnelFailed"
	// TooLarge means that the cluster has sent more than the pool's limits allow, or has too many etcd members. The
	// error names the limit.
	TooLarge Reason = "TooLarge"
	// NotReady means that the cluster is still being provisioned.
	NotReady Reason = "NotReady"
	// NotManaged means that the cluster is filtered out of this pool, or is
	// configured to have no such target.
	NotManaged Reason = "NotManaged"
	// Closed means that the cluster was forgotten, deleted, evicted, replaced or
	// restored, or that the pool was closed.
	Closed Reason = "Closed"
)

// ErrConnection matches every [RemoteClusterConnectionError] in [errors.Is].
var ErrConnection = errors.New("remote cluster connection error")

// RemoteClusterConnectionError is a failure to reach a remote cluster. A
// pointer to it is the error.
type RemoteClusterConnectionError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Err is the real cause. Unwrap returns it.
	Err error
	// Target is what could not be reached.
	Target Target
	// Node is the name of the member's node if the error concerns one etcd member, and is otherwise empty.
	Node string
	// Reason classifies Err.
	Reason Reason
	// MaybeSent reports that the server may have acted on the request.
	MaybeSent bool
	// BreakerOpen reports that nothing was attempted. Reason and Err are then
	// those of the last attempt.
	BreakerOpen bool
	// RetryAfter is how long to wait before another try. It is always positive.
	RetryAfter time.Duration
}

// defaultRetryAfter is the RetryAfter of a failure for which the pool has scheduled no retry.
const defaultRetryAfter = 5 * time.Second

// New returns a connection error for a target, with a default RetryAfter and no
// Name: the pool adds that. Credential sources and dialers use it to choose
// the Reason that callers see.
func New(target Target, reason Reason, cause error) *RemoteClusterConnectionError {
	return &RemoteClusterConnectionError{Target: target, Reason: reason, Err: cause, RetryAfter: defaultRetryAfter}
}

// Error names the cluster, the target, the reason and the cause, on one line. A cause
// may quote a server, so its control characters are replaced and about 4 KiB of it are kept.
func (e *RemoteClusterConnectionError) Error() string {
	var b strings.Builder
	if e.Name != "" {
		b.WriteString("cluster " + e.Name + ": ")
	}
	b.WriteString("cannot reach " + e.subject() + " (" + string(e.Reason))
	if e.BreakerOpen {
		b.WriteString(", breaker open")
	}
	if e.MaybeSent {
		b.WriteString(", request may have been sent")
	}
	b.WriteString(")")
	if e.Err != nil {
		b.WriteString(": " + printable.Cause(e.Err))
	}
	return b.String()
}

func (e *RemoteClusterConnectionError) subject() string {
	switch {
	case e.Target == Etcd && e.Node != "":
		return "etcd on " + e.Node
	case e.Target == Etcd:
		return "etcd"
	case e.Node != "":
		return "the API server, on the way to etcd on " + e.Node
	default:
		return "the API server"
	}
}

// Unwrap returns the real cause.
func (e *RemoteClusterConnectionError) Unwrap() error { return e.Err }

// Is reports whether target is [ErrConnection].
func (e *RemoteClusterConnectionError) Is(target error) bool { return target == ErrConnection }

// Find returns the first connection error in err. Unlike [errors.As] it also
// looks inside Kubernetes' Aggregate, at any depth.
func Find(err error) (*RemoteClusterConnectionError, bool) {
	return errtree.Find[*RemoteClusterConnectionError](err)
}

// IsNotOurs reports whether err says only that a cluster, or the part of it that
// was asked for, is not for this pool to reach: it is filtered out, forgotten or
// deleted, or the pool is closed. Waiting does not mend that, so a reconciler
// should return with no error and no requeue. Every other connection error is worth
// another try, even if its reason is Closed because of an eviction or a restore.
//
// If err joins several errors, all of them must say so.
func IsNotOurs(err error) bool {
	if failure, ok := err.(*RemoteClusterConnectionError); ok { //nolint:errorlint // IsNotOurs unwraps err itself, below.
		_, stillOurs := errors.AsType[freshStart](failure.Err)
		return failure.Reason == NotManaged || failure.Reason == Closed && !stillOurs
	}
	causes, joined := errtree.Members(err)
	if !joined {
		causes = []error{errors.Unwrap(err)}
	}
	found := false
	for _, cause := range causes {
		if cause == nil {
			continue
		}
		if !IsNotOurs(cause) {
			return false
		}
		found = true
	}
	return found
}

// freshStart marks a cause of Closed, such as an eviction or a restore, after which the pool starts the cluster afresh.
type freshStart interface {
	error
	StartsAfresh()
}

// OverloadError is a call that the pool did not send, because the cluster's
// rate limit would have admitted it too late. A pointer to it is the error.
//
// It is not a connection error: it says that the program makes too many calls,
// and nothing about the cluster. It matches context.DeadlineExceeded if the
// call had too little time left.
type OverloadError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Err says how long the queue was. Unwrap returns it.
	Err error
	// RetryAfter is how long to wait before another try. It is always positive.
	RetryAfter time.Duration
}

// Error names the cluster and the cause.
func (e *OverloadError) Error() string {
	text := "too many API calls, so this one was not sent"
	if e.Name != "" {
		text = "cluster " + e.Name + ": " + text
	}
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return text
}

// Unwrap returns the cause.
func (e *OverloadError) Unwrap() error { return e.Err }
