// Command operator reports the health of remote clusters' etcd on ControlPlane
// objects, and scales, replaces and repairs their machines. See README.md.
package main

import (
	"context"
	"flag"
	"log"
	"os/exec"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// defaultNamespace is the only one in which config/rbac.yaml allows anything.
const defaultNamespace = "etcdpool-example"

type settings struct {
	namespace   string
	shard       shard
	grace       time.Duration
	providerFor func(cluster types.NamespacedName) provider // nil if machines are left alone
}

func main() {
	var s settings
	flag.StringVar(&s.namespace, "namespace", defaultNamespace, "where the ControlPlanes, their Secrets and the operator's Leases are")
	flag.DurationVar(&s.grace, "grace", 5*time.Minute, "how long the last known conditions stand in an outage")
	flag.Func("machines", "the `program` that lists, creates, starts and deletes machines", func(name string) error {
		path, err := exec.LookPath(name)
		s.providerFor = func(cluster types.NamespacedName) provider { return program{path, cluster} }
		return err
	})
	flag.Func("shard", "look after only the ControlPlanes whose label "+shardLabel+" is `name`", func(name string) (err error) {
		s.shard, err = parseShard(name)
		return err
	})
	flag.Parse()
	ctrl.SetLogger(klog.Background())
	if err := run(ctrl.SetupSignalHandler(), ctrl.GetConfigOrDie(), ctrl.Options{}, s); err != nil {
		log.Fatal(err)
	}
}

// run blocks until ctx has ended and the manager has stopped.
func run(ctx context.Context, config *rest.Config, options ctrl.Options, s settings) (err error) {
	if options.Scheme, err = newScheme(); err != nil {
		return err
	}
	options.Cache.DefaultNamespaces = map[string]cache.Config{s.namespace: {}}
	options.Cache.ByObject = map[client.Object]cache.ByObject{&ControlPlane{}: {Label: s.shard.selector()}}
	options.Metrics.BindAddress = "0"
	options.LeaderElection, options.LeaderElectionReleaseOnCancel = true, true
	options.LeaderElectionNamespace, options.LeaderElectionID = s.namespace, s.shard.election()
	mgr, err := ctrl.NewManager(config, options)
	if err != nil {
		return err
	}
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: &ControlPlane{}, Filter: s.shard.has, Namespaces: []string{s.namespace}})
	if err != nil {
		return err
	}
	defer pool.Close() // In case the manager never starts.

	// Without shards, the election leaves one process to change etcd. With them,
	// two leaders may both have a cluster while its label moves.
	var locker etcdadmin.Locker
	if s.shard != "" {
		if locker, err = kcpadapter.NewLeaseLocker(config, kcpadapter.LeaseOptions{}); err != nil {
			return err
		}
	}
	admin := etcdadmin.New(pool, etcdadmin.WithLocker(locker))

	nodes := kcpadapter.NewWatcher(pool, "nodes", &corev1.Node{}, enqueueCluster, predicate.TypedLabelChangedPredicate[*corev1.Node]{})
	r := &reconciler{client: mgr.GetClient(), live: mgr.GetAPIReader(), pool: pool, admin: admin, nodes: nodes, settings: s}
	err = ctrl.NewControllerManagedBy(mgr).For(&ControlPlane{}).
		WatchesRawSource(nodes).
		WatchesRawSource(kcpadapter.Events(pool)).
		Complete(kcpadapter.Wrap(r))
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func enqueueCluster(key types.NamespacedName) handler.TypedEventHandler[*corev1.Node, ctrl.Request] {
	return handler.TypedEnqueueRequestsFromMapFunc(func(context.Context, *corev1.Node) []ctrl.Request {
		return []ctrl.Request{{NamespacedName: key}}
	})
}
