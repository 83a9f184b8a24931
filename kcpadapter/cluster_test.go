package kcpadapter_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var brisk = etcdpool.Options{Breaker: breaker.Options{MinBackoff: 100 * time.Millisecond, MaxBackoff: 400 * time.Millisecond}}

// names is a set that any goroutine may add to.
type names struct{ set sync.Map }

func (n *names) add(name string) { n.set.Store(name, true) }

func (n *names) has(name string) bool {
	_, found := n.set.Load(name)
	return found
}

func (n *names) handler() toolscache.ResourceEventHandler {
	return toolscache.ResourceEventHandlerFuncs{AddFunc: func(object any) { n.add(object.(client.Object).GetName()) }}
}

func (n *names) await(t *testing.T, who, name string) {
	t.Helper()
	testutil.EventuallyEqual(t, who+" has seen "+name, func() bool { return n.has(name) }, true)
}

// createAccount makes an object of a kind that nothing else in the tests writes.
func (r *rig) createAccount(stage string) (name string) {
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: r.ID + "-" + stage}}
	return testutil.Must(r.API.Client.CoreV1().ServiceAccounts("default").Create(r.t.Context(), account, metav1.CreateOptions{})).Name
}

func (r *rig) cutOff() {
	r.Relay().Refuse()
	r.Relay().Cut()
	testutil.EventuallyEqual(r.t, "the cluster is down", r.reason, remoteerr.Refused)
}

func byName(object client.Object) []string { return []string{object.GetName()} }

func TestToolsWorkThroughARotationAMoveAndAnOutage(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, testutil.ClusterOptions{NoEtcd: true}), t.Context()
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{Pool: brisk})
	r.cutOff()

	// All of this is set up, and the manager started, while the cluster is down.
	remote := kcpadapter.Cluster(r.pool, r.Key)
	testutil.NoError(t, r.mgr.Add(remote))
	testutil.NoError(t, remote.GetFieldIndexer().IndexField(ctx, &corev1.ServiceAccount{}, "name", byName))
	var reconciled, informed names
	c := testutil.Must(controller.New(r.ID, r.mgr, controller.Options{
		Reconciler: reconcile.Func(func(_ context.Context, req reconcile.Request) (reconcile.Result, error) {
			reconciled.add(req.Name)
			return reconcile.Result{}, nil
		}),
	}))
	testutil.NoError(t, c.Watch(source.Kind(remote.GetCache(), &corev1.ServiceAccount{}, &handler.TypedEnqueueRequestForObject[*corev1.ServiceAccount]{})))
	r.start()
	await(t, "the manager starts", r.mgr.Elected())

	informer := testutil.Must(remote.GetCache().GetInformer(ctx, &corev1.ServiceAccount{}))
	if err := remote.GetClient().List(ctx, &corev1.ServiceAccountList{}); informer.HasSynced() || !errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("with no list, HasSynced is %t and a read gives %v", informer.HasSynced(), err)
	}
	var indexed, handled names
	registration := testutil.Must(informer.AddEventHandler(handled.handler()))
	existing := r.createAccount("existing")
	failures := r.pool.Status(r.Key).Failures
	testutil.EventuallyEqual(t, "further dials", func() bool { return r.pool.Status(r.Key).Failures > failures+1 }, true)
	briefly, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	if registration.HasSynced() || remote.GetCache().WaitForCacheSync(briefly) {
		t.Error("a handler or the cache has synced with no list")
	}
	testutil.NoError(t, informer.AddIndexers(toolscache.Indexers{"name": func(object any) ([]string, error) {
		indexed.add(object.(client.Object).GetName())
		return nil, nil
	}}))

	config := r.pool.StableConfig(r.Key)
	config.UserAgent = "a-tool"
	served := discovery.NewDiscoveryClientForConfigOrDie(config)
	factory := dynamicinformer.NewDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(config), 0)
	testutil.Must(factory.ForResource(corev1.SchemeGroupVersion.WithResource("serviceaccounts")).Informer().AddEventHandler(informed.handler()))
	t.Cleanup(factory.Shutdown)

	for _, stage := range []struct {
		name   string
		change func()
	}{
		{"start", func() { r.Relay().Heal(); factory.Start(ctx.Done()) }},
		{"rotation", func() {
			next := r.Kubeconfig()
			next.Client = testutil.Must(r.API.SecondCA.Client(r.User, testutil.MastersGroup))
			testutil.Must(r.API.Client.CoreV1().Secrets(r.Key.Namespace).Update(ctx, testutil.KubeconfigSecret(r.Key, next), metav1.UpdateOptions{}))
			testutil.Eventually(t, "the new certificate is in use", func() error {
				inUse, err := r.pool.RESTConfig(ctx, r.Key)
				if err == nil && string(inUse.CertData) != string(next.Client.CertPEM) {
					err = errors.New("not yet")
				}
				return err
			})
		}},
		{"move", func() {
			from, to := r.move()
			r.awaitEndpoint(to)
			from.Cut()
		}},
		{"outage", func() {
			r.cutOff()
			missed := r.createAccount("meanwhile")
			if _, err := served.ServerGroups(); !errors.Is(err, remoteerr.ErrConnection) {
				t.Errorf("discovery gave %v", err)
			}
			r.Relay().Heal()
			reconciled.await(t, "the controller", missed)
			informed.await(t, "the dynamic informer", missed)
		}},
	} {
		stage.change()
		name := r.createAccount(stage.name)
		reconciled.await(t, "the controller", name)
		informed.await(t, "the dynamic informer", name)
		indexed.await(t, "client-go's index", name)
		testutil.Eventually(t, "the index has "+name, func() error {
			var found corev1.ServiceAccountList
			err := remote.GetClient().List(ctx, &found, client.MatchingFields{"name": name})
			if err == nil && len(found.Items) != 1 {
				err = fmt.Errorf("it has %d", len(found.Items))
			}
			return err
		})
		testutil.Must(served.ServerGroups())
		testutil.NoError(t, remote.GetAPIReader().Get(ctx, client.ObjectKey{Namespace: "default", Name: name}, &corev1.ServiceAccount{}))
	}
	testutil.EventuallyEqual(t, "the informer and the handler have synced", func() bool { return informer.HasSynced() && registration.HasSynced() && handled.has(existing) }, true)

	lists := func(agent string) int {
		return r.API.Count(testutil.Request{User: r.User, UserAgent: agent, Verb: "list", Resource: "serviceaccounts"})
	}
	if n := lists("") - lists("a-tool"); n != 1 {
		t.Errorf("the cluster.Cluster listed %d times, want once", n)
	}
}

func TestAClustersHandlersLastUntilItStops(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, testutil.ClusterOptions{NoEtcd: true}), t.Context()
	options := brisk
	options.IdleTimeout = 200 * time.Millisecond
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{Pool: options})
	r.start()
	remote := kcpadapter.Cluster(r.pool, r.Key)
	running, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() { stopped <- remote.Start(running) }()

	var kept, removed, deleted names
	informer := testutil.Must(remote.GetCache().GetInformer(ctx, &corev1.ServiceAccount{}))
	testutil.Must(informer.AddEventHandler(kept.handler()))
	testutil.Must(informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { deleted.add("added " + object.(client.Object).GetName()) },
		DeleteFunc: func(object any) { deleted.add(object.(client.Object).GetName()) },
	}))
	doomed := r.createAccount("doomed")
	deleted.await(t, "the handler", "added "+doomed)
	testutil.NoError(t, informer.RemoveEventHandler(testutil.Must(informer.AddEventHandler(removed.handler()))))

	// With its Secrets gone a cluster is evicted, and the pool's own watches end.
	witness := testutil.Must(r.pool.Watch(r.Key, "witness", &corev1.ServiceAccount{}, toolscache.ResourceEventHandlerFuncs{}))
	r.deleteKubeconfig()
	await(t, "the eviction", witness.Done())
	if err := witness.WaitForSync(ctx); !errors.Is(err, remoteerr.ErrConnection) || remoteerr.IsNotOurs(err) {
		t.Errorf("an eviction is worth another try, and gave %v", err)
	}
	testutil.NoError(t, r.API.Client.CoreV1().ServiceAccounts("default").Delete(ctx, doomed, metav1.DeleteOptions{}))
	r.create(r.KubeconfigSecret())
	deleted.await(t, "the handler of deletions", doomed)
	name := r.createAccount("after-eviction")
	kept.await(t, "the handler", name)
	if removed.has(name) {
		t.Error("a removed handler got an event")
	}

	if limits := testutil.Must(remote.GetCache().GetInformer(ctx, &corev1.LimitRange{})); !limits.HasSynced() {
		t.Error("GetInformer did not wait for the list")
	}

	var account corev1.ServiceAccount
	testutil.NoError(t, remote.GetAPIReader().Get(ctx, client.ObjectKey{Namespace: "default", Name: name}, &account))
	remote.GetEventRecorder("test").Eventf(&account, nil, corev1.EventTypeNormal, "Seen", "Test", "by the test")
	testutil.EventuallyEqual(t, "the Event is recorded", func() int {
		return r.API.Count(testutil.Request{User: r.User, Verb: "create", Resource: "events"})
	}, 1)

	stop()
	testutil.NoError(t, await(t, "Start returns", stopped))
	if !informer.IsStopped() {
		t.Error("the informer has not stopped")
	}
	testutil.EventuallyEqual(t, "nothing holds the cluster", func() etcdpool.State { return r.pool.Status(r.Key).State }, etcdpool.StateIdle)
}

func TestEachClusterHasItsOwnIndexes(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, testutil.ClusterOptions{NoEtcd: true}), t.Context()
	r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{})
	name := r.createAccount("indexed")
	r.createAccount("a-decoy")
	var second atomic.Int32 // counts the calls of that Cluster's function
	for _, prefix := range []string{"first-", "second-"} {
		remote := kcpadapter.Cluster(r.pool, r.Key)
		index := func(object client.Object) error {
			return remote.GetFieldIndexer().IndexField(ctx, object, "owner", func(o client.Object) []string {
				if prefix == "second-" {
					second.Add(1)
				}
				return []string{prefix + o.GetName()}
			})
		}
		testutil.NoError(t, index(&corev1.ServiceAccount{}))
		for _, reader := range []client.Reader{remote.GetClient(), remote.GetCache()} {
			var found corev1.ServiceAccountList
			if err := reader.List(ctx, &found, client.MatchingFields{"owner": prefix + name}, client.Limit(1)); err != nil || len(found.Items) != 1 || found.Items[0].Name != name || found.Items[0].Kind != "ServiceAccount" {
				t.Errorf("a list by the %sindex gives %d objects and %v", prefix, len(found.Items), err)
			}
		}
		for says, object := range map[string]client.Object{"already": &corev1.ServiceAccount{}, "Cache.ByObject": &corev1.ConfigMap{}} {
			if err := index(object); err == nil || !strings.Contains(err.Error(), says) {
				t.Errorf("want %q, got %v", says, err)
			}
		}
	}

	// An informer cannot drop an index, so each repeated set-up would add one for good.
	before, later := second.Load(), client.ObjectKey{Namespace: "default", Name: r.createAccount("later")}
	testutil.Eventually(t, "the cache has it", func() error {
		return testutil.Must(r.pool.Client(ctx, r.Key)).Get(ctx, later, &corev1.ServiceAccount{})
	})
	if second.Load() != before {
		t.Error("the informer has kept the index of the second Cluster")
	}
}

// A manager cannot drop a runnable, so the runnable must end by itself.
func TestAnUnusedClusterStopsWhenItIsForgotten(t *testing.T) {
	t.Parallel()
	key := client.ObjectKey{Namespace: "default", Name: "unused"}
	for name, end := range map[string]func(*etcdpool.Pool){
		"by Forget": func(pool *etcdpool.Pool) { pool.Forget(key) },
		"by Close":  (*etcdpool.Pool).Close,
	} {
		pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore()}}))
		t.Cleanup(pool.Close)
		remote := kcpadapter.Cluster(pool, key)
		remote.GetEventRecorder("operator")
		end(pool)
		for when, remote := range map[string]cluster.Cluster{"before": remote, "after": kcpadapter.Cluster(pool, key)} {
			if name == "by Forget" && when == "after" { // That is a new cluster.
				continue
			}
			var stopped atomic.Bool
			go func() { stopped.Store(remote.Start(t.Context()) == nil) }()
			testutil.EventuallyEqual(t, "Start has returned nil, on a cluster from "+when+" the end "+name, stopped.Load, true)
		}
	}
}
