package capi

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// GetClusterSource returns a source that enqueues what mapFunc makes of a Cluster
// when its connection or its credentials change, and when it has been down for
// each [clustercache.WatchForProbeFailure]. It begins with the present state of
// each cluster. mapFunc gets one Cluster at a time, and delays no other source.
//
// A getter can connect to a cluster before the manager's cache holds its Cluster.
// That one is reported when the cache has it.
func (c *ClusterCache) GetClusterSource(controllerName string, mapFunc func(context.Context, client.Object) []reconcile.Request, options ...clustercache.GetClusterSourceOption) source.Source {
	s := &clusterSource{cache: c, controller: controllerName, mapFunc: mapFunc}
	for _, option := range options {
		switch d := option.(type) {
		case clustercache.WatchForProbeFailure:
			s.downFor = append(s.downFor, time.Duration(d))
		case *clustercache.WatchForProbeFailure:
			s.downFor = append(s.downFor, time.Duration(*d))
		default:
			c.log.Info("Ignoring an unknown option of GetClusterSource", "controller", controllerName, "option", option)
		}
	}
	return s
}

// clusterSource reports a cluster on the pool's events, and when its Cluster
// arrives in the manager's cache. Each of the two looks for the other, so
// whichever comes second finds both, and nothing has to be remembered.
type clusterSource struct {
	cache      *ClusterCache
	controller string
	downFor    []time.Duration

	mapping sync.Mutex // held around mapFunc, and for nothing else
	mapFunc func(context.Context, client.Object) []reconcile.Request
}

type requestQueue = workqueue.TypedRateLimitingInterface[reconcile.Request]

func (*clusterSource) String() string { return "remote cluster events" }

// Start does not block. What it starts ends with ctx, the pool or the manager's cache.
func (s *clusterSource) Start(ctx context.Context, queue requestQueue) error {
	arrivals := source.Kind[client.Object](s.cache.clusters, &clusterv1.Cluster{}, handler.Funcs{CreateFunc: s.onArrival})
	if err := arrivals.Start(ctx, queue); err != nil {
		return err
	}
	return kcpadapter.MapEvents(s.cache.pool, s.onEvent, s.downFor...).Start(ctx, queue)
}

func (s *clusterSource) onEvent(ctx context.Context, e etcdpool.Event) []reconcile.Request {
	if e.Node != "" {
		return nil
	}
	cluster := &clusterv1.Cluster{}
	if err := s.cache.clusters.Get(ctx, e.Cluster, cluster); err != nil {
		if client.IgnoreNotFound(err) != nil && ctx.Err() == nil {
			s.cache.log.Error(err, "Cannot read a Cluster, so a change in its connection is not reported until the manager's cache has it",
				"controller", s.controller, "cluster", e.Cluster)
		}
		return nil
	}
	return s.requests(ctx, cluster)
}

func (s *clusterSource) onArrival(ctx context.Context, e event.CreateEvent, queue requestQueue) {
	state := s.cache.pool.Status(client.ObjectKeyFromObject(e.Object)).State
	if !state.Up() && state != etcdpool.StateDown {
		return // Its first event is yet to come.
	}
	for _, request := range s.requests(ctx, e.Object.DeepCopyObject().(client.Object)) {
		queue.Add(request)
	}
}

func (s *clusterSource) requests(ctx context.Context, cluster client.Object) []reconcile.Request {
	// A raw source bypasses the controller's predicates, and a Cluster that leaves
	// the filter has a last event.
	if s.cache.filter != nil && !s.cache.filter(cluster) {
		return nil
	}
	s.mapping.Lock()
	defer s.mapping.Unlock()
	return s.mapFunc(ctx, cluster)
}
