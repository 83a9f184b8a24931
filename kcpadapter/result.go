package kcpadapter

import (
	"context"
	"errors"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/errtree"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Result turns a failure to reach a cluster into a requeue with a nil error.
// controller-runtime ignores a RequeueAfter that comes with an error, and backs
// off for up to 1000 s instead. A [remoteerr.OverloadError] is requeued likewise.
//
// It does the same for a change to etcd that is worth asking for again: after 1
// s for an [etcdadmin.OutcomeUnknownError], 5 s for an [etcdadmin.NotYetError]
// and 20 s for an [etcdadmin.UnsafeError]. If such an error wraps a connection
// error, the wait is at least the connection error's RetryAfter.
//
// The reconciler's own positive RequeueAfter is kept. Otherwise RequeueAfter is
// the shortest wait among the errors, which may be wrapped, joined or in
// Kubernetes' Aggregate, at any depth. If err holds any other error as well,
// result and err are returned as they are.
//
// For a cluster that is gone or filtered out (see [remoteerr.IsNotOurs]), the result is empty and
// the error nil. If the cluster comes back, [Events] wakes the controller. If the cluster's profile
// merely has no etcd, or no kubeconfig, the error is nil and the reconciler's own result is kept.
//
// Result logs nothing: see [Wrap].
func Result(result reconcile.Result, err error) (reconcile.Result, error) {
	if remoteerr.IsNotOurs(err) {
		if _, stillOurs := errors.AsType[noSuchTarget](err); stillOurs {
			return result, nil
		}
		return reconcile.Result{}, nil
	}
	wait, ok := retryAfter(err)
	if !ok {
		return result, err
	}
	if result.RequeueAfter <= 0 {
		result.RequeueAfter = wait
	}
	return result, nil
}

// noSuchTarget marks the cause of a NotManaged error for a target that the cluster's profile does not have.
type noSuchTarget interface {
	error
	NoSuchTarget()
}

const (
	// fallbackWait is the wait for an error that was built without a RetryAfter. With a zero RequeueAfter, the request
	// would not be requeued at all.
	fallbackWait = 5 * time.Second
	// outcomeWait is short, since the cluster may be halfway through a change.
	outcomeWait = time.Second
	// notYetWait is how long etcd's members must have been connected to each other before etcd accepts a change of
	// membership.
	notYetWait = 5 * time.Second
	// unsafeWait is long, since a member has to recover or be repaired first.
	unsafeWait = 20 * time.Second
)

// requeueable returns the wait for each type of error that Result turns into a requeue, and
// is the only list of those types. It goes by the type of err alone, not of what err wraps.
func requeueable(err error) (wait time.Duration, ok bool) {
	switch e := err.(type) { //nolint:errorlint // retryAfter does the unwrapping.
	case *remoteerr.RemoteClusterConnectionError:
		return e.RetryAfter, true
	case *remoteerr.OverloadError:
		return e.RetryAfter, true
	case *etcdadmin.OutcomeUnknownError:
		wait = outcomeWait
	case *etcdadmin.NotYetError:
		wait = notYetWait
	case *etcdadmin.UnsafeError:
		wait = unsafeWait
	default:
		return 0, false
	}
	if failure, ok := remoteerr.Find(err); ok {
		wait = max(wait, failure.RetryAfter)
	}
	return wait, true
}

// retryAfter returns the shortest wait in err, if every branch of err leads to a
// requeueable error.
func retryAfter(err error) (shortest time.Duration, ok bool) {
	if wait, ok := requeueable(err); ok {
		if wait <= 0 {
			wait = fallbackWait
		}
		return wait, true
	}
	causes, joined := errtree.Members(err)
	if !joined {
		causes = []error{errors.Unwrap(err)}
	}
	for _, cause := range causes {
		if cause == nil {
			continue
		}
		wait, ok := retryAfter(cause)
		if !ok {
			return 0, false
		}
		if shortest == 0 || wait < shortest {
			shortest = wait
		}
	}
	return shortest, shortest > 0
}

// reminderInterval is how often one request's continuing failure is logged.
const reminderInterval = 5 * time.Minute

// Wrap returns a reconciler that passes all that r returns through [Result].
//
// It logs the errors that Result turns into a requeue to the reconcile's logger. While a request keeps failing, the
// first error is logged, and then one error every five minutes. The errors in between are logged at verbosity 4.
func Wrap[request comparable](r reconcile.TypedReconciler[request]) reconcile.TypedReconciler[request] {
	return &wrapper[request]{inner: r, outages: map[request]outage{}}
}

type wrapper[request comparable] struct {
	inner reconcile.TypedReconciler[request]

	mu sync.Mutex
	// Every request in outages has been requeued and will be reconciled again, so no entry stays for good.
	outages map[request]outage
}

// outage tracks one request's consecutive errors that Result has turned into a requeue.
type outage struct {
	attempts int
	logged   time.Time
}

func (w *wrapper[request]) Reconcile(ctx context.Context, req request) (reconcile.Result, error) {
	result, cause := w.inner.Reconcile(ctx, req)
	result, err := Result(result, cause)
	logger := log.FromContext(ctx)
	if cause != nil && err == nil && result.RequeueAfter == 0 {
		logger.Info("Letting go of the remote cluster", "cause", cause.Error())
	}
	if cause == nil || err != nil || result.RequeueAfter == 0 {
		w.forget(req)
		return result, err
	}
	attempts, due := w.count(req)
	if !due {
		logger = logger.V(4)
	}
	logger.Info("Waiting for the remote cluster", "cause", cause.Error(), "requeueAfter", result.RequeueAfter, "attempts", attempts)
	return result, nil
}

// count records an error that Result has turned into a requeue, and reports whether a log line is due.
func (w *wrapper[request]) count(req request) (attempts int, due bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	o := w.outages[req]
	o.attempts++
	due = o.attempts == 1 || time.Since(o.logged) >= reminderInterval
	if due {
		o.logged = time.Now()
	}
	w.outages[req] = o
	return o.attempts, due
}

func (w *wrapper[request]) forget(req request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.outages, req)
}
