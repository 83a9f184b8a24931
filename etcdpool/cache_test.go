package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestNoReaderSeesAHalfFilledCache(t *testing.T) {
	t.Parallel()
	const objects = 3000
	f := newCacheFixture(t, members(0))
	names := make([]string, objects)
	for i := range names {
		names[i] = "a" + strconv.Itoa(i)
	}
	f.create(names...)
	cached := f.cached()
	f.Relay().Delay(25 * time.Millisecond)
	f.Relay().Throttle(150_000)

	m := newMirror(t)
	m.delay = 200 * time.Microsecond
	w := testutil.Must(f.pool.Watch(f.Key, "all", &corev1.ServiceAccount{}, m))
	var wg sync.WaitGroup
	var turnedAway atomic.Int32
	for _, read := range []func(context.Context) error{
		func(ctx context.Context) error {
			return cached.Get(ctx, client.ObjectKey{Namespace: f.namespace, Name: "a999"}, &corev1.ServiceAccount{})
		},
		func(ctx context.Context) error {
			var list corev1.ServiceAccountList
			err := cached.List(ctx, &list)
			if err == nil && len(list.Items) != objects {
				err = fmt.Errorf("a list of %d", len(list.Items))
			}
			return err
		},
		func(ctx context.Context) error {
			err := w.WaitForSync(ctx)
			if n := m.count(); err == nil && n != objects {
				err = fmt.Errorf("synced after %d objects", n)
			}
			return err
		},
	} {
		wg.Go(func() {
			for t.Context().Err() == nil {
				ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
				err := read(ctx)
				cancel()
				if err == nil {
					return
				}
				turnedAway.Add(1)
				if err := hasReason(err, remoteerr.CacheNotSynced); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	wantEqual(t, "some came too early", turnedAway.Load() > 3, true)
	wantEqual(t, "requests for pages of 500", f.lists(), objects/500)
}

func TestCachedReadsInEveryForm(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0))
	f.create("a", "b")
	kind := corev1.SchemeGroupVersion.WithKind("ServiceAccount")
	for name, tc := range map[string]struct {
		object client.Object
		list   client.ObjectList
	}{
		"typed":        {&corev1.ServiceAccount{}, &corev1.ServiceAccountList{}},
		"unstructured": {&unstructured.Unstructured{}, &unstructured.UnstructuredList{}},
		"metadata":     {&metav1.PartialObjectMetadata{}, &metav1.PartialObjectMetadataList{}},
	} {
		tc.object.GetObjectKind().SetGroupVersionKind(kind)
		tc.list.GetObjectKind().SetGroupVersionKind(kind.GroupVersion().WithKind("ServiceAccountList"))
		before := f.lists()
		for range 3 {
			testutil.NoError(t, f.cached().Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: "a"}, tc.object))
			testutil.NoError(t, f.cached().List(t.Context(), tc.list))
			wantEqual(t, name+" items", meta.LenList(tc.list), 2)
		}
		wantEqual(t, name+" NotFound", apierrors.IsNotFound(f.cached().Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: "c"}, tc.object)), true)
		wantEqual(t, name+" lists", f.lists(), before+1)
	}
	wantEqual(t, "gets", f.API.Count(testutil.Request{User: f.User, Verb: "get", Resource: "serviceaccounts"}), 0)
}

func TestSomeKindsAreNeverCached(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) { o.Cache.Uncached = []client.Object{&corev1.Node{}} })
	for _, list := range []client.ObjectList{&corev1.SecretList{}, &corev1.ConfigMapList{}, &corev1.NodeList{}} {
		testutil.NoError(t, f.cached().List(t.Context(), list))
	}
	wantEqual(t, "watches", f.API.Count(testutil.Request{User: f.User, Verb: "watch"}), 0)
}

func TestSelectorsTransformsAndIndexesLeaveEtcdAlone(t *testing.T) {
	t.Parallel()
	byName := func(object client.Object) []string { return []string{object.GetName()} }
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.UserAgent = "my-operator"
		o.Cache.Indexes = []etcdpool.Index{{Object: &corev1.Pod{}, Field: "fixed", Extract: byName}}
		o.Cache.ByObject = map[client.Object]cache.ByObject{&corev1.Pod{}: {
			Label: labels.SelectorFromSet(labels.Set{"selected": "yes"}),
			Transform: func(object any) (any, error) {
				object.(*corev1.Pod).Spec = corev1.PodSpec{}
				return object, nil
			},
		}}
	})
	testutil.NoError(t, f.Node(0).CreatePod(t.Context(), f.ID, map[string]string{"selected": "yes"}))
	informers := testutil.Must(f.pool.Cache(t.Context(), f.Key))
	testutil.NoError(t, informers.IndexField(t.Context(), &corev1.Pod{}, "before", byName))
	testutil.Must(informers.GetInformer(t.Context(), &corev1.Pod{}, cache.BlockUntilSynced(false)))
	wantEqual(t, "WaitForCacheSync", informers.WaitForCacheSync(t.Context()), true)
	testutil.NoError(t, informers.IndexField(t.Context(), &corev1.Pod{}, "after", byName))

	for _, field := range []string{"fixed", "before", "after"} {
		var pods corev1.PodList
		testutil.NoError(t, informers.List(t.Context(), &pods, client.MatchingFields{field: f.ID}))
		if len(pods.Items) != 1 || pods.Items[0].Spec.NodeName != "" {
			t.Errorf("by the index %q: %v", field, pods.Items)
		}
		wantEqual(t, "a second index of that name fails", informers.IndexField(t.Context(), &corev1.Pod{}, field, byName) != nil, true)
	}
	wantEqual(t, "the etcd pod is not selected", apierrors.IsNotFound(informers.Get(t.Context(), f.pod(0), &corev1.Pod{})), true)
	testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
	wantEqual(t, "requests by another agent", f.API.Count(testutil.Request{User: f.User})-f.API.Count(testutil.Request{User: f.User, UserAgent: "my-operator"}), 0)
}

func TestHandlersAreResynced(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) { o.Cache.SyncPeriod = 1200 * time.Millisecond })
	f.create("a")
	m := f.watch()
	testutil.EventuallyEqual(t, "a resync", func() bool { return m.count() > 1 }, true)
	wantEqual(t, "lists", f.lists(), 1)
}

func TestTheRateLimitCoversAllClientsAndCountsAsNoFailure(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.QPS, o.Burst = 0.001, 1 })
	clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
	testutil.Must(clientset.Discovery().ServerVersion())
	for range 4 {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		_, err := clientset.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		cancel()
		if err == nil || !strings.Contains(err.Error(), "rate limiter") || errors.Is(err, remoteerr.ErrConnection) {
			t.Fatalf("got %v", err)
		}
	}
	wantEqual(t, "failures", f.status().Failures, 0)
}

func TestAForbiddenKindSaysSoAtOnce(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) { o.APITimeout = time.Hour })
	k := f.Kubeconfig()
	k.Client = testutil.Must(f.API.CA.Client("powerless"))
	f.secrets.Set(f.kubeconfig(k))
	cached, w := f.cached(), testutil.Must(f.pool.Watch(f.Key, "w", &corev1.ServiceAccount{}, newMirror(t)))
	for _, err := range []error{cached.List(t.Context(), &corev1.ServiceAccountList{}), w.WaitForSync(t.Context())} {
		if !apierrors.IsForbidden(err) || errors.Is(err, remoteerr.ErrConnection) {
			t.Errorf("got %v", err)
		}
	}
	f.publish(f.KubeconfigSecret())
	testutil.Eventually(t, "the list", func() error { return w.WaitForSync(t.Context()) })
}

func TestAKindThatIsInstalledLater(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	kind := schema.GroupVersionKind{Group: f.ID + ".example.com", Version: "v1", Kind: "Widget"}
	widget := func() *unstructured.Unstructured {
		object := &unstructured.Unstructured{}
		object.SetGroupVersionKind(kind)
		object.SetName("one")
		return object
	}
	cached, m := testutil.Must(f.pool.Client(t.Context(), f.Key)), newMirror(t)
	testutil.Must(f.pool.Watch(f.Key, "widgets", widget(), m))
	get := func() error { return cached.Get(t.Context(), client.ObjectKey{Name: "one"}, widget()) }
	wantEqual(t, "no match", meta.IsNoMatchError(get()), true)

	crd := &unstructured.Unstructured{}
	testutil.NoError(t, crd.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "widgets.%[1]s"}, "spec": {"group": %[1]q, "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"},
		"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`, kind.Group)))
	testutil.NoError(t, cached.Create(t.Context(), crd))
	testutil.Eventually(t, "the kind", func() error { return cached.Create(t.Context(), widget()) })
	testutil.Eventually(t, "the cached widget", get)
	testutil.EventuallyEqual(t, "events", m.count, 1)
}

func TestWatchesAreNamedAndCanBeStopped(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0))
	f.create("a")
	f.cutOff()
	first, second := newMirror(t), newMirror(t)
	w := testutil.Must(f.pool.Watch(f.Key, "w", &corev1.ServiceAccount{}, first))
	again := testutil.Must(f.pool.Watch(f.Key, "w", &corev1.ServiceAccount{}, second))
	wantReason(t, w.WaitForSync(t.Context()), remoteerr.Refused)
	wantEqual(t, "synced while down", w.HasSynced(), false)
	if _, err := f.pool.Watch(f.Key, "w", &corev1.Node{}, second); err == nil || !strings.Contains(err.Error(), "another name") {
		t.Errorf("the name was taken by another kind, and got %v", err)
	}

	f.Relay().Heal()
	testutil.EventuallyEqual(t, "the sync", again.HasSynced, true)
	wantEqual(t, "events", [2]int{first.count(), second.count()}, [2]int{1, 0})

	w.Stop()
	<-again.Done()
	testutil.NoError(t, testutil.Must(f.pool.Watch(f.Key, "w", &corev1.ServiceAccount{}, second)).WaitForSync(t.Context()))
	f.create("b")
	testutil.EventuallyEqual(t, "events of the new watch", second.count, 2)
	wantEqual(t, "events of the stopped watch", first.count(), 1)
	wantEqual(t, "a wait on the stopped watch fails", w.WaitForSync(t.Context()) != nil, true)
	wantEqual(t, "lists", f.lists(), 1)
}

func TestNewNamesTheBadCacheOption(t *testing.T) {
	t.Parallel()
	index := etcdpool.Index{Object: &corev1.Node{}, Field: "f", Extract: func(client.Object) []string { return nil }}
	for says, options := range map[string]etcdpool.CacheOptions{
		"Node is listed twice":      {ByObject: map[client.Object]cache.ByObject{&corev1.Node{}: {}, new(corev1.Node): {}}},
		"it is listed twice":        {Indexes: []etcdpool.Index{index, index}},
		"Extract function":          {Indexes: []etcdpool.Index{{Object: &corev1.Node{}, Field: "f"}}},
		"the object is nil":         {Uncached: []client.Object{nil}},
		"Cache.ListTimeout":         {ListTimeout: -1},
		"Cache.MaxStaleness":        {MaxStaleness: -1},
		"name it in Cache.ByObject": {Indexes: []etcdpool.Index{{Object: &corev1.ConfigMap{}, Field: "f", Extract: index.Extract}}},
	} {
		_, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore()}, Cache: options})
		if err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("want %q, got %v", says, err)
		}
	}
}

func TestOneInformerSpansSeveralNamespaces(t *testing.T) {
	t.Parallel()
	first := newCacheFixture(t, members(0))
	first.create("a")
	second := newCacheFixture(t, members(0), func(o *etcdpool.Options) {
		for _, by := range o.Cache.ByObject {
			by.Namespaces[first.namespace] = cache.Config{}
		}
	})
	second.create("b")
	m := second.watch()
	wantEqual(t, "objects at the sync", m.count(), 2)
	var list corev1.ServiceAccountList
	testutil.NoError(t, second.cached().List(t.Context(), &list))
	wantEqual(t, "items", len(list.Items), 2)
	first.create("c")
	second.create("d")
	testutil.EventuallyEqual(t, "events", m.count, 4)
}

func TestTheMapperAnswersEveryKindOfQuestion(t *testing.T) {
	t.Parallel()
	mapper := newFixture(t, members(0)).live().RESTMapper()
	kind := schema.GroupVersionKind{Group: "apps", Version: "v1", Kind: "Deployment"}
	resource := kind.GroupVersion().WithResource("deployments")
	wantEqual(t, "by version", *testutil.Must(mapper.RESTMapping(kind.GroupKind(), "v1")), *testutil.Must(mapper.RESTMapping(kind.GroupKind())))
	wantEqual(t, "mappings", testutil.Must(mapper.RESTMappings(kind.GroupKind()))[0].Resource, resource)
	wantEqual(t, "kind", testutil.Must(mapper.KindFor(resource)), testutil.Must(mapper.KindsFor(resource))[0])
	wantEqual(t, "resource", testutil.Must(mapper.ResourceFor(resource)), testutil.Must(mapper.ResourcesFor(resource))[0])
	wantEqual(t, "singular", testutil.Must(mapper.ResourceSingularizer("deployments")), "deployment")
	wantEqual(t, "an unknown version", meta.IsNoMatchError(errOf(mapper.RESTMapping(kind.GroupKind(), "v9"))), true)
}
