package kcpadapter

import (
	"context"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// reminderInterval is how often one request's continuing failure is logged.
const reminderInterval = 5 * time.Minute

// Wrap returns a reconciler that passes all that r returns through [Result].
//
// It logs the errors that it absorbs to the reconcile's logger: the first of a
// run for each request, and then one every five minutes. Those in between are
// logged at verbosity 4.
func Wrap[request comparable](r reconcile.TypedReconciler[request]) reconcile.TypedReconciler[request] {
	return &wrapper[request]{inner: r, outages: map[request]outage{}}
}

type wrapper[request comparable] struct {
	inner reconcile.TypedReconciler[request]

	mu sync.Mutex
	// Each of these requests is requeued, so none stays here for good.
	outages map[request]outage
}

// outage is one request's run of absorbed errors.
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

// count records an absorbed error, and reports whether a log line is due.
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
