package capi_test

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// These are the manual's fragments of code that need Cluster API.

var _ = func(ctx context.Context, options clustercache.Options, controllerOptions controller.Options) (clustercache.ClusterCache, error) {
	clusterCache, err := capi.SetupWithManager(ctx, mgr, options, controllerOptions)
	return clusterCache, err
}

var _ = func(clusterCache *capi.ClusterCache) {
	_ = struct {
		EtcdHealthFunc func(context.Context, client.ObjectKey, []string) map[string]metav1.Condition
		EtcdClientFunc func(context.Context, client.ObjectKey, []string) (*etcd.Client, error)
	}{
		EtcdClientFunc: clusterCache.EtcdClient,
		EtcdHealthFunc: clusterCache.EtcdMemberConditions,
	}
}

var _ = func() (*etcdpool.Pool, error) {
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: &clusterv1.Cluster{}})
	return pool, err
}
