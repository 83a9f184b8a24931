package kcpadapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// watchers numbers the watchers, so that no two have the same name in a pool.
var watchers atomic.Uint64

// Watcher is one controller's source of events on one kind, in any number of
// remote clusters. Give it to the builder's WatchesRawSource, and call
// [Watcher.Watch] from the reconciler.
type Watcher[object client.Object, request comparable] struct {
	pool       *etcdpool.Pool
	name       string
	kind       object
	handlerFor func(types.NamespacedName) handler.TypedEventHandler[object, request]
	predicates []predicate.TypedPredicate[object]

	mu    sync.Mutex
	ctx   context.Context // the controller's; nil until it starts
	queue workqueue.TypedRateLimitingInterface[request]
	// watches holds each cluster's watch until its Done channel is closed.
	watches map[types.NamespacedName]*etcdpool.Watch
}

// NewWatcher returns a watcher of kind, which is an empty object: typed,
// unstructured or metadata. The name appears in logs and errors, and need not be
// unique.
//
// handlerFor is called once for each watch, before the watch's first event. It gets the
// cluster's key, because the remote objects do not say which cluster they come from.
func NewWatcher[object client.Object, request comparable](
	pool *etcdpool.Pool, name string, kind object,
	handlerFor func(cluster types.NamespacedName) handler.TypedEventHandler[object, request],
	predicates ...predicate.TypedPredicate[object],
) *Watcher[object, request] {
	return &Watcher[object, request]{
		pool: pool, name: fmt.Sprintf("%s#%d", name, watchers.Add(1)), kind: kind, handlerFor: handlerFor, predicates: predicates,
		watches: map[types.NamespacedName]*etcdpool.Watch{},
	}
}

// String names the watcher in the controller's log.
func (w *Watcher[object, request]) String() string { return "remote watcher " + w.name }

// Start is for the controller to call. It does not block. All watches stop when
// ctx ends.
func (w *Watcher[object, request]) Start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[request]) error {
	if w.pool == nil || w.handlerFor == nil {
		return fmt.Errorf("kcpadapter: starting the watcher %s: NewWatcher needs a pool and a handlerFor function", w.name)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx != nil {
		return fmt.Errorf("kcpadapter: the watcher %s was started twice: give each controller its own", w.name)
	}
	w.ctx, w.queue = ctx, queue
	return nil
}

// Watch makes sure that a cluster is watched, and returns the watch. Call it on
// every pass: it does no I/O, works while the cluster is down, and starts a new
// watch if the last was stopped or its cluster was forgotten.
func (w *Watcher[object, request]) Watch(cluster types.NamespacedName) (*etcdpool.Watch, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx == nil {
		return nil, fmt.Errorf("kcpadapter: watching %s: no controller has started the watcher %s: pass it to WatchesRawSource, and call Watch from the reconciler", cluster, w.name)
	}
	if err := w.ctx.Err(); err != nil {
		return nil, fmt.Errorf("kcpadapter: watching %s: the controller of the watcher %s has stopped: %w", cluster, w.name, err)
	}
	watch, err := w.pool.Watch(cluster, w.name, w.kind, &feed[object, request]{watcher: w, cluster: cluster})
	if err != nil {
		return nil, err
	}
	// Pool.Watch returns a new pointer on each call, even for an existing watch. So compare the values, which are equal
	// if they stand for the same watch.
	if held := w.watches[cluster]; held != nil && *held == *watch {
		return held, nil
	}
	w.watches[cluster] = watch
	go w.dropWhenDone(cluster, watch)
	return watch, nil
}

// dropWhenDone waits for a watch to end, and then lets go of it, so that a
// forgotten cluster can be collected. It stops the watch if the controller stops
// first.
func (w *Watcher[object, request]) dropWhenDone(cluster types.NamespacedName, watch *etcdpool.Watch) {
	select {
	case <-watch.Done():
	case <-w.ctx.Done():
		watch.Stop()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[cluster] == watch { // A newer watch may have taken its place.
		delete(w.watches, cluster)
	}
}

// feed turns one watch's notifications into the controller's events. The
// handler gets the controller's own queue, and so can set priorities on it.
type feed[object client.Object, request comparable] struct {
	watcher *Watcher[object, request]
	cluster types.NamespacedName

	once    sync.Once
	handler handler.TypedEventHandler[object, request]
}

func (f *feed[object, request]) OnAdd(added any, isInInitialList bool) {
	if o, ok := added.(object); ok {
		e := event.TypedCreateEvent[object]{Object: o, IsInInitialList: isInInitialList}
		deliver(f, e, predicate.TypedPredicate[object].Create, handler.TypedEventHandler[object, request].Create)
	}
}

func (f *feed[object, request]) OnUpdate(before, after any) {
	b, wasOK := before.(object)
	if a, ok := after.(object); ok && wasOK {
		e := event.TypedUpdateEvent[object]{ObjectOld: b, ObjectNew: a}
		deliver(f, e, predicate.TypedPredicate[object].Update, handler.TypedEventHandler[object, request].Update)
	}
}

func (f *feed[object, request]) OnDelete(deleted any) {
	if o, ok := deleted.(object); ok { // The pool never wraps the object in a DeletedFinalStateUnknown.
		e := event.TypedDeleteEvent[object]{Object: o}
		deliver(f, e, predicate.TypedPredicate[object].Delete, handler.TypedEventHandler[object, request].Delete)
	}
}

// deliver hands an event to the handler, if all predicates allow it.
func deliver[object client.Object, request comparable, E any](
	f *feed[object, request], e E,
	allows func(predicate.TypedPredicate[object], E) bool,
	handle func(handler.TypedEventHandler[object, request], context.Context, E, workqueue.TypedRateLimitingInterface[request]),
) {
	w := f.watcher
	for _, p := range w.predicates {
		if !allows(p, e) {
			return
		}
	}
	f.once.Do(func() { f.handler = w.handlerFor(f.cluster) })
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	handle(f.handler, ctx, e, w.queue)
}

// Events returns a source, for the builder's WatchesRawSource, that enqueues a cluster's
// key on each of the cluster's events: see [etcdpool.Pool.Subscribe]. For each duration in
// downFor, it also enqueues the key when the cluster has been disconnected for that long.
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

// Start does not block. It starts a goroutine that runs until ctx ends or the pool is closed.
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
