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

// GetClusterSource returns a source that enqueues mapFunc's requests for a Cluster when the cluster's connection or
// credentials change, or an etcd member that the pool is connected to goes down or comes up. It also enqueues them when
// the cluster has been down for the duration of a [clustercache.WatchForProbeFailure] option. The source begins with
// the present state of each cluster. mapFunc gets one Cluster at a time, and delays no other source.
//
// A getter can connect to a cluster before the manager's cache holds its
// Cluster object. Such a cluster is reported once the object is in the cache.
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

// clusterSource is the source that GetClusterSource returns. To report a cluster it needs both an event from the pool
// and the Cluster object in the manager's cache, and these can arrive in either order. onEvent reports the cluster if
// the object is already there, and onArrival reports it if the pool's status shows that an event has been sent. So
// whichever runs second reports the cluster, and nothing has to be remembered.
type clusterSource struct {
	cache      *ClusterCache
	controller string
	downFor    []time.Duration

	mapping sync.Mutex // held around mapFunc, and for nothing else
	mapFunc func(context.Context, client.Object) []reconcile.Request
}

type requestQueue = workqueue.TypedRateLimitingInterface[reconcile.Request]

func (*clusterSource) String() string { return "remote cluster events" }

// Start does not block. What it starts ends with ctx.
func (s *clusterSource) Start(ctx context.Context, queue requestQueue) error {
	arrivals := source.Kind[client.Object](s.cache.clusters, &clusterv1.Cluster{}, handler.Funcs{CreateFunc: s.onArrival})
	if err := arrivals.Start(ctx, queue); err != nil {
		return err
	}
	s.startRechecks(ctx, queue)
	return kcpadapter.MapEvents(s.cache.pool, s.onEvent, s.downFor...).Start(ctx, queue)
}

// recheckAfter is how soon a cluster is reported again after its etcd was not found healthy.
const recheckAfter = 5 * time.Second

// rechecks holds the clusters that one source is to report again, each at most once.
type rechecks = workqueue.TypedDelayingInterface[client.ObjectKey]

// recheck has every running source report a cluster after recheckAfter. It does not block.
func (c *ClusterCache) recheck(cluster client.ObjectKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for due := range c.rechecks {
		due.AddAfter(cluster, recheckAfter)
	}
}

func (s *clusterSource) startRechecks(ctx context.Context, queue requestQueue) {
	c, due := s.cache, workqueue.NewTypedDelayingQueue[client.ObjectKey]()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rechecks[due] = struct{}{}
	context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.rechecks, due)
		due.ShutDown()
	})
	go func() {
		for cluster, ended := due.Get(); !ended; cluster, ended = due.Get() {
			for _, request := range s.requestsFor(ctx, cluster) {
				queue.Add(request)
			}
			due.Done(cluster)
		}
	}()
}

func (s *clusterSource) onEvent(ctx context.Context, e etcdpool.Event) []reconcile.Request {
	return s.requestsFor(ctx, e.Cluster)
}

func (s *clusterSource) requestsFor(ctx context.Context, key client.ObjectKey) []reconcile.Request {
	cluster := &clusterv1.Cluster{}
	if err := s.cache.clusters.Get(ctx, key, cluster); err != nil {
		if client.IgnoreNotFound(err) != nil && ctx.Err() == nil {
			s.cache.log.Error(err, "Cannot read a Cluster, so a change in its connection is not reported until the manager's cache has it",
				"controller", s.controller, "cluster", key)
		}
		return nil
	}
	return s.requests(ctx, cluster)
}

func (s *clusterSource) onArrival(ctx context.Context, e event.CreateEvent, queue requestQueue) {
	state := s.cache.pool.Status(client.ObjectKeyFromObject(e.Object)).State
	if !state.Up() && state != etcdpool.StateDown {
		return // The pool has yet to send the cluster's first event.
	}
	for _, request := range s.requests(ctx, e.Object.DeepCopyObject().(client.Object)) {
		queue.Add(request)
	}
}

func (s *clusterSource) requests(ctx context.Context, cluster client.Object) []reconcile.Request {
	// The filter is applied here because a raw source bypasses the controller's predicates,
	// and the pool sends one last event for a Cluster that no longer passes the filter.
	if s.cache.filter != nil && !s.cache.filter(cluster) {
		return nil
	}
	s.mapping.Lock()
	defer s.mapping.Unlock()
	return s.mapFunc(ctx, cluster)
}
