package capi_test

import (
	"errors"
	"net"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var apiOnly = testutil.ClusterOptions{NoEtcd: true}

func quickRetries(o *kcpadapter.Options) {
	o.Pool.Breaker = breaker.Options{MinBackoff: 50 * time.Millisecond, MaxBackoff: 200 * time.Millisecond}
}

func TestConnectionErrorsMatchBoth(t *testing.T) {
	r, ctx := newRig(t, apiOnly), t.Context()
	c := r.manage(clustercache.Options{}, quickRetries)
	r.start()
	cached, live := testutil.Must(c.GetClient(ctx, r.Key)), testutil.Must(c.GetUncachedClient(ctx, r.Key))
	pod := &corev1.Pod{ObjectMeta: r.meta("absent")}
	key, patch, config := client.ObjectKeyFromObject(pod), client.RawPatch(types.MergePatchType, []byte("{}")), applycorev1.Pod(pod.Name, pod.Namespace)
	for _, reader := range []client.Reader{cached, live} {
		if err := reader.Get(ctx, key, pod); !apierrors.IsNotFound(err) || errors.Is(err, clustercache.ErrClusterNotConnected) {
			t.Errorf("the server's answer became %v", err)
		}
	}

	r.outage()
	r.awaitState(c, etcdpool.StateDown)
	for name, err := range map[string]error{
		"GetClient":          errorOf(c.GetClient(ctx, r.Key)),
		"GetReader":          errorOf(c.GetReader(ctx, r.Key)),
		"GetUncachedClient":  errorOf(c.GetUncachedClient(ctx, r.Key)),
		"GetRESTConfig":      errorOf(c.GetRESTConfig(ctx, r.Key)),
		"Watch":              c.Watch(ctx, r.Key, &countingWatcher{name: "watch"}),
		"cached Get":         cached.Get(ctx, key, pod),
		"cached List":        cached.List(ctx, &corev1.PodList{}),
		"live Get":           live.Get(ctx, key, pod),
		"Apply":              cached.Apply(ctx, config),
		"Create":             cached.Create(ctx, pod),
		"Update":             cached.Update(ctx, pod),
		"Patch":              cached.Patch(ctx, pod, patch),
		"Delete":             cached.Delete(ctx, pod),
		"DeleteAllOf":        cached.DeleteAllOf(ctx, pod),
		"IsObjectNamespaced": errorOf(cached.IsObjectNamespaced(&clusterv1.Machine{})),
		"RESTMapping":        errorOf(cached.RESTMapper().RESTMapping(schema.GroupKind{Group: "example.com", Kind: "Unseen"}, "v1")),
		"KindFor":            errorOf(cached.RESTMapper().KindFor(schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "unseens"})),
		"status Apply":       cached.Status().Apply(ctx, config),
		"status Update":      cached.Status().Update(ctx, pod),
		"status Patch":       cached.Status().Patch(ctx, pod, patch),
		"subresource Get":    cached.SubResource("status").Get(ctx, pod, &corev1.Pod{}),
		"subresource Create": cached.SubResource("binding").Create(ctx, pod, &corev1.Binding{}),
	} {
		if reason(err) == "" {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if state := c.GetHealthCheckingState(ctx, r.Key); state.ConsecutiveFailures == 0 || !state.LastProbeTime.After(state.LastProbeSuccessTime) || state.LastProbeSuccessTime.IsZero() {
		t.Errorf("the health in an outage is %+v", state)
	}

	r.Relay().Heal()
	testutil.Eventually(t, "the kept client works again", func() error { return cached.List(ctx, &corev1.PodList{}) })
}

func TestAShedCallIsNoOutage(t *testing.T) {
	r, ctx := newRig(t, apiOnly), t.Context()
	c := r.manage(clustercache.Options{Client: clustercache.ClientOptions{QPS: 0.001, Burst: 2}})
	r.start()
	live := testutil.Must(c.GetUncachedClient(ctx, r.Key))
	testutil.NoError(t, live.List(ctx, &corev1.NamespaceList{})) // With its discovery, this uses up the burst.
	for range 10 {
		err := live.List(ctx, &corev1.NamespaceList{})
		if _, shed := errors.AsType[*remoteerr.OverloadError](err); !shed || errors.Is(err, clustercache.ErrClusterNotConnected) {
			t.Fatalf("got %v", err)
		}
	}
	if state := c.GetHealthCheckingState(ctx, r.Key); state.ConsecutiveFailures != 0 || state.LastProbeSuccessTime.IsZero() {
		t.Errorf("the health is %+v", state)
	}
}

func TestHealthAloneStartsTheConnection(t *testing.T) {
	r := newRig(t, apiOnly)
	c := r.manage(clustercache.Options{}) // Not started, so nothing else connects.
	testutil.EventuallyEqual(t, "a success", func() bool { return c.GetHealthCheckingState(t.Context(), r.Key).LastProbeSuccessTime.IsZero() }, false)
	if state := c.GetHealthCheckingState(t.Context(), client.ObjectKey{Namespace: r.Key.Namespace, Name: "absent"}); state != (clustercache.HealthCheckingState{}) {
		t.Errorf("a cluster that does not exist has the state %+v", state)
	}
}

func TestHealthIsTheAPIServersWhenEtcdWasAskedForFirst(t *testing.T) {
	r := newRig(t, apiOnly)
	c := r.manage(clustercache.Options{}, func(o *kcpadapter.Options) { o.Pool.Profile.NoEtcd = true })
	if _, err := c.Pool().Etcd(t.Context(), r.Key); err == nil {
		t.Fatal("got a client for an etcd that does not exist")
	}
	r.awaitState(c, etcdpool.StateNotReady)
	testutil.EventuallyEqual(t, "no success", func() bool { return c.GetHealthCheckingState(t.Context(), r.Key).LastProbeSuccessTime.IsZero() }, false)
}

func TestTheClusterDecidesWhetherToConnect(t *testing.T) {
	r := newRig(t, apiOnly)
	c := r.manage(clustercache.Options{WatchFilterValue: "mine", ClusterFilter: func(c *clusterv1.Cluster) bool { return c.Labels["skip"] == "" }})
	r.start()
	mine := map[string]string{clusterv1.WatchLabel: "mine"}
	for _, step := range []struct {
		name   string
		change func()
		want   remoteerr.Reason
	}{
		{"no label", func() {}, remoteerr.NotManaged},
		{"not provisioned", func() { r.provision(false); r.label(mine) }, remoteerr.NotReady},
		{"provisioned", func() { r.provision(true) }, ""},
		{"filtered", func() { r.label(map[string]string{clusterv1.WatchLabel: "mine", "skip": "yes"}) }, remoteerr.NotManaged},
		{"deleted", func() { testutil.NoError(t, r.admin.Delete(t.Context(), r.object)) }, remoteerr.Closed},
	} {
		step.change()
		testutil.EventuallyEqual(t, step.name, func() bool {
			_, err := c.GetClient(t.Context(), r.Key)
			return reason(err) == step.want && (err == nil) == (step.want == "")
		}, true)
	}
}

func TestOptionsAreTranslated(t *testing.T) {
	r, ctx := newRig(t, apiOnly), t.Context()
	secrets := testutil.NewSecretStore(r.Secrets()...)
	annotate := func(value string) func(any) (any, error) {
		return func(object any) (any, error) {
			object.(client.Object).SetAnnotations(map[string]string{"transform": value})
			return object, nil
		}
	}
	var syncPeriod time.Duration
	c := r.manage(clustercache.Options{
		SecretClient: secrets,
		Cache: clustercache.CacheOptions{
			SyncPeriod:       new(time.Hour),
			DefaultTransform: annotate("default"),
			ByObject:         map[client.Object]cache.ByObject{&corev1.Namespace{}: {Transform: annotate("own")}},
			Indexes: []clustercache.CacheOptionsIndex{{Object: &corev1.Namespace{}, Field: "name", ExtractValue: func(o client.Object) []string {
				return []string{o.GetName()}
			}}},
		},
		Client: clustercache.ClientOptions{
			Timeout: 42 * time.Second, QPS: 43, Burst: 44, UserAgent: "provider",
			Cache: clustercache.ClientCacheOptions{DisableFor: []client.Object{&corev1.ServiceAccount{}}},
		},
	}, func(o *kcpadapter.Options) { syncPeriod = o.Pool.Cache.SyncPeriod })

	config := testutil.Must(c.GetRESTConfig(ctx, r.Key))
	if config.Timeout != 42*time.Second || config.QPS != 43 || config.Burst != 44 || config.UserAgent != "provider" || syncPeriod != time.Hour {
		t.Errorf("got %v, %v, %v, %q and %v", config.Timeout, config.QPS, config.Burst, config.UserAgent, syncPeriod)
	}
	if secrets.Reads() == 0 {
		t.Error("SecretClient was not asked")
	}

	reader := testutil.Must(c.GetReader(ctx, r.Key))
	account, limits := &corev1.ServiceAccount{ObjectMeta: r.meta("a")}, &corev1.LimitRange{ObjectMeta: r.meta("a")}
	r.create(account)
	r.create(limits)
	for object, want := range map[client.Object]string{account: "", limits: "default"} {
		testutil.Eventually(t, "the read", func() error { return reader.Get(ctx, client.ObjectKeyFromObject(object), object) })
		if got := object.GetAnnotations()["transform"]; got != want {
			t.Errorf("a %T went through the transform %q, want %q", object, got, want)
		}
	}
	var list corev1.NamespaceList
	testutil.NoError(t, reader.List(ctx, &list, client.MatchingFields{"name": "default"}))
	if len(list.Items) != 1 || list.Items[0].Annotations["transform"] != "own" {
		t.Errorf("the index found %v", list.Items)
	}
}

func TestItsOwnClusterIsReachedFromInside(t *testing.T) {
	r := newRig(t, apiOnly)
	r.create(&corev1.ServiceAccount{ObjectMeta: r.meta("default")})
	pod := &corev1.Pod{ObjectMeta: r.meta("manager"), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "manager", Image: "manager"}}}}
	r.create(pod)
	inside := testutil.NewTestRelay(t, r.API.Addr())
	host, port, err := net.SplitHostPort(inside.Addr())
	testutil.NoError(t, err)
	t.Setenv("KUBERNETES_SERVICE_HOST", host)
	t.Setenv("KUBERNETES_SERVICE_PORT", port)
	t.Setenv("POD_NAMESPACE", pod.Namespace)
	t.Setenv("POD_NAME", pod.Name)

	t.Setenv("POD_UID", "a namesake's")
	c := r.manage(clustercache.Options{})
	stop := r.start()
	testutil.EventuallyEqual(t, "the pod is looked for", func() bool {
		return r.API.Count(testutil.Request{User: r.User, Verb: "get", Resource: "pods"}) > 0
	}, true)
	r.move(c)
	stop()
	if inside.Accepted() > 0 {
		t.Error("a pod with another UID was taken for this one")
	}

	t.Setenv("POD_UID", string(pod.UID))
	c = r.manage(clustercache.Options{}, quickRetries)
	r.start()
	r.awaitHost(c, inside.URL())

	inside.Refuse()
	inside.Cut()
	r.awaitHost(c, r.Relay().URL())
}
