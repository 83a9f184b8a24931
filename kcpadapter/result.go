package kcpadapter

import (
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Result turns a failure to reach a cluster into a requeue with a nil error.
// controller-runtime ignores a RequeueAfter that comes with an error, and backs
// off for up to 1000 s instead.
//
// The reconciler's own positive RequeueAfter is kept. Without one, it is the
// shortest RetryAfter among the connection errors. These may be wrapped, joined
// or in Kubernetes' Aggregate, at any depth. If err holds any other error as
// well, result and err are returned as they are.
//
// Result logs nothing: see [Wrap].
func Result(result reconcile.Result, err error) (reconcile.Result, error) {
	wait, ok := retryAfter(err)
	if !ok {
		return result, err
	}
	if result.RequeueAfter <= 0 {
		result.RequeueAfter = wait
	}
	return result, nil
}

// fallbackWait serves an error that was built without a RetryAfter. A zero
// RequeueAfter would drop the request.
const fallbackWait = 5 * time.Second

// requeueable is the one list of the errors that are waited out. It looks at
// err alone, not at what err wraps.
func requeueable(err error) (wait time.Duration, ok bool) {
	if e, ok := err.(*remoteerr.RemoteClusterConnectionError); ok { //nolint:errorlint // retryAfter does the unwrapping.
		return e.RetryAfter, true
	}
	return 0, false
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
	for _, cause := range causes(err) {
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

func causes(err error) []error {
	switch e := err.(type) { //nolint:errorlint // This is the walk over the tree.
	case interface{ Errors() []error }: // Kubernetes' Aggregate
		return e.Errors()
	case interface{ Unwrap() []error }:
		return e.Unwrap()
	case interface{ Unwrap() error }:
		return []error{e.Unwrap()}
	}
	return nil
}
