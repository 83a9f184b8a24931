package capi_test

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/cluster-api/controllers/clustercache"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestShutdownEndsAllWhileTheManagerRuns(t *testing.T) {
	r, ctx := newRig(t, apiOnly), t.Context()
	var c clustercache.ClusterCache = r.manage(clustercache.Options{})
	r.start()
	kept := testutil.Must(c.GetClient(ctx, r.Key))
	testutil.NoError(t, kept.List(ctx, &corev1.NodeList{}))

	for range 2 {
		c.(interface{ Shutdown() }).Shutdown()
	}
	for name, err := range map[string]error{"GetClient": errorOf(c.GetClient(ctx, r.Key)), "List": kept.List(ctx, &corev1.NodeList{})} {
		if reason(err) != remoteerr.Closed {
			t.Fatalf("%s: got %v", name, err)
		}
	}
	testutil.EventuallyEqual(t, "the open connections", r.Relay().Open, 0)
}

func TestTheRetryIntervalPacesDialsAndTheCountOfFailures(t *testing.T) {
	const interval = 50 * time.Millisecond
	r, ctx := newRig(t, apiOnly), t.Context()
	c := r.manage(clustercache.Options{}, func(o *kcpadapter.Options) {
		o.Pool.Breaker = breaker.Options{MinBackoff: time.Hour, MaxBackoff: time.Hour}
	})
	clustercache.ClusterCache(c).(interface{ SetConnectionCreationRetryInterval(time.Duration) }).SetConnectionCreationRetryInterval(interval)

	r.outage()
	testutil.Eventually(t, "five failures are counted", func() error {
		if n := c.GetHealthCheckingState(ctx, r.Key).ConsecutiveFailures; n < 5 {
			return fmt.Errorf("there are %d", n)
		}
		return nil
	})
	if failure, _ := remoteerr.Find(errorOf(c.GetClient(ctx, r.Key))); failure == nil || failure.RetryAfter > interval {
		t.Errorf("the refusal is %#v", failure)
	}
	r.Relay().Heal()
	r.awaitState(c, etcdpool.StateConnected)
}
