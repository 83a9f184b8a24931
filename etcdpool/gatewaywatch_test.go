package etcdpool_test

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func isWatch(r *http.Request) bool { return r.URL.Query().Get("watch") == "true" }

// heldHeaders sends a response's headers only with its first bytes.
type heldHeaders struct {
	http.ResponseWriter
	written atomic.Bool
}

func (w *heldHeaders) Write(p []byte) (int, error) {
	w.written.Store(true)
	return w.ResponseWriter.Write(p)
}

func (w *heldHeaders) Flush() {
	if w.written.Load() {
		w.ResponseWriter.(http.Flusher).Flush()
	}
}

func holdsHeaders(w http.ResponseWriter, r *http.Request, next http.Handler) {
	next.ServeHTTP(&heldHeaders{ResponseWriter: w}, r)
}

// awaitCached waits until a cached read finds an account.
func (f cacheFixture) awaitCached(cached client.Client, name string) {
	f.t.Helper()
	testutil.Eventually(f.t, "the cache has "+name, func() error { return f.get(cached, name) })
}

func TestACacheStaysCurrentWhateverAGatewayDoesToItsWatch(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		watch        testutil.Hook
		http1, polls bool
	}{
		"holds the headers":           {watch: holdsHeaders},
		"holds them, on HTTP/1":       {watch: holdsHeaders, http1: true},
		"buffers it, as nginx does":   {watch: testutil.Buffers, http1: true, polls: true},
		"ends it at once":             {watch: answers(200, "application/json", ""), polls: true},
		"says that it is not allowed": {watch: answersStatus(405, "no watches"), polls: true},
		"resets it at once": {polls: true, watch: func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			w.Header().Set("Content-Type", "application/json")
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0))
			if tc.http1 {
				f.Front.SpeakOnlyHTTP1()
			}
			f.Front.Intercept(only(isWatch, tc.watch))
			f.create("old")
			cached := f.cached()
			testutil.NoError(t, cached.Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: "old"}, &corev1.ServiceAccount{}))
			m := f.watch()

			f.create("new")
			f.remove("old")
			f.converge(f.API, cached, m)
			wantEqual(t, "it has listed again", f.lists() > 1, tc.polls)
			wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
		})
	}
}

func TestACallersWatchOutwaitsHeadersThatAreHeld(t *testing.T) {
	t.Parallel()
	for name, http1 := range map[string]bool{"HTTP/2": false, "HTTP/1": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0), func(o *etcdpool.Options) { o.APITimeout = short })
			if http1 {
				f.Front.SpeakOnlyHTTP1()
			}
			f.Front.Intercept(testutil.Buffers)
			f.create("x")
			accounts := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().ServiceAccounts(f.namespace)
			w, err := accounts.Watch(t.Context(), metav1.ListOptions{ResourceVersion: "0", TimeoutSeconds: new(int64(2 * short / time.Second))})
			testutil.NoError(t, err)
			defer w.Stop()
			wantEqual(t, "the event", (<-w.ResultChan()).Type, watch.Added)
		})
	}
}

func TestACallersWatchDoesNotOutwaitTheCheckOfItsSocket(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0), unwatchful, func(o *etcdpool.Options) { o.APITimeout = short })
	f.Front.SpeakOnlyHTTP1()
	secrets := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets(f.ID)

	f.Front.Intercept(only(func(r *http.Request) bool { return r.URL.Path == probePath && !needsEtcd(r) }, hangs))
	wantReason(t, errOf(secrets.Watch(t.Context(), metav1.ListOptions{})), remoteerr.Timeout, "APITimeout")
}

func TestACallersWatchDoesNotWaitOnAnIdleSocketThatHasDied(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0), unwatchful)
	f.Front.SpeakOnlyHTTP1()
	secrets := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets(f.ID)
	testutil.Must(secrets.List(t.Context(), metav1.ListOptions{}))
	f.Relay().FreezeExisting() // A NAT has forgotten the sockets.

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	w, err := secrets.Watch(ctx, metav1.ListOptions{})
	testutil.NoError(t, err)
	w.Stop()
}

func TestACallersWatchDoesNotOutwaitARefusalThatStalls(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0), func(o *etcdpool.Options) { o.APITimeout = short })
	secrets := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets(f.ID)
	f.Front.Intercept(only(isWatch, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.WriteHeader(http.StatusServiceUnavailable)
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	wantReason(t, errOf(secrets.Watch(ctx, metav1.ListOptions{})), remoteerr.Timeout, "APITimeout")
}

func TestReadsWaitWhileNothingProvesTheCache(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), fresh, func(o *etcdpool.Options) { o.APITimeout = time.Hour })
	f.Front.Intercept(only(isWatch, silent))
	cached := f.cached()
	testutil.NoError(t, cached.List(t.Context(), &corev1.ServiceAccountList{}))
	passes := make(chan struct{})
	f.Front.Intercept(only(pathHas("/serviceaccounts"), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		select {
		case <-passes:
			next.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}))
	f.create("new")

	testutil.Eventually(t, "a read waits", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), short/10)
		defer cancel()
		return hasReason(cached.List(ctx, &corev1.ServiceAccountList{}), remoteerr.CacheNotSynced)
	})
	wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
	close(passes)
	testutil.NoError(t, f.get(cached, "new"))
}

func TestAWatchDoesNotStayOnASocketThatNoProbeUses(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), watchful, fresh)
	f.Front.SpeakOnlyHTTP1()
	var sockets sync.Map
	var watches atomic.Int32
	f.Front.Intercept(only(isWatch, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		_, again := sockets.LoadOrStore(r.RemoteAddr, true)
		if again {
			t.Error("the watch is renewed on the same socket")
		}
		watches.Add(1)
		next.ServeHTTP(w, r)
	}))
	f.watch()
	awaitAtLeast(t, "watches", &watches, 3)
}

func TestAKindThatCannotBeWatchedIsReadFromLists(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	ctx := t.Context()
	cached := testutil.Must(f.pool.Client(ctx, f.Key))
	want := testutil.Must(f.API.Client.CoreV1().ComponentStatuses().List(ctx, metav1.ListOptions{}))
	for lists := 1; lists <= 3; lists++ {
		testutil.EventuallyEqual(t, "another list", func() bool {
			var got corev1.ComponentStatusList
			testutil.NoError(t, cached.List(ctx, &got))
			wantEqual(t, "items", len(got.Items), len(want.Items))
			return f.API.Count(testutil.Request{User: f.User, Verb: "list", Resource: "componentstatuses"}) >= lists
		}, true)
	}
}
