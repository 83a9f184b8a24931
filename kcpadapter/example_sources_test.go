package kcpadapter_test

import (
	"context"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// A controller of Cluster API's Clusters that follows their Nodes, for one shard
// of a fleet.
func ExampleNewWatcher() {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{})
	if err != nil {
		log.Fatal(err)
	}
	cluster := &unstructured.Unstructured{} // or &clusterv1.Cluster{}
	cluster.SetAPIVersion("cluster.x-k8s.io/v1beta2")
	cluster.SetKind("Cluster")
	mine := func(owner client.Object) bool { return owner.GetLabels()["shard"] == "a" }
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: cluster, Filter: mine})
	if err != nil {
		log.Fatal(err)
	}

	nodes := kcpadapter.NewWatcher(pool, "nodes", &corev1.Node{}, func(key types.NamespacedName) handler.TypedEventHandler[*corev1.Node, ctrl.Request] {
		return handler.TypedEnqueueRequestsFromMapFunc(func(context.Context, *corev1.Node) []ctrl.Request {
			return []ctrl.Request{{NamespacedName: key}}
		})
	})
	countNodes := reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
		owner := cluster.DeepCopy()
		if err := mgr.GetClient().Get(ctx, req.NamespacedName, owner); err != nil || !mine(owner) {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		if _, err := nodes.Watch(req.NamespacedName); err != nil {
			return ctrl.Result{}, err
		}
		remote, err := pool.Client(ctx, req.NamespacedName)
		if err != nil {
			return ctrl.Result{}, err
		}
		var list corev1.NodeList
		if err := remote.List(ctx, &list); err != nil {
			return ctrl.Result{}, err
		}
		ctrl.LoggerFrom(ctx).Info("Counted", "nodes", len(list.Items))
		return ctrl.Result{}, nil
	})
	err = ctrl.NewControllerManagedBy(mgr).For(cluster).
		WatchesRawSource(nodes).
		WatchesRawSource(kcpadapter.Events(pool, 5*time.Minute)).
		Complete(kcpadapter.Wrap(countNodes))
	if err != nil {
		log.Fatal(err)
	}
	if err := mgr.Start(ctrl.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}
