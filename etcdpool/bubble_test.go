package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// probePath is what the pool asks for to prove a new connection and to probe a held one.
const probePath = "/api/v1/namespaces/kube-system"

// bubble is a fixture for testing/synctest. Its API server answers inside
// WrapTransport and has no socket, so synctest.Wait tells when the pool has done
// all that it can. Its breaker makes no trials.
type bubble struct {
	*fixture
	ca *testutil.CA

	mu       sync.Mutex
	handlers map[string]http.HandlerFunc // by token; any other token gets 401
	requests map[string]int              // by token
	stalls   map[string]*stall           // by path
}

func newBubble(t *testing.T, options ...option) *bubble {
	t.Helper()
	cluster := &testutil.Cluster{Key: types.NamespacedName{Namespace: "default", Name: "bubble"}}
	b := &bubble{
		fixture: &fixture{Cluster: cluster, t: t, secrets: testutil.NewSecretStore()}, ca: newCA(),
		handlers: map[string]http.HandlerFunc{}, requests: map[string]int{}, stalls: map[string]*stall{},
	}
	b.pool = newPool(t, b.secrets, logr.Discard(), noTrials, func(o *etcdpool.Options) {
		for _, apply := range options {
			apply(o)
		}
		o.WrapTransport = func(http.RoundTripper) http.RoundTripper { return roundTripFunc(b.roundTrip) }
		o.Profile.Dial = func(context.Context, string, string) (net.Conn, error) {
			return nil, errors.New("a bubble has no network")
		}
	})
	return b
}

func (b *bubble) roundTrip(req *http.Request) (*http.Response, error) {
	token := strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")
	b.mu.Lock()
	b.requests[token]++
	handler, stall := b.handlers[token], b.stalls[req.URL.Path]
	b.mu.Unlock()

	if handler == nil {
		handler = answering(http.StatusUnauthorized)
	}
	w := httptest.NewRecorder()
	handler(w, req)
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	if stall != nil {
		stall.enter()
	}
	return w.Result(), nil
}

// handle says how requests with a token are answered from now on.
func (b *bubble) handle(token string, handler http.HandlerFunc) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.handlers[token] = handler
}

// stallAnswer holds back the next answer for a path, after the server has given it.
func (b *bubble) stallAnswer(path string) *stall {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stalls[path] = newStall(b.t)
	return b.stalls[path]
}

func (b *bubble) requestsWith(token string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.requests[token]
}

// secret returns a kubeconfig with a token. Each token has its own server name,
// so that a new one takes a new connection.
func (b *bubble) secret(token string) *corev1.Secret { return b.secretOf(b.Key, token) }

func (b *bubble) secretOf(key types.NamespacedName, token string) *corev1.Secret {
	return testutil.KubeconfigSecret(key, testutil.Kubeconfig{Server: "https://127.0.0.1:1", TLSServerName: token + ".test", CA: b.ca.CertPEM, Token: token})
}

// call makes one request to the API server.
func (b *bubble) call() error { return b.callTo(b.t.Context(), b.Key) }

func (b *bubble) callTo(ctx context.Context, key types.NamespacedName) error {
	clientset, err := b.pool.Clientset(ctx, key)
	if err != nil {
		return err
	}
	return clientset.CoreV1().RESTClient().Get().AbsPath("/version").Do(ctx).Error()
}

// connect has the cluster answer with a handler, and connects to it.
func (b *bubble) connect(handler http.HandlerFunc) {
	b.t.Helper()
	b.handle("token", handler)
	b.publish(b.secret("token"))
	testutil.NoError(b.t, errOf(b.pool.Clientset(b.t.Context(), b.Key)))
}

// timed returns how long a call has taken. In a bubble that is exact.
func timed(call func() error) (time.Duration, error) {
	began := time.Now()
	err := call()
	return time.Since(began), err
}

// settle lets the pool do all that it would in a few seconds. That is time for
// a re-read of the Secrets, and not for a routine probe or a trial.
func (*bubble) settle() {
	time.Sleep(3 * time.Second)
	synctest.Wait()
}

// clusterWithUID answers as the API server of the cluster that has this identity.
func clusterWithUID(uid string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Audit-Id", "1")
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"metadata": {"uid": %q}}`, uid)
	}
}

// distant answers as a healthy cluster does, after a while.
func distant(latency time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		task.Pause(r.Context(), latency, nil)
		clusterWithUID("one")(w, r)
	}
}

func neverAnswering(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// answering answers with a status and nothing else, as a gateway does.
func answering(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }
}
