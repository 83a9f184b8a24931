package capi_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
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

	old := w.cache
	testutil.NoError(t, r.admin.Delete(ctx, r.KubeconfigSecret()))
	r.awaitState(c, etcdpool.StateIdle)
	r.create(r.KubeconfigSecret())
	r.awaitHost(c, r.Relay().URL())
	expect("after an eviction", 3)
	testutil.Eventually(t, "a source that is left over cannot add a second handler", func() error {
		informer, err := old.GetInformer(ctx, w.Object())
		if err != nil {
			return err
		}
		_, err = informer.AddEventHandlerWithOptions(toolscache.ResourceEventHandlerFuncs{}, toolscache.HandlerOptions{})
		if err == nil {
			return errors.New("it can")
		}
		return nil
	})

	c.Pool().Forget(r.Key)
	expect("after Forget", 4)
}

func TestClusterSource(t *testing.T) {
	const grace = 500 * time.Millisecond
	r := newRig(t, apiOnly)
	r.label(map[string]string{clusterv1.WatchLabel: "mine"})
	c := r.manage(clustercache.Options{WatchFilterValue: "mine"}, quickRetries)
	var seen tally
	ctrl := testutil.Must(controller.New("source", r.mgr, controller.Options{
		Reconciler: reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil }),
	}))
	testutil.NoError(t, ctrl.Watch(c.GetClusterSource("source", func(ctx context.Context, object client.Object) []reconcile.Request {
		switch state := c.GetHealthCheckingState(ctx, client.ObjectKeyFromObject(object)); {
		case object.GetName() == "later":
			seen.add("later")
		case object.(*clusterv1.Cluster).Labels[clusterv1.WatchLabel] != "mine":
			seen.add("another's")
		case state.ConsecutiveFailures == 0:
			seen.add("up")
		default:
			seen.add("down")
			if time.Since(state.LastProbeSuccessTime) > grace {
				seen.add("grace is over")
			}
		}
		return nil
	}, clustercache.WatchForProbeFailure(grace))))
	r.start()
	await := func(what string, n int) {
		t.Helper()
		testutil.Eventually(t, what, func() error {
			if got := seen.of(what); got < n {
				return fmt.Errorf("seen %d times, want %d", got, n)
			}
			return nil
		})
	}

	await("up", 1)
	r.outage()
	await("down", 2)
	await("grace is over", 1)
	ups := seen.of("up")
	r.Relay().Heal()
	await("up", ups+1)

	r.label(nil)
	testutil.EventuallyEqual(t, "the cluster is up", func() bool { return c.Pool().Status(r.Key).State.Up() }, false)
	// Events keep their order, so the first cluster's last one precedes this one's.
	r.Key.Name = "later"
	r.createCluster()
	r.label(map[string]string{clusterv1.WatchLabel: "mine"})
	await("later", 1)
	if seen.of("another's") > 0 {
		t.Error("a Cluster outside the filter was reported")
	}
}
