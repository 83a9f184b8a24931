package capi

import (
	"cmp"
	"context"
	"fmt"
	"time"

	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// defaultTimeout is the default of both Cluster API and the pool for an API call.
const defaultTimeout = 10 * time.Second

// SetupWithManager is [New] with the signature of [clustercache.SetupWithManager].
// The result is a [*ClusterCache].
//
// It ignores the context and the controller's options: the pool lives as long as
// the manager, and looks after each cluster without a queue of workers.
func SetupWithManager(_ context.Context, mgr manager.Manager, options clustercache.Options, _ controller.Options) (clustercache.ClusterCache, error) {
	c, err := New(mgr, options)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// New returns a ClusterCache on a new pool, which the manager runs. The manager's
// scheme must have Cluster API's core v1beta2 types.
//
// It translates options for [kcpadapter.NewPool], and then lets each of adjust
// change the result, except for its Owner. SecretClient, which is optional,
// serves the first read of a cluster's Secrets. Later reads go to the manager's
// API server, since a cache may still hold the credentials that have just failed.
//
// In a pod with POD_NAMESPACE, POD_NAME and POD_UID set, the leader looks for
// that pod in each cluster that connects, and reaches the one that has it at the
// in-cluster address.
func New(mgr manager.Manager, options clustercache.Options, adjust ...func(*kcpadapter.Options)) (*ClusterCache, error) {
	translated := translate(options)
	for _, change := range adjust {
		change(&translated)
	}
	translated.Owner = &clusterv1.Cluster{}
	home := newHome(&translated.Pool)

	pool, err := kcpadapter.NewPool(mgr, translated)
	if err != nil {
		return nil, fmt.Errorf("capi: %w", err)
	}
	if home != nil {
		if err := home.setup(mgr, pool); err != nil {
			pool.Close()
			return nil, fmt.Errorf("capi: adding the controller that finds this pod's own cluster: %w", err)
		}
	}
	return &ClusterCache{
		pool:     pool,
		clusters: mgr.GetCache(),
		filter:   translated.Filter,
		timeout:  cmp.Or(translated.Pool.APITimeout, defaultTimeout),
		log:      mgr.GetLogger().WithName("clustercache"),
		watches:  map[watchKey]func() error{},
	}, nil
}

func translate(from clustercache.Options) kcpadapter.Options {
	pool := etcdpool.Options{
		Credentials: kubeconfig.Secrets{Cached: from.SecretClient},
		UserAgent:   from.Client.UserAgent,
		QPS:         from.Client.QPS,
		Burst:       from.Client.Burst,
		APITimeout:  from.Client.Timeout,
		Cache: etcdpool.CacheOptions{
			Uncached:         from.Client.Cache.DisableFor,
			ByObject:         from.Cache.ByObject,
			DefaultTransform: from.Cache.DefaultTransform,
		},
	}
	if from.Cache.SyncPeriod != nil {
		pool.Cache.SyncPeriod = *from.Cache.SyncPeriod
	}
	for _, index := range from.Cache.Indexes {
		pool.Cache.Indexes = append(pool.Cache.Indexes, etcdpool.Index{Object: index.Object, Field: index.Field, Extract: index.ExtractValue})
	}
	return kcpadapter.Options{Pool: pool, Filter: func(owner client.Object) bool {
		if from.WatchFilterValue != "" && owner.GetLabels()[clusterv1.WatchLabel] != from.WatchFilterValue {
			return false
		}
		return from.ClusterFilter == nil || from.ClusterFilter(owner.(*clusterv1.Cluster))
	}}
}
