package kcpadapter_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

type (
	stringQueue      = workqueue.TypedRateLimitingInterface[string]
	configMapHandler = handler.TypedEventHandler[*corev1.ConfigMap, string]
)

func newSourceRig(t *testing.T) *rig {
	r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{})
	return r
}

// requestsFrom adds a controller, and returns the requests that it reconciles.
func requestsFrom[request comparable](r *rig, name string, src source.TypedSource[request]) <-chan request {
	requests := make(chan request, 100)
	c := testutil.Must(controller.NewTyped(r.ID+name, r.mgr, controller.TypedOptions[request]{
		Reconciler: reconcile.TypedFunc[request](func(_ context.Context, req request) (reconcile.Result, error) {
			requests <- req
			return reconcile.Result{}, nil
		}),
	}))
	testutil.NoError(r.t, c.Watch(src))
	return requests
}

func expect[T comparable](t *testing.T, c <-chan T, want T) {
	t.Helper()
	if got := await(t, fmt.Sprint(want, " comes"), c); got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// describe enqueues a description of each event.
func describe(types.NamespacedName) configMapHandler {
	return handler.TypedFuncs[*corev1.ConfigMap, string]{
		CreateFunc: func(_ context.Context, e event.TypedCreateEvent[*corev1.ConfigMap], q stringQueue) {
			q.Add(fmt.Sprint("create, initial ", e.IsInInitialList))
		},
		UpdateFunc: func(_ context.Context, e event.TypedUpdateEvent[*corev1.ConfigMap], q stringQueue) {
			q.Add(fmt.Sprint("update ", e.ObjectOld.Data, e.ObjectNew.Data))
		},
		DeleteFunc: func(_ context.Context, e event.TypedDeleteEvent[*corev1.ConfigMap], q stringQueue) {
			q.Add(fmt.Sprint("delete ", e.Object.Data, ", missed ", e.DeleteStateUnknown))
		},
	}
}

// watcher sees only the ConfigMap that is named as the cluster is.
func (r *rig) watcher(handlerFor func(types.NamespacedName) configMapHandler) *kcpadapter.Watcher[*corev1.ConfigMap, string] {
	return kcpadapter.NewWatcher(r.pool, "maps", &corev1.ConfigMap{}, handlerFor,
		predicate.NewTypedPredicateFuncs(func(m *corev1.ConfigMap) bool { return m.Name == r.ID }))
}

func (r *rig) createConfigMap(name string) *corev1.ConfigMap {
	return testutil.Must(r.API.Client.CoreV1().ConfigMaps("default").Create(r.t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))
}

func TestWatchersOfOneNameEachGetEveryEvent(t *testing.T) {
	t.Parallel()
	r := newSourceRig(t)
	maps := r.API.Client.CoreV1().ConfigMaps("default")
	first, second := r.watcher(describe), r.watcher(describe)
	a, b := requestsFrom(r, "a", first), requestsFrom(r, "b", second)
	both := func(want string) {
		t.Helper()
		expect(t, a, want)
		expect(t, b, want)
	}
	r.createConfigMap(r.ID + "-ignored")
	object := r.createConfigMap(r.ID)
	r.start()
	for range 3 {
		testutil.Eventually(t, "both watch", func() error {
			_, errA := first.Watch(r.Key)
			_, errB := second.Watch(r.Key)
			return errors.Join(errA, errB)
		})
	}
	both("create, initial true")
	object.Data = map[string]string{"k": "v"}
	testutil.Must(maps.Update(t.Context(), object, metav1.UpdateOptions{}))
	both("update map[] map[k:v]")
	testutil.NoError(t, maps.Delete(t.Context(), r.ID, metav1.DeleteOptions{}))
	both("delete map[k:v], missed false")
	r.createConfigMap(r.ID)
	both("create, initial false")
}

func TestWatchFollowsItsClusterAndItsController(t *testing.T) {
	t.Parallel()
	r := newSourceRig(t)
	r.createConfigMap(r.ID)
	var made, freed atomic.Int32
	w := r.watcher(func(cluster types.NamespacedName) configMapHandler {
		made.Add(1)
		if cluster != r.Key {
			t.Errorf("a handler for %s, want %s", cluster, r.Key)
		}
		h := &struct{ configMapHandler }{describe(cluster)}
		runtime.AddCleanup(h, func(n int32) { freed.Add(n) }, 1)
		return h
	})
	if _, err := w.Watch(r.Key); err == nil || !strings.Contains(err.Error(), "WatchesRawSource") {
		t.Errorf("before the start: got %v, want the remedy", err)
	}
	queue := priorityqueue.New[string](r.ID)
	defer queue.ShutDown()
	ctx, stopController := context.WithCancel(t.Context())
	defer stopController()
	testutil.NoError(t, w.Start(ctx, queue))
	if w.Start(ctx, queue) == nil {
		t.Error("a second controller could start the watcher")
	}

	synced := func() *etcdpool.Watch {
		watch := testutil.Must(w.Watch(r.Key))
		testutil.NoError(t, watch.WaitForSync(t.Context()))
		return watch
	}
	if first, again := synced(), synced(); first != again || made.Load() != 1 {
		t.Fatalf("two passes gave the watches %p and %p, and %d handlers", first, again, made.Load())
	}
	if _, priority, _ := queue.GetWithPriority(); priority != handler.LowPriority {
		t.Errorf("the first list has the priority %d", priority)
	}
	synced().Stop()
	testutil.EventuallyEqual(t, "the stopped watch's handler is freed", func() int32 { runtime.GC(); return freed.Load() }, 1)
	synced()
	r.pool.Forget(r.Key)
	last := synced()
	if n := made.Load(); n != 3 {
		t.Errorf("%d handlers for three watches", n)
	}

	runtime.GC()
	stopController()
	testutil.EventuallyEqual(t, "the watch is live", last.HasSynced, false)
	if _, err := w.Watch(r.Key); !errors.Is(err, context.Canceled) {
		t.Errorf("after the stop: got %v", err)
	}
}

func TestEventsWakeControllers(t *testing.T) {
	t.Parallel()
	r := newSourceRig(t)
	keys := requestsFrom(r, "keys", kcpadapter.Events(r.pool))
	events := requestsFrom(r, "mapped", kcpadapter.MapEvents(r.pool, func(_ context.Context, e etcdpool.Event) []string {
		if e.Type == etcdpool.EventDegraded {
			return nil
		}
		return []string{fmt.Sprint(e.Type, " ", e.DownFor)}
	}, 200*time.Millisecond))
	requestsFrom(r, "stuck", kcpadapter.MapEvents(r.pool, func(ctx context.Context, _ etcdpool.Event) []string {
		<-ctx.Done()
		return nil
	}))
	testutil.NoError(t, r.callAPI(t.Context())) // before any controller runs
	r.start()
	expect(t, keys, reconcile.Request{NamespacedName: r.Key})
	expect(t, events, "Connected 0s")

	r.Relay().Refuse()
	r.Relay().Cut()
	expect(t, events, "Disconnected 0s")
	expect(t, events, "StillDown 200ms")
	r.Relay().Heal()
	expect(t, events, "Connected 0s")
}
