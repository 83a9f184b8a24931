package capi_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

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

// missCounter is a manager's cache that counts the reads that fail, by name.
type missCounter struct {
	cache.Cache
	misses *tally
}

func (c missCounter) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	err := c.Cache.Get(ctx, key, object, options...)
	if err != nil {
		c.misses.add(key.Name)
	}
	return err
}

func TestAClusterIsReportedOnceTheManagersCacheHasIt(t *testing.T) {
	for name, tt := range map[string]struct {
		state etcdpool.State
		// started is whether the cache runs at the time of the event.
		started bool
	}{
		"connected while the cache lags":    {etcdpool.StateConnected, true},
		"down while the cache lags":         {etcdpool.StateDown, true},
		"connected before the cache starts": {etcdpool.StateConnected, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, ctx := newRig(t, apiOnly), t.Context()
			var misses tally
			// The label stands in for the lag: the cache has the Cluster only with it.
			arrived := labels.Set{"arrived": "yes"}
			r.newManager(manager.Options{
				Cache: cache.Options{DefaultLabelSelector: arrived.AsSelector()},
				NewCache: func(config *rest.Config, options cache.Options) (cache.Cache, error) {
					inner, err := cache.New(config, options)
					return missCounter{inner, &misses}, err
				},
			})
			c := testutil.Must(capi.New(r.mgr, clustercache.Options{}))
			t.Cleanup(c.Pool().Close)
			if tt.started {
				r.start()
				r.mgr.GetCache().WaitForCacheSync(ctx)
			}
			if tt.state == etcdpool.StateDown {
				r.outage()
			}
			testutil.NoError(t, c.Pool().Connect(r.Key))
			r.awaitState(c, tt.state)

			queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[reconcile.Request]())
			t.Cleanup(queue.ShutDown)
			testutil.NoError(t, c.GetClusterSource("source", func(_ context.Context, cluster client.Object) []reconcile.Request {
				return []reconcile.Request{{NamespacedName: client.ObjectKeyFromObject(cluster)}}
			}).Start(ctx, queue))
			testutil.EventuallyEqual(t, "the events that found no Cluster", func() int { return misses.of(r.Key.Name) }, 1)

			r.label(arrived)
			if !tt.started {
				r.start()
			}
			testutil.EventuallyEqual(t, "the requests", queue.Len, 1)
		})
	}
}
