package docs

import (
	"context"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/source"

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

var _ = func(ctx context.Context, pool *etcdpool.Pool, key types.NamespacedName, id uint64) (err error) {
	admin := etcdadmin.New(pool)

	report, err := admin.Inspect(ctx, key)
	if err == nil && report.MayRemove(id).Allowed { // The verdict does no I/O.
		err = admin.Remove(ctx, key, id)
	}
	return err
}

var _ = func() etcdpool.Route {
	route := etcdpool.PortForward{Fallback: &etcdpool.Direct{Endpoints: []etcdpool.Endpoint{
		{Node: "cp-1", Address: "10.0.0.11:2379"},
		{Node: "cp-2", Address: "10.0.0.12:2379"},
	}}}
	return route
}

var _ = func(ctx context.Context, c *pooltest.Cluster, admin *etcdadmin.Admin, check func(error)) {
	err := c.CreateMachine(ctx, "cp-4")
	check(err)
	id, err := admin.AddLearner(ctx, c.Key, c.Machines()[3].PeerURL)
	check(err)
	report, err := admin.Inspect(ctx, c.Key)
	check(err)
	initialCluster, err := report.InitialCluster(id, "cp-4")
	check(err)
	check(c.StartMachine(ctx, "cp-4", initialCluster))
}

var _ = func(t *testing.T) (ctrl.Manager, error) {
	management := pooltest.NewManagement(t, "config/crd/*.yaml")
	c := pooltest.New(t, pooltest.Options{Stacked: true})
	c.Publish(management)

	mgr, err := ctrl.NewManager(management, ctrl.Options{Metrics: server.Options{BindAddress: "0"}})
	return mgr, err
}

var _ = func(pool *etcdpool.Pool, key types.NamespacedName) (dynamic.Interface, error) {
	untyped, err := dynamic.NewForConfig(pool.StableConfig(key))
	return untyped, err
}

var _ = func(mgr ctrl.Manager, builder *ctrl.Builder, pool *etcdpool.Pool, key types.NamespacedName, onNodes handler.TypedEventHandler[*corev1.Node, ctrl.Request]) error {
	remote := kcpadapter.Cluster(pool, key)
	builder.WatchesRawSource(source.Kind(remote.GetCache(), &corev1.Node{}, onNodes))
	err := mgr.Add(remote)
	return err
}

var _ = func(ctx context.Context, pool *etcdpool.Pool, key, pod types.NamespacedName) error {
	err := pool.Exec(ctx, key, pod, etcdpool.ExecOptions{Command: []string{"etcdctl", "version"}, Stdout: os.Stdout})
	return err
}

var _ = func(config *rest.Config, owner client.Object, name string, check func(error)) *etcdadmin.Admin {
	shard := labels.SelectorFromSet(labels.Set{"example.com/shard": name})
	mgr, err := ctrl.NewManager(config, ctrl.Options{
		LeaderElection: true, LeaderElectionID: "operator-" + name, LeaderElectionNamespace: "operators",
		Cache: cache.Options{ByObject: map[client.Object]cache.ByObject{owner: {Label: shard}}},
	})
	check(err)
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{
		Owner:  owner,
		Filter: func(o client.Object) bool { return shard.Matches(labels.Set(o.GetLabels())) },
	})
	check(err)

	locker, err := kcpadapter.NewLeaseLocker(mgr.GetConfig(), kcpadapter.LeaseOptions{})
	check(err)
	admin := etcdadmin.New(pool, etcdadmin.WithLocker(locker))
	return admin
}
