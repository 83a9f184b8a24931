package capi_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Like KubeadmControlPlane, this controller asks for no requeue while only etcd is in trouble.
func TestAControllerIsWokenWhenEtcdMayHaveChanged(t *testing.T) {
	r := newRig(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 3}})
	c := r.manage(clustercache.Options{}, quickRetries)
	node := r.Node(2)
	testutil.NoError(t, r.Etcd.MoveLeader(t.Context(), r.Etcd.Member(0)))
	var healthy atomic.Bool
	pass := func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
		healthy.Store(c.EtcdMemberConditions(ctx, req.NamespacedName, []string{node.Name})[node.Name].Status == metav1.ConditionTrue)
		return reconcile.Result{}, nil
	}
	ctrl := testutil.Must(controller.New("etcd", r.mgr, controller.Options{Reconciler: reconcile.Func(pass)}))
	testutil.NoError(t, ctrl.Watch(c.GetClusterSource("etcd", func(context.Context, client.Object) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: r.Key}}
	})))
	r.start()
	testutil.EventuallyEqual(t, "the member is healthy", healthy.Load, true)

	// A stall changes no connection, so the pool has no event for its end.
	for name, passDuringStall := range map[string]func(context.Context){
		"a condition was not true": func(ctx context.Context) { testutil.Must(pass(ctx, reconcile.Request{NamespacedName: r.Key})) },
		"a read failed": func(ctx context.Context) {
			etcd := testutil.Must(c.EtcdClient(ctx, r.Key, []string{node.Name}))
			etcd.CallTimeout = 100 * time.Millisecond
			healthy.Store(errorOf(etcd.Members(ctx)) == nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			release := node.Member.HoldBackend()
			defer release()
			testutil.Must(r.Etcd.Member(0).Admin().Put(t.Context(), "not", "applied"))
			passDuringStall(t.Context())
			if healthy.Load() {
				t.Fatal("a stalled member is healthy")
			}
			release()
			testutil.EventuallyEqual(t, "the member is healthy", healthy.Load, true)
		})
	}
	t.Run("a member dies", func(t *testing.T) {
		node.Member.Stop()
		testutil.EventuallyEqual(t, "the member is healthy", healthy.Load, false)
	})
}

// KubeadmControlPlane calls etcd unhealthy while a member has no Machine, although each Machine's member is healthy.
func TestAStrayMemberWakesAControllerAndASlowOneHoldsUpNoCaller(t *testing.T) {
	r := newRig(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 1}})
	r.addLearner()
	c := r.manage(clustercache.Options{})
	var reports atomic.Int32
	var slow atomic.Bool
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[reconcile.Request]())
	defer queue.ShutDown()
	r.start()
	r.awaitMembers(c)
	testutil.NoError(t, c.GetClusterSource("slow", func(context.Context, client.Object) []reconcile.Request {
		reports.Add(1)
		if slow.Load() {
			<-t.Context().Done()
		}
		return nil
	}).Start(t.Context(), queue))
	// The source begins with the API server's state, the member's state and the Cluster's arrival.
	testutil.EventuallyEqual(t, "the first reports", reports.Load, 3)

	slow.Store(true)
	node := r.Node(0).Name
	if got := c.EtcdMemberConditions(t.Context(), r.Key, []string{node})[node]; got.Status != metav1.ConditionTrue {
		t.Errorf("got %+v", got)
	}
	testutil.EventuallyEqual(t, "reports", reports.Load, 4)
}
