package kcpadapter_test

import (
	"context"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func reconcileErrors(t *testing.T, controller string) float64 {
	t.Helper()
	for _, family := range testutil.Must(metrics.Registry.Gather()) {
		for _, metric := range family.GetMetric() {
			if family.GetName() == "controller_runtime_reconcile_errors_total" && metric.GetLabel()[0].GetValue() == controller {
				return metric.GetCounter().GetValue()
			}
		}
	}
	t.Fatalf("the controller %s has no error count", controller)
	return 0
}

func TestUnreachableClusterIsRequeuedWithoutErrorsOrWaiting(t *testing.T) {
	t.Parallel()
	r := newRig(t, testutil.ClusterOptions{NoEtcd: true})

	// Dials are refused until hang is set, and then never end.
	var hang atomic.Bool
	var hanging atomic.Int32
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		if !hang.Load() {
			return nil, syscall.ECONNREFUSED
		}
		hanging.Add(1)
		defer hanging.Add(-1)
		<-ctx.Done()
		return nil, ctx.Err()
	}
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{
		Pool: etcdpool.Options{DialTimeout: time.Hour, Profile: etcdpool.Profile{Dial: dial}},
	})

	var failFast, prompt atomic.Int32
	var last time.Time
	var suggested time.Duration
	r.control(kcpadapter.Wrap(reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
		if time.Since(last) < suggested {
			prompt.Add(1)
		}
		err := r.callAPI(ctx)
		if failure, ok := remoteerr.Find(err); ok && failure.BreakerOpen {
			failFast.Add(1)
			last, suggested = time.Now(), failure.RetryAfter
		}
		return reconcile.Result{RequeueAfter: 10 * time.Millisecond}, err
	})), true)
	r.start()

	testutil.EventuallyEqual(t, "reconciles come sooner than the error suggests", func() bool { return prompt.Load() >= 10 }, true)
	hang.Store(true)
	testutil.EventuallyEqual(t, "a dial hangs", func() bool { return hanging.Load() > 0 }, true)
	before := failFast.Load()
	testutil.EventuallyEqual(t, "reconciles go on beside the dial", func() bool { return failFast.Load() >= before+20 }, true)
	if hanging.Load() == 0 {
		t.Error("the dial has ended, so the reconciles may have waited for it")
	}
	if n := reconcileErrors(t, r.ID); n != 0 {
		t.Errorf("%v reconcile errors, want none", n)
	}
	if lines := r.logs.Lines("Waiting for the remote cluster", "Refused"); len(lines) != 1 {
		t.Errorf("want the outage logged once, got:\n%s", &r.logs)
	}
}

func TestTheManagerWaitsForThePoolToStop(t *testing.T) {
	t.Parallel()
	r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
	var dialling atomic.Int32
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		dialling.Add(1)
		defer dialling.Add(-1)
		<-ctx.Done()
		time.Sleep(3 * time.Second) // Close would give up on this.
		return nil, ctx.Err()
	}
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{
		Pool: etcdpool.Options{DialTimeout: time.Hour, Profile: etcdpool.Profile{Dial: dial}},
	})
	stop := r.start()
	testutil.NoError(t, r.pool.Connect(r.Key))
	testutil.EventuallyEqual(t, "dials", dialling.Load, 1)
	stop()
	if dialling.Load() != 0 {
		t.Error("the manager has stopped before the pool")
	}
}

func TestPoolClosesAfterTheControllers(t *testing.T) {
	t.Parallel()
	for name, leads := range map[string]bool{"leader": true, "non-leader": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
			if !leads {
				testutil.Must(r.API.Client.CoordinationV1().Leases("default").Create(t.Context(), &coordinationv1.Lease{
					ObjectMeta: metav1.ObjectMeta{Name: r.ID},
					Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("another"), LeaseDurationSeconds: new(int32(3600))},
				}, metav1.CreateOptions{}))
			}
			r.manage(r.API.AdminConfig(), manager.Options{LeaderElection: true, LeaderElectionID: r.ID, LeaderElectionNamespace: "default"}, kcpadapter.Options{})

			running, lastCalls := make(chan error, 1), make(chan error, 1)
			r.control(reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
				running <- r.callAPI(ctx)
				<-ctx.Done()
				var err error
				for i := 0; i < 10 && err == nil; i++ {
					err = r.callAPI(context.WithoutCancel(ctx))
				}
				lastCalls <- err
				return reconcile.Result{}, nil
			}), leads)
			stop := r.start()
			testutil.NoError(t, await(t, "the reconciler runs", running))
			_, to := r.move()
			r.awaitEndpoint(to) // The watch runs too.

			stop()
			testutil.NoError(t, await(t, "the reconciler ends", lastCalls))
			if reason := r.reason(); reason != remoteerr.Closed {
				t.Errorf("after the manager stopped the reason is %q, want Closed", reason)
			}
			testutil.EventuallyEqual(t, "open connections", to.Open, 0)
		})
	}
}
