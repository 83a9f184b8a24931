package kcpadapter

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// Events returns a source, for the builder's WatchesRawSource, that enqueues a
// cluster's key on each of its events: see [etcdpool.Pool.Subscribe]. It also
// does so when a cluster has been disconnected for each of downFor.
//
// A controller that starts late, as a new leader's does, begins with the present
// state of each cluster.
func Events(pool *etcdpool.Pool, downFor ...time.Duration) source.Source {
	return MapEvents(pool, func(_ context.Context, e etcdpool.Event) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: e.Cluster}}
	}, downFor...)
}

// MapEvents is [Events] with the requests chosen by toRequests, which gets one
// event at a time. While it blocks, it delays only this source.
func MapEvents[request comparable](pool *etcdpool.Pool, toRequests func(context.Context, etcdpool.Event) []request, downFor ...time.Duration) source.TypedSource[request] {
	return &eventSource[request]{pool: pool, toRequests: toRequests, downFor: slices.Clone(downFor)}
}

type eventSource[request comparable] struct {
	pool       *etcdpool.Pool
	toRequests func(context.Context, etcdpool.Event) []request
	downFor    []time.Duration
}

func (*eventSource[request]) String() string { return "remote cluster events" }

// Start leaves a goroutine that ends with ctx or with the pool.
func (s *eventSource[request]) Start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[request]) error {
	if s.pool == nil || s.toRequests == nil {
		return errors.New("kcpadapter: starting the source of events: it needs a pool and a toRequests function")
	}
	events := s.pool.Subscribe(ctx, s.downFor...)
	go func() {
		for e := range events {
			for _, req := range s.toRequests(ctx, e) {
				queue.Add(req)
			}
		}
	}()
	return nil
}
