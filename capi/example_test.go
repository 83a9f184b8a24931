package capi_test

import (
	"context"
	"log"
	"time"

	"k8s.io/client-go/kubernetes/scheme"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

var (
	mgr        manager.Manager
	reconciler struct{ ClusterCache clustercache.ClusterCache }
)

// Only the name of the package differs from a provider's present code.
func ExampleSetupWithManager() {
	if err := clusterv1.AddToScheme(scheme.Scheme); err != nil {
		log.Fatal(err)
	}
	clusterCache, err := capi.SetupWithManager(context.Background(), mgr, clustercache.Options{
		SecretClient: mgr.GetAPIReader(),
		Client:       clustercache.ClientOptions{UserAgent: "my-provider"},
	}, controller.Options{})
	if err != nil {
		log.Fatal(err)
	}
	reconciler.ClusterCache = clusterCache
}

// One pool serves both the reconcilers that take a ClusterCache and etcd.
func ExampleNew() {
	clusterCache, err := capi.New(mgr, clustercache.Options{}, func(o *kcpadapter.Options) {
		o.Namespaces = []string{"fleet"}
		o.Pool.ProbeTimeout = 15 * time.Second
	})
	if err != nil {
		log.Fatal(err)
	}
	reconciler.ClusterCache = clusterCache
	admin := etcdadmin.New(clusterCache.Pool())

	// In a reconciler:
	report, err := admin.Inspect(context.Background(), client.ObjectKey{Namespace: "fleet", Name: "edge-1"})
	if err != nil {
		log.Fatal(err)
	}
	log.Println("quorum:", report.Quorum)
}
