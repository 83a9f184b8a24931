package capi

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// watchKey names one Watcher on one cluster.
type watchKey struct {
	// shared is the pool's cache for the cluster, and identifies the cluster here. A cluster that is forgotten and used
	// again gets a new cache, so its watchers get new keys and are started again.
	shared cache.Cache
	name   string
}

// Watch starts watcher, unless the cluster already has a watcher of that name. Call it on every
// pass: a watch lasts through outages, rotations and evictions, and is started again after the
// pool has forgotten the cluster. Like the getters, Watch fails while the cluster is down.
func (c *ClusterCache) Watch(ctx context.Context, cluster client.ObjectKey, watcher clustercache.Watcher) error {
	if watcher == nil || watcher.Name() == "" {
		return errors.New("capi: Watch needs a watcher with a name")
	}
	shared, err := c.pool.Cache(ctx, cluster)
	if err == nil {
		err = c.starter(ctx, cluster, watchKey{shared, watcher.Name()}, watcher)()
	}
	if errors.Is(err, errForgotten) {
		return c.Watch(ctx, cluster, watcher)
	}
	if err != nil {
		return fmt.Errorf("starting the watch %q of %T: %w", watcher.Name(), watcher.Object(), mark(err))
	}
	return nil
}

var errForgotten = errors.New("the cluster was forgotten meanwhile")

// starter returns a function that starts a watcher once, and gives all callers the result.
func (c *ClusterCache) starter(ctx context.Context, cluster client.ObjectKey, key watchKey, watcher clustercache.Watcher) func() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watches[key] == nil {
		c.watches[key] = sync.OnceValue(func() error {
			err := c.start(ctx, cluster, key, watcher)
			if err != nil {
				c.drop(key)
			}
			return err
		})
	}
	return c.watches[key]
}

// start gives the watcher a cache whose handlers last as long as the cluster.
func (c *ClusterCache) start(ctx context.Context, cluster client.ObjectKey, key watchKey, watcher clustercache.Watcher) error {
	lasting := kcpadapter.Cluster(c.pool, cluster).GetCache()
	// Check that the cluster has not been forgotten since key was made. If it has, lasting belongs to the cluster that
	// the pool has started in its place, and Watch must try again with a new key.
	switch shared, err := c.pool.Cache(ctx, cluster); {
	case err != nil:
		return err
	case shared != key.shared:
		return errForgotten
	}
	if err := watcher.Watch(lasting); err != nil {
		return err
	}
	go func() {
		defer c.drop(key)
		// Wait until the cluster is forgotten or the pool is closed, and only then drop the key. Start blocks until the
		// cluster ends, and then returns nil. A further call blocks again if the cluster was only evicted, and
		// otherwise fails.
		for forgotten := false; !forgotten; {
			forgotten = key.shared.Start(context.WithoutCancel(ctx)) != nil
		}
	}()
	return nil
}

func (c *ClusterCache) drop(key watchKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.watches, key)
}

// GetClusterSource returns a source that enqueues mapFunc's requests for a Cluster when the cluster's connection or
// credentials change. It also enqueues them when the cluster has been down for the duration of a
// [clustercache.WatchForProbeFailure] option. The source begins with the present state of each cluster. mapFunc gets
// one Cluster at a time, and delays no other source.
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
