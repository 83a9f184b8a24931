package docs

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// These are the manual's fragments of code, with what they need to compile.

var _ = func(pool *etcdpool.Pool, builder *ctrl.Builder, req ctrl.Request, predicates []predicate.TypedPredicate[*corev1.Node],
	handlerFor func(types.NamespacedName) handler.TypedEventHandler[*corev1.Node, ctrl.Request],
) (*etcdpool.Watch, error) {
	nodes := kcpadapter.NewWatcher(pool, "nodes", &corev1.Node{}, handlerFor, predicates...)
	builder.WatchesRawSource(nodes)

	// In Reconcile, on every pass:
	watch, err := nodes.Watch(req.NamespacedName)
	return watch, err
}

var _ = func(ctx context.Context, pool *etcdpool.Pool, admin *etcdadmin.Admin, key types.NamespacedName, in kcpadapter.ConditionInput) (kcpadapter.Conditions, ctrl.Result) {
	expected, previous := in.Expected, in.Previous
	report, err := admin.Inspect(ctx, key)
	conditions, graceLeft := kcpadapter.EtcdConditions(kcpadapter.ConditionInput{
		Report: report, Err: err, Expected: expected, Previous: previous, Connection: pool.Status(key),
	})
	// Store conditions.Cluster, .Members and .DownSince. If graceLeft > 0, requeue no later than that.
	return conditions, ctrl.Result{RequeueAfter: graceLeft}
}

var _ = func() etcdpool.Route {
	route := etcdpool.PortForward{Fallback: &etcdpool.Direct{Endpoints: []etcdpool.Endpoint{
		{Node: "cp-1", Address: "10.0.0.11:2379"},
		{Node: "cp-2", Address: "10.0.0.12:2379"},
	}}}
	return route
}

var _ = func(t *testing.T) (ctrl.Manager, error) {
	management := pooltest.NewManagement(t, "config/crd/*.yaml")
	c := pooltest.New(t, pooltest.Options{Stacked: true})
	c.Publish(management)

	mgr, err := ctrl.NewManager(management, ctrl.Options{Metrics: server.Options{BindAddress: "0"}})
	return mgr, err
}
