package etcdpool_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/openapi3"
	"k8s.io/client-go/rest"
	clientforward "k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// toolCalls builds one client of each sort, and returns a call on each.
func toolCalls(ctx context.Context, config *rest.Config) map[string]func() error {
	namespaces := corev1.SchemeGroupVersion.WithResource("namespaces")
	typed, untyped := kubernetes.NewForConfigOrDie(config), dynamic.NewForConfigOrDie(config)
	partial, served := metadata.NewForConfigOrDie(config), discovery.NewDiscoveryClientForConfigOrDie(config)
	return map[string]func() error{
		"generated": func() error { return errOf(typed.CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})) },
		"dynamic":   func() error { return errOf(untyped.Resource(namespaces).Get(ctx, "default", metav1.GetOptions{})) },
		"metadata":  func() error { return errOf(partial.Resource(namespaces).Get(ctx, "default", metav1.GetOptions{})) },
		"discovery": func() error { return errOf(served.ServerGroups()) },
		"OpenAPI": func() error {
			return errOf(openapi3.NewRoot(served.OpenAPIV3()).GVSpecAsMap(schema.GroupVersion{Group: "coordination.k8s.io", Version: "v1"}))
		},
		"watch": func() error {
			w, err := untyped.Resource(namespaces).Watch(ctx, metav1.ListOptions{})
			if err == nil {
				w.Stop()
			}
			return err
		},
	}
}

func TestClientsOnAStableConfigAreLikeThePoolsOwn(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	calls := toolCalls(t.Context(), f.pool.StableConfig(f.Key))
	wantEqual(t, "reads of Secrets before the first call", f.secrets.Reads(), 0)
	wantEqual(t, "the state", f.status().State, etcdpool.StateIdle)

	for name, call := range calls {
		testutil.Eventually(t, name+" works", call) // The server publishes OpenAPI some time after it is ready.
	}
	testutil.NoError(t, readAPI(t.Context(), f.live()))
	wantEqual(t, "sockets", f.Relay().Accepted(), 1)

	f.cutOff()
	f.awaitState(etcdpool.StateDown)
	for name, call := range calls {
		if err := hasReason(call(), remoteerr.Refused); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	f.pool.Forget(f.Key)
	for name, call := range calls {
		if err := call(); !remoteerr.IsNotOurs(err) {
			t.Errorf("%s, after Forget: %v", name, err)
		}
	}
}

func TestAStableConfigThatWasNeverUsedEndsWithItsCluster(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	call := toolCalls(t.Context(), f.pool.StableConfig(f.Key))["dynamic"]
	f.pool.Forget(f.Key)
	testutil.NoError(t, hasReason(call(), remoteerr.Closed))
	testutil.NoError(t, toolCalls(t.Context(), f.pool.StableConfig(f.Key))["dynamic"]())
}

func TestClientsOnAStableConfigShareTheRateLimit(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.QPS, o.Burst = 0.001, 2 })
	calls := toolCalls(t.Context(), f.pool.StableConfig(f.Key))
	testutil.NoError(t, errors.Join(calls["generated"](), calls["dynamic"]()))
	if _, shed := errors.AsType[*remoteerr.OverloadError](calls["metadata"]()); !shed {
		t.Error("a third call was not shed")
	}
}

func TestAToolSendsAMutationOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0))
	maps := kubernetes.NewForConfigOrDie(f.pool.StableConfig(f.Key)).CoreV1().ConfigMaps("default")
	for name, answer := range map[string]func(http.ResponseWriter, *http.Request){
		"a redirect": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, r.URL.Path, http.StatusTemporaryRedirect)
		},
		"a 503 with Retry-After": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Retry-After", "0")
			answersStatus(http.StatusServiceUnavailable, "later")(w, r, nil)
		},
		"a reset": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		var sent atomic.Int32
		f.Front.Intercept(only(pathHas("/configmaps"), func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
			sent.Add(1)
			answer(w, r)
		}))
		if _, err := maps.Create(t.Context(), &corev1.ConfigMap{}, metav1.CreateOptions{}); err == nil || sent.Load() != 1 {
			t.Errorf("after %s it was sent %d times, and gave %v", name, sent.Load(), err)
		}
	}
}

func TestEachKeyHasItsOwnHostUnderOneName(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	hosts := map[string]bool{}
	for _, key := range []types.NamespacedName{
		{Namespace: "a", Name: "b-c"}, {Namespace: "a-b", Name: "c"}, {Name: "a"}, {Namespace: "a"}, {Namespace: "..", Name: ".."},
		{Namespace: "a", Name: "b/c"}, {Namespace: "a/b", Name: "c"}, {Namespace: "a", Name: "b%2Fc"}, {Namespace: "a", Name: "b:2Fc"}, {Name: "?#@ \n"},
	} {
		config := f.pool.StableConfig(key)
		target := kubernetes.NewForConfigOrDie(config).CoreV1().RESTClient().Get().Resource("pods").URL()
		if hosts[config.Host] || target.Host != "remote-cluster.invalid" || target.String() != config.Host+"/api/v1/pods" {
			t.Errorf("%q has the Host %s, and its pods are at %s", key, config.Host, target)
		}
		hosts[config.Host] = true
	}
	if err := toolCalls(t.Context(), f.pool.StableConfig(types.NamespacedName{}))["dynamic"](); err == nil || !strings.Contains(err.Error(), "has no name") {
		t.Errorf("a key with no name gave %v", err)
	}
}

func TestAToolThatDialsByItselfIsToldWhatToUse(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	config := f.pool.StableConfig(f.Key)
	pod := kubernetes.NewForConfigOrDie(config).CoreV1().RESTClient().Post().Namespace("default").Resource("pods").Name("web").URL()
	stream := func(e remotecommand.Executor, err error) error {
		testutil.NoError(t, err)
		return e.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdout: io.Discard})
	}
	transport, upgrader, err := spdy.RoundTripperFor(config)
	testutil.NoError(t, err)
	_, _, overSPDY := spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, pod).Dial("portforward.k8s.io")
	_, _, overWebSocket := testutil.Must(clientforward.NewSPDYOverWebsocketDialer(pod, config)).Dial("portforward.k8s.io")
	upgrade := testutil.Must(http.NewRequest(http.MethodGet, pod.String(), nil))
	upgrade.Header.Set("Upgrade", "websocket")

	for name, err := range map[string]error{
		"exec over SPDY":              stream(remotecommand.NewSPDYExecutor(config, http.MethodPost, pod)),
		"exec over WebSocket":         stream(remotecommand.NewWebSocketExecutor(config, http.MethodGet, pod.String())),
		"port-forward over SPDY":      overSPDY,
		"port-forward over WebSocket": overWebSocket,
		"an upgrade on the transport": errOf(config.Transport.RoundTrip(upgrade)),
	} {
		if err == nil || !strings.Contains(err.Error(), "Pool.Exec") || !strings.Contains(err.Error(), "Pool.DialPod") {
			t.Errorf("%s: %v", name, err)
		}
	}
	wantEqual(t, "sockets", f.Relay().Accepted(), 0)
}
