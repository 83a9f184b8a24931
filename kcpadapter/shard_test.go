package kcpadapter_test

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// replica starts a manager that leads one shard of a cluster's fleet. A ConfigMap is the owner.
func replica(t *testing.T, c *testutil.Cluster, name string, selectCache bool) *rig {
	shard := labels.SelectorFromSet(labels.Set{c.ID: name})
	options := manager.Options{LeaderElection: true, LeaderElectionID: c.ID + "-" + name, LeaderElectionNamespace: "default"}
	if selectCache {
		options.Cache.ByObject = map[client.Object]cache.ByObject{&corev1.ConfigMap{}: {Label: shard}}
	}
	r := &rig{t: t, Cluster: c}
	r.manage(c.API.AdminConfig(), options, kcpadapter.Options{
		Owner:  &corev1.ConfigMap{},
		Filter: func(owner client.Object) bool { return shard.Matches(labels.Set(owner.GetLabels())) },
	})
	r.start()
	await(t, "the replica leads", r.mgr.Elected())
	return r
}

// calls returns one for each kind of client that a caller can keep.
func (r *rig) calls() map[string]func(context.Context) error {
	ctx, name := r.t.Context(), client.ObjectKey{Name: "default"}
	clientset, etcd := testutil.Must(r.pool.Clientset(ctx, r.Key)), testutil.Must(r.pool.Etcd(ctx, r.Key))
	cached, remote := testutil.Must(r.pool.Client(ctx, r.Key)), kcpadapter.Cluster(r.pool, r.Key)
	return map[string]func(context.Context) error{
		"a cached client": func(ctx context.Context) error { return cached.Get(ctx, name, &corev1.Namespace{}) },
		"a Cluster":       func(ctx context.Context) error { return remote.GetAPIReader().Get(ctx, name, &corev1.Namespace{}) },
		"a clientset": func(ctx context.Context) error {
			_, err := clientset.CoreV1().Namespaces().Get(ctx, name.Name, metav1.GetOptions{})
			return err
		},
		"an etcd client": func(ctx context.Context) error {
			_, err := etcd.Get(ctx, "key")
			return err
		},
	}
}

func TestClusterFollowsItsLabelFromReplicaToReplica(t *testing.T) {
	t.Parallel()
	for name, selectCache := range map[string]bool{"the cache has all owners": false, "the cache selects by label": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, c := t.Context(), newRig(t, testutil.ClusterOptions{}).Cluster
			owners := c.API.Client.CoreV1().ConfigMaps(c.Key.Namespace)
			testutil.Must(owners.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: c.Key.Name}}, metav1.CreateOptions{}))
			label := func(shard string) (began time.Time) {
				began = time.Now()
				testutil.Must(owners.Patch(ctx, c.Key.Name, types.MergePatchType, []byte(`{"metadata": {"labels": {"`+c.ID+`": "`+shard+`"}}}`), metav1.PatchOptions{}))
				return began
			}
			a, b := replica(t, c, "a", selectCache), replica(t, c, "b", selectCache)
			label("a")
			a.awaitState(etcdpool.StateConnected)
			kept := a.calls()
			for what, call := range kept {
				if err := call(ctx); err != nil {
					t.Fatalf("%s: %v", what, err)
				}
			}
			b.wantReason(remoteerr.NotManaged)

			began := label("b")
			a.awaitState(etcdpool.StateIdle)
			forgotten := time.Since(began)
			b.awaitState(etcdpool.StateConnected)
			t.Logf("forgotten within %v, and connected anew within %v", forgotten, time.Since(began))

			label("neither") // Any socket is now a fault.
			a.awaitRelease()
			b.awaitRelease()
			dials := c.Relay().Accepted()
			for what, call := range kept {
				if err := call(ctx); !remoteerr.IsNotOurs(err) {
					t.Errorf("%s that was kept gives %v", what, err)
				}
			}
			late := testutil.Must(a.pool.Watch(c.Key, "late", &corev1.Node{}, toolscache.ResourceEventHandlerFuncs{}))
			a.wantReason(remoteerr.NotManaged)
			if _, err := a.pool.Etcd(ctx, c.Key); !remoteerr.IsNotOurs(err) {
				t.Errorf("a late reconcile got %v", err)
			}
			if selectCache {
				await(t, "the late reconcile's watch has ended", late.Done())
				a.awaitRelease()
			}
			if n := c.Relay().Accepted() - dials; n != 0 {
				t.Errorf("%d dials after the move", n)
			}

			label("a")
			a.awaitState(etcdpool.StateConnected)
			for what, call := range a.calls() {
				if err := call(ctx); err != nil {
					t.Errorf("%s, back on the first replica: %v", what, err)
				}
			}
		})
	}
}
