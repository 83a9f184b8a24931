package main

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// interval is far shorter than an operator's would be, to keep the demo brisk.
const interval = 100 * time.Millisecond

// reconciler inspects each cluster's etcd. A ConfigMap stands in for the custom
// resource that would describe a cluster.
type reconciler struct {
	client client.Client
	admin  *etcdadmin.Admin
	// record takes the place of writing a status.
	record func(pass)
}

// pass is the outcome of one inspection.
type pass struct {
	began   time.Time
	took    time.Duration
	members []etcdadmin.Member
	err     error
}

func addReconciler(mgr ctrl.Manager, record func(pass)) (*etcdpool.Pool, error) {
	// The pool connects when a ConfigMap appears, and lets go when it is gone.
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: &corev1.ConfigMap{}})
	if err != nil {
		return nil, err
	}
	r := &reconciler{client: mgr.GetClient(), admin: etcdadmin.New(pool), record: record}
	return pool, ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).
		WatchesRawSource(kcpadapter.Events(pool)).
		Complete(kcpadapter.Wrap(r))
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	if err := r.client.Get(ctx, req.NamespacedName, &corev1.ConfigMap{}); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}

	p := pass{began: time.Now()}
	report, err := r.admin.Inspect(ctx, req.NamespacedName)
	if remoteerr.IsNotOurs(err) {
		return ctrl.Result{}, nil
	}
	p.took, p.err = time.Since(p.began), err
	if err == nil {
		p.members = report.Members
	}
	r.record(p)
	return ctrl.Result{RequeueAfter: interval}, err
}
