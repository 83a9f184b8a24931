// Package quickstart is the smallest useful controller on the pool.
package quickstart

import (
	"context"
	"time"

	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// Setup checks the etcd of each object of a kind, such as Cluster API's Cluster.
func Setup[T client.Object](mgr ctrl.Manager, kind T) error {
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: kind})
	if err != nil {
		return err
	}
	return ctrl.NewControllerManagedBy(mgr).For(kind).
		WatchesRawSource(kcpadapter.Events(pool)). // An outage or a recovery wakes the controller.
		Complete(reconcile.AsReconciler(mgr.GetClient(), reconciler[T]{etcdadmin.New(pool)}))
}

type reconciler[T client.Object] struct{ admin *etcdadmin.Admin }

func (r reconciler[T]) Reconcile(ctx context.Context, cluster T) (ctrl.Result, error) {
	report, err := r.admin.Inspect(ctx, client.ObjectKeyFromObject(cluster))
	for _, m := range report.Members {
		ctrl.LoggerFrom(ctx).Info("etcd member", "node", m.Node, "health", m.Health)
	}
	// A connection error becomes a requeue, unless the cluster is gone.
	return kcpadapter.Result(ctrl.Result{RequeueAfter: time.Minute}, err)
}
