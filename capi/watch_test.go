package capi_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// tally counts by name.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (c *tally) add(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[string]int{}
	}
	c.counts[name]++
}

func (c *tally) of(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[name]
}

func TestAControllersWatchLastsAndReturns(t *testing.T) {
	r := newRig(t, apiOnly)
	c := r.manage(clustercache.Options{}, quickRetries)
	var events tally
	var ctrl controller.Controller
	ctrl = testutil.Must(controller.New("watcher", r.mgr, controller.Options{
		Reconciler: reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
			err := c.Watch(ctx, req.NamespacedName, clustercache.NewWatcher(clustercache.WatcherOptions{
				Name: "config", Watcher: ctrl, Kind: &corev1.ConfigMap{},
				EventHandler: handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
					if o.GetNamespace() == r.Key.Namespace {
						events.add(o.GetName())
					}
					return []reconcile.Request{req}
				}),
			}))
			if errors.Is(err, clustercache.ErrClusterNotConnected) {
				err = nil // The source brings the next pass.
			}
			return reconcile.Result{}, err
		}),
	}))
	testutil.NoError(t, ctrl.Watch(c.GetClusterSource("watcher", func(_ context.Context, cluster client.Object) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: client.ObjectKeyFromObject(cluster)}}
	})))
	r.start()

	// Each registration lists "first" again, so its count is that of the registrations.
	for _, step := range []struct {
		name          string
		change        func()
		registrations int
	}{
		{"first", func() {}, 1},
		{"moved", func() { r.move(c) }, 1},
		{"outage", func() { r.outage(); r.awaitState(c, etcdpool.StateDown); r.Relay().Heal() }, 1},
		{"recreated", func() { testutil.NoError(t, r.admin.Delete(t.Context(), r.object)); r.createCluster() }, 2},
		{"forgotten", func() { c.Pool().Forget(r.Key) }, 3},
	} {
		step.change()
		testutil.EventuallyEqual(t, step.name+": the registrations", func() int { return max(1, events.of("first")) }, step.registrations)
		r.create(&corev1.ConfigMap{ObjectMeta: r.meta(step.name)})
		testutil.EventuallyEqual(t, step.name+": the event", func() int { return events.of(step.name) }, 1)
		if got := events.of("first"); got != step.registrations {
			t.Fatalf("%s: %d registrations, want %d", step.name, got, step.registrations)
		}
	}
}

type countingWatcher struct {
	name  string
	err   error
	calls atomic.Int32
	cache cache.Cache
}

func (w *countingWatcher) Name() string        { return w.name }
func (*countingWatcher) Object() client.Object { return &corev1.ConfigMap{} }

func (w *countingWatcher) Watch(c cache.Cache) error {
	w.calls.Add(1)
	w.cache = c
	return w.err
}

func TestWatchRegistersOncePerLife(t *testing.T) {
	r, ctx := newRig(t, apiOnly), t.Context()
	c := r.manage(clustercache.Options{}, quickRetries, func(o *kcpadapter.Options) { o.Pool.IdleTimeout = 400 * time.Millisecond })
	r.start()
	w := &countingWatcher{name: "config", err: errors.New("refused")}
	expect := func(when string, want int32) {
		t.Helper()
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				if err := c.Watch(ctx, r.Key, w); err != nil {
					t.Errorf("%s: %v", when, err)
				}
			})
		}
		wg.Wait()
		if w.calls.Load() != want {
			t.Fatalf("%s: %d registrations, want %d", when, w.calls.Load(), want)
		}
	}
	if c.Watch(ctx, r.Key, &countingWatcher{}) == nil {
		t.Error("a watcher with no name was accepted")
	}
	if err := c.Watch(ctx, r.Key, w); !errors.Is(err, w.err) {
		t.Fatalf("got %v, want the watcher's error", err)
	}
	w.err = nil
	expect("after a failure", 2)

	var added, deleted tally
	handler := toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { added.add(object.(client.Object).GetName()) },
		DeleteFunc: func(object any) { deleted.add(object.(client.Object).GetName()) },
	}
	old, doomed := w.cache, &corev1.ConfigMap{ObjectMeta: r.meta("doomed")}
	testutil.Must(testutil.Must(old.GetInformer(ctx, w.Object())).AddEventHandler(handler))
	r.create(doomed)
	testutil.EventuallyEqual(t, "the add", func() int { return added.of("doomed") }, 1)
	witness := testutil.Must(c.Pool().Watch(r.Key, "witness", w.Object(), toolscache.ResourceEventHandlerFuncs{}))
	testutil.NoError(t, r.admin.Delete(ctx, r.KubeconfigSecret()))
	<-witness.Done()
	testutil.NoError(t, r.admin.Delete(ctx, doomed))
	r.create(r.KubeconfigSecret())
	r.awaitHost(c, r.Relay().URL())
	expect("after an eviction", 2)
	testutil.EventuallyEqual(t, "the deletion during the eviction", func() int { return deleted.of("doomed") }, 1)

	// The pool removes the informer of a CRD that has come back with another scope.
	testutil.NoError(t, testutil.Must(c.Pool().Cache(ctx, r.Key)).RemoveInformer(ctx, w.Object()))
	r.create(&corev1.ConfigMap{ObjectMeta: r.meta("later")})
	testutil.EventuallyEqual(t, "an add after the informer was removed", func() int { return added.of("later") }, 1)

	c.Pool().Forget(r.Key)
	expect("after Forget", 3)
	// A source that is left over must not add a second handler.
	testutil.EventuallyEqual(t, "the former informer has stopped", testutil.Must(old.GetInformer(ctx, w.Object())).IsStopped, true)
}
