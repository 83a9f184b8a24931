package etcdpool_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// behindGateway is a cluster of n members whose Front a test can intercept.
func behindGateway(n int) testutil.ClusterOptions {
	options := members(n)
	options.Front = true
	return options
}

// watchful probes often. Otherwise only a caller's trouble sets off a probe in a test's time.
func watchful(o *etcdpool.Options) { o.ProbeInterval = 300 * time.Millisecond }

func unwatchful(o *etcdpool.Options) { o.ProbeInterval = time.Hour }

// answers is a gateway's own answer to a request.
func answers(code int, contentType, body string) testutil.Hook {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(code)
		fmt.Fprint(w, body)
	}
}

func answersStatus(code int, message string) testutil.Hook {
	return answers(code, "application/json", fmt.Sprintf(`{"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": %q, "code": %d}`, message, code))
}

// only gives a hook the requests that match, and passes on the rest.
func only(matches func(*http.Request) bool, hook testutil.Hook) testutil.Hook {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if matches(r) {
			hook(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	}
}

func pathHas(parts ...string) func(*http.Request) bool {
	return func(r *http.Request) bool {
		for _, part := range parts {
			if strings.Contains(r.URL.Path, part) {
				return true
			}
		}
		return false
	}
}

// needsEtcd matches the pool's read of kube-system from etcd.
func needsEtcd(r *http.Request) bool { return r.URL.Path == probePath && r.URL.RawQuery == "" }

func hangs(_ http.ResponseWriter, r *http.Request, _ http.Handler) { <-r.Context().Done() }

// gatewayFaults are answers that a gateway gives on every path.
var gatewayFaults = map[string]struct {
	answer testutil.Hook
	reason remoteerr.Reason
	says   string
}{
	"503 Status":  {answersStatus(503, "no tunnel to the cluster"), remoteerr.Unreachable, "503 Service Unavailable: no tunnel to the cluster"},
	"500 as text": {answers(500, "text/plain", "agent\ndisconnected\x1b"), remoteerr.Unreachable, "500 Internal Server Error: agent disconnected"},
	"530 as HTML": {answers(530, "text/html", "<html>origin down</html>"), remoteerr.Unreachable, "origin down"},
	"403 as JSON": {answers(403, "application/json", `{"Message": "the token has expired"}`), remoteerr.Unauthorized, "the token has expired"},
	"403 Status":  {answersStatus(403, "access denied"), remoteerr.Unauthorized, "access denied"},
	"200 as JSON": {answers(200, "application/json", `{"healthy": true}`), remoteerr.Unreachable, "check the kubeconfig's server"},
	"404 as text": {answers(404, "text/plain", "no such cluster"), remoteerr.Unreachable, "check the kubeconfig's server"},
}

func TestAGatewayThatAnswersForItselfIsAnOutage(t *testing.T) {
	t.Parallel()
	for name, tc := range gatewayFaults {
		for activity, probing := range map[string]option{"busy": unwatchful, "idle": watchful} {
			t.Run(name+"/"+activity, func(t *testing.T) {
				t.Parallel()
				f := newFixture(t, behindGateway(0), probing)
				live := f.live()
				testutil.NoError(t, readAPI(t.Context(), live))
				reads := f.secrets.Reads()

				f.Front.Intercept(tc.answer)
				if activity == "busy" {
					wantEqual(t, "the first call is a connection error", errors.Is(readAPI(t.Context(), live), remoteerr.ErrConnection), true)
				}
				f.awaitState(etcdpool.StateDown)
				wantReason(t, readAPI(t.Context(), live), tc.reason, tc.says)
				wantEqual(t, "the Secret was read again", f.secrets.Reads() > reads, true)

				f.Front.Intercept(nil)
				f.awaitState(etcdpool.StateConnected)
			})
		}
	}
}

// The gateway answers by itself the pings of HTTP/2, and the handshakes of HTTP/1's further sockets.
func TestAGatewayWhoseBackendIsSilentIsAnOutage(t *testing.T) {
	t.Parallel()
	for name, http1 := range map[string]bool{"HTTP/2": false, "HTTP/1": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(0), impatient, watchful)
			if http1 {
				f.Front.SpeakOnlyHTTP1()
			}
			live := f.live()
			// Over HTTP/1 the watch's socket keeps the connection open when those of a probe are closed.
			w := testutil.Must(testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets(f.ID).Watch(t.Context(), metav1.ListOptions{}))
			defer w.Stop()

			f.Front.Intercept(hangs)
			f.awaitState(etcdpool.StateDown)
			wantReason(t, readAPI(t.Context(), live), remoteerr.Timeout)

			f.Front.Intercept(nil)
			f.awaitState(etcdpool.StateConnected)
		})
	}
}

func TestAnUpdateToSuchAGatewayIsRejected(t *testing.T) {
	t.Parallel()
	for name, tc := range gatewayFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(0))
			f.Front.Intercept(tc.answer)
			direct := f.Kubeconfig()
			direct.Server = f.API.URL()
			f.secrets.Set(f.kubeconfig(direct))
			live := f.live()

			f.publish(f.KubeconfigSecret())
			testutil.Eventually(t, "the update is reported", func() error { return hasReason(f.status().RefreshErr, tc.reason, tc.says) })
			testutil.NoError(t, readAPI(t.Context(), live))
		})
	}
}

func TestAGatewaysReasonIsQuotedWithoutTheToken(t *testing.T) {
	t.Parallel()
	for name, format := range map[string]func(string) string{
		"as text": func(text string) string { return text },
		"as JSON": func(text string) string { return `{"message": "` + strings.ReplaceAll(text, "/", `\/`) + `"}` },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(0))
			k := f.Kubeconfig()
			k.Token = "a/secret"
			f.secrets.Set(f.kubeconfig(k))
			f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				http.Error(w, format("refused "+r.Header.Get("Authorization")+strings.Repeat(" at length", 1000)), http.StatusForbidden)
			})
			err := errOf(f.pool.LiveClient(t.Context(), f.Key))
			wantReason(t, err, remoteerr.Unauthorized, "refused Bearer [redacted]")
			wantEqual(t, "the message is short", len(err.Error()) < 1000, true)
		})
	}
}

func TestAUserWhoMayReadNoneOfThosePathsKeepsOneConnection(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), watchful)
	f.secrets.Set(f.kubeconfig(f.tenant()))
	var refused atomic.Int32
	f.Front.Intercept(only(pathHas("/readyz", "/version"), counted(&refused, answersStatus(403, "hardened"))))
	f.live()
	awaitAtLeast(t, "probes", &refused, 8)
	wantEqual(t, "sockets", f.Relay().Accepted(), 1)
}

func TestAGatewayMayCloseThePathsThatThePoolAsksFor(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		closed []string
		answer testutil.Hook
		probe  string
	}{
		"kube-system, with a bare Status": {[]string{probePath}, answersStatus(403, "the role covers other namespaces"), "/readyz"},
		"kube-system, as not found":       {[]string{probePath}, answers(404, "text/plain", "not found"), "/readyz"},
		"kube-system and /readyz":         {[]string{probePath, "/readyz"}, answers(403, "text/plain", "denied"), "/version"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(0), watchful)
			var refused atomic.Int32
			f.Front.Intercept(only(pathHas(tc.closed...), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				refused.Add(1)
				tc.answer(w, r, next)
			}))
			testutil.NoError(t, readAPI(t.Context(), f.live()))

			testutil.EventuallyEqual(t, "probes", func() bool { return f.API.Count(testutil.Request{User: f.User, URI: tc.probe}) > 3 }, true)
			wantEqual(t, "refused requests, which are not repeated", int(refused.Load()), len(tc.closed))
			f.Front.Intercept(answersStatus(503, "no tunnel to the cluster"))
			f.awaitState(etcdpool.StateDown)
		})
	}
}

func TestAServerThatAnswersOnlyFromMemoryIsDownHoweverBusy(t *testing.T) {
	t.Parallel()
	for name, answer := range map[string]testutil.Hook{"reads hang": hangs, "reads fail": answersStatus(500, "etcdserver: no leader")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			registry := prometheus.NewPedanticRegistry()
			f := newCacheFixture(t, behindGateway(1), impatient, watchful, func(o *etcdpool.Options) { o.Metrics = registry })
			live, cached, etcd := f.live(), f.cached(), f.etcd()
			testutil.NoError(t, readAPI(t.Context(), cached))

			f.Front.Intercept(only(needsEtcd, answer))
			testutil.Eventually(t, "calls are refused", func() error { return hasReason(readAPI(t.Context(), live), remoteerr.StorageUnavailable) })
			failure := wantReason(t, readAPI(t.Context(), cached), remoteerr.StorageUnavailable, "cannot reach its etcd")
			wantEqual(t, "breaker open", failure.BreakerOpen, true)
			wantEqual(t, "is an API error", apierrors.IsInternalError(&failure), false)
			testutil.NoError(t, readEtcd(t.Context(), etcd))
			wantReason(t, f.status().Err, remoteerr.StorageUnavailable)
			_, failures := scrape(registry, "etcdpool_failures_total", "reason=StorageUnavailable", "target=APIServer")
			wantEqual(t, "failures are counted", failures > 0, true)
			for event := range f.pool.Subscribe(t.Context()) {
				if event.Type == etcdpool.EventDisconnected {
					wantReason(t, event.Err, remoteerr.StorageUnavailable)
					break
				}
			}

			f.Front.Intercept(nil)
			f.awaitState(etcdpool.StateConnected)
		})
	}
}
