package etcdpool_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/transport"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// withoutAuditID is a response that has lost its Audit-Id.
type withoutAuditID struct{ http.ResponseWriter }

func (w withoutAuditID) WriteHeader(code int) {
	w.Header().Del("Audit-Id")
	w.ResponseWriter.WriteHeader(code)
}

func (w withoutAuditID) Flush() { w.ResponseWriter.(http.Flusher).Flush() }

func dropsAuditID(w http.ResponseWriter, r *http.Request, next http.Handler) {
	next.ServeHTTP(withoutAuditID{w}, r)
}

func TestAGatewaysOwnAnswerIsNoAnswer(t *testing.T) {
	t.Parallel()
	empty, bare404 := answers(200, "application/json", `{}`), answers(404, "text/plain", "404 page not found")
	for name, tc := range map[string]struct {
		before, hook testutil.Hook
	}{
		"200 {}":                        {nil, empty},
		"200 {}, while probes pass":     {nil, only(pathHas("/serviceaccounts"), empty)},
		"200 {}, with no Audit-Id ever": {dropsAuditID, empty},
		"a Status of success":           {nil, answers(200, "application/json", `{"kind": "Status", "apiVersion": "v1", "status": "Success"}`)},
		"404":                           {nil, bare404},
		"404, while probes pass":        {nil, only(pathHas("/serviceaccounts"), bare404)},
		"404, with no Audit-Id ever":    {dropsAuditID, bare404},
		"the same while probes pass": {dropsAuditID, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			only(pathHas("/serviceaccounts"), bare404)(withoutAuditID{w}, r, next)
		}},
		"a Status of 404, with none": {dropsAuditID, answersStatus(404, "no such cluster")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, ctx := newCacheFixture(t, behindGateway(0), unwatchful), t.Context()
			f.Front.Intercept(tc.before)
			f.create("x")
			live, clientset := f.live(), testutil.Must(f.pool.Clientset(ctx, f.Key))
			untyped := dynamic.NewForConfigOrDie(f.pool.StableConfig(f.Key)).Resource(corev1.SchemeGroupVersion.WithResource("serviceaccounts"))
			for _, call := range []func() error{
				func() error { return live.Delete(ctx, account(f.namespace, "x")) },
				func() error {
					return errOf(clientset.CoreV1().ServiceAccounts(f.namespace).List(ctx, metav1.ListOptions{}))
				},
				func() error { return untyped.Namespace(f.namespace).Delete(ctx, "x", metav1.DeleteOptions{}) },
			} {
				// Each call meets the fault on a connection that has just worked.
				f.Front.Intercept(tc.before)
				testutil.Eventually(t, "a read", func() error { return f.get(live, "x") })
				f.Front.Intercept(tc.hook)
				err := call()
				wantReason(t, err, remoteerr.Unreachable)
				wantEqual(t, "it passes for NotFound", apierrors.IsNotFound(err), false)
			}
		})
	}
}

func TestAGatewayMayDropTheAuditID(t *testing.T) {
	t.Parallel()
	f, ctx := newCacheFixture(t, behindGateway(0)), t.Context()
	f.Front.Intercept(dropsAuditID)
	live, cached, m := f.live(), f.cached(), f.watch()
	testutil.NoError(t, live.Create(ctx, account(f.namespace, "x")))
	f.converge(f.API, cached, m)
	wantEqual(t, "a conflict", apierrors.IsAlreadyExists(live.Create(ctx, account(f.namespace, "x"))), true)
	testutil.NoError(t, live.Delete(ctx, account(f.namespace, "x")))
	wantEqual(t, "no such object", apierrors.IsNotFound(f.get(live, "x")), true)
	wantEqual(t, "no such kind", meta.IsNoMatchError(errOf(live.RESTMapper().RESTMapping(schema.GroupKind{Group: "example.com", Kind: "Nonesuch"}, "v1"))), true)

	discovery := testutil.Must(f.pool.Clientset(ctx, f.Key)).Discovery()
	testutil.Must(discovery.ServerVersion())
	testutil.Must(discovery.ServerPreferredResources())
	wantEqual(t, "plain text", string(testutil.Must(discovery.RESTClient().Get().AbsPath("/livez").DoRaw(ctx))), "ok")
	testutil.NoError(t, discovery.RESTClient().Verb(http.MethodHead).AbsPath("/apis").Do(ctx).Error())
	wantEqual(t, "no such resource", apierrors.IsNotFound(discovery.RESTClient().Get().AbsPath("/apis/example.com/v1/nonesuches").Do(ctx).Error()), true)

	f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		only(needsEtcd, answers(429, "text/plain", "slow down"))(withoutAuditID{w}, r, next)
	})
	wantEqual(t, "no such object, while probes are throttled", apierrors.IsNotFound(f.get(live, "x")), true)
	wantEqual(t, "sockets", f.Relay().Accepted(), 1)
}

func TestAGatewaysPageIsNoLog(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0), unwatchful)
	pods := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Pods("default")
	f.Front.Intercept(answers(200, "text/html", "<html>Please sign in</html>"))
	stream, err := pods.GetLogs("web", &corev1.PodLogOptions{}).Stream(t.Context())
	if err == nil {
		t.Fatalf("the log is %q", testutil.Must(io.ReadAll(stream)))
	}
	wantReason(t, err, remoteerr.Unreachable)
}

func TestARefusalSaysWhoRefused(t *testing.T) {
	t.Parallel()
	t.Run("the API server", func(t *testing.T) {
		t.Parallel()
		f := newFixture(t, members(0), func(o *etcdpool.Options) {
			o.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
				return transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: "somebody-else"}, next)
			}
		})
		k := f.Kubeconfig()
		k.Client = testutil.Must(f.API.CA.Client("powerless"))
		f.secrets.Set(f.kubeconfig(k))
		wantReason(t, errOf(f.pool.LiveClient(t.Context(), f.Key)), remoteerr.Unauthorized, "the API server at", "cannot impersonate")
	})
	t.Run("a proxy", func(t *testing.T) {
		t.Parallel()
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
		defer proxy.Close()
		f := newFixture(t, members(0))
		k := f.Kubeconfig()
		k.ProxyURL = proxy.URL
		f.secrets.Set(f.kubeconfig(k))
		wantReason(t, errOf(f.pool.LiveClient(t.Context(), f.Key)), remoteerr.Unreachable, "the proxy "+strings.TrimPrefix(proxy.URL, "http://")+" answered 403 Forbidden")
	})
}
