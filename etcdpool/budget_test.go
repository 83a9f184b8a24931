package etcdpool_test

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// forCallers gives a handler callers' requests, and answers probes as a healthy cluster.
func forCallers(handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == probePath {
			clusterWithUID("one")(w, r)
		} else {
			handler(w, r)
		}
	}
}

// puttingOff answers as the API server's priority and fairness does, with a status.
func puttingOff(status, seconds int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Audit-Id", "1")
		w.Header().Set("Retry-After", strconv.Itoa(seconds))
		http.Error(w, "Too many requests, please try again later.", status)
	}
}

func discoversNamespaces(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write([]byte(`{"kind": "APIResourceList", "groupVersion": "v1", "resources": [{"name": "namespaces", "kind": "Namespace"}]}`))
}

func TestRetryAfterIsFollowedForAsLongAsTheCallHasTime(t *testing.T) {
	t.Parallel()
	const s = time.Second
	for name, tc := range map[string]struct {
		method            string
		status, seconds   int
		deadline, took    time.Duration
		sent, servedAfter int32
	}{
		"a read that is then served":    {method: "GET", status: 429, seconds: 2, servedAfter: 2, sent: 3, took: 4 * s},
		"a change that is then served":  {method: "POST", status: 429, seconds: 2, servedAfter: 2, sent: 3, took: 4 * s},
		"a read after a 503":            {method: "GET", status: 503, seconds: 1, servedAfter: 1, sent: 2, took: s},
		"a change after a 503":          {method: "POST", status: 503, seconds: 1, sent: 1},
		"waits that outlast APITimeout": {method: "GET", status: 429, seconds: 3, sent: 4, took: 9 * s},
		"one wait that would":           {method: "GET", status: 429, seconds: 32, sent: 1},
		"waits that outlast a deadline": {method: "GET", status: 429, seconds: 2, deadline: 3 * s, sent: 2, took: 2 * s},
		"one wait within a deadline":    {method: "GET", status: 429, seconds: 32, deadline: time.Minute, servedAfter: 1, sent: 2, took: 32 * s},
		"no wait, again and again":      {method: "GET", status: 429, seconds: 0, sent: 11},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				var sent atomic.Int32
				b := newBubble(t)
				b.connect(forCallers(func(w http.ResponseWriter, r *http.Request) {
					if n := sent.Add(1); tc.servedAfter == 0 || n <= tc.servedAfter {
						puttingOff(tc.status, tc.seconds)(w, r)
					} else {
						w.Header().Set("Audit-Id", "1")
					}
				}))
				ctx := t.Context()
				if tc.deadline != 0 {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, tc.deadline)
					defer cancel()
				}
				rest := testutil.Must(b.pool.Clientset(ctx, b.Key)).CoreV1().RESTClient()
				took, err := timed(func() error { return rest.Verb(tc.method).Resource("nodes").Body([]byte("{}")).Do(ctx).Error() })
				wantEqual(t, "time", took, tc.took)
				wantEqual(t, "requests", sent.Load(), tc.sent)
				if tc.servedAfter != 0 {
					testutil.NoError(t, err)
					return
				}
				answer, ok := errors.AsType[*apierrors.StatusError](err)
				wantEqual(t, "the answer is passed on", ok && int(answer.Status().Code) == tc.status, true)
				seconds, _ := apierrors.SuggestsClientDelay(err)
				wantEqual(t, "the suggested delay", seconds, tc.seconds)
			})
		})
	}
}

func TestForgetEndsAWaitForRetryAfter(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t)
		b.connect(forCallers(puttingOff(http.StatusTooManyRequests, 9)))
		result := inBackground(t, b.call)
		synctest.Wait()
		b.pool.Forget(b.Key)
		took, err := timed(result)
		wantReason(t, err, remoteerr.Closed)
		wantEqual(t, "time", took, 0)
	})
}

func TestDiscoveryEndsByTheCallersDeadline(t *testing.T) {
	t.Parallel()
	for name, handler := range map[string]http.HandlerFunc{"silent": neverAnswering, "busy": puttingOff(http.StatusTooManyRequests, 2)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t)
				b.connect(forCallers(handler))
				live := b.live()
				patient := inBackground(t, func() error { return readAPI(t.Context(), live) })
				synctest.Wait()
				ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
				defer cancel()
				took, err := timed(func() error { return readAPI(ctx, live) })
				wantReason(t, err, remoteerr.Timeout)
				wantEqual(t, "time", took, 200*time.Millisecond)
				wantEqual(t, "the other call fails too", patient() != nil, true)
			})
		})
	}
}

func TestADeadlineThatPassesBetweenTwoStepsIsTyped(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t)
		b.connect(forCallers(discoversNamespaces))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		live := testutil.Must(b.pool.LiveClient(ctx, b.Key))
		testutil.Must(live.IsObjectNamespaced(&corev1.Namespace{}))
		<-ctx.Done()
		err := readAPI(ctx, live)
		wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Timeout).MaybeSent, false)
		wantEqual(t, "it matches the context's error", errors.Is(err, context.DeadlineExceeded), true)
	})
}

func TestACrowdDiscoversAKindInTurnAndHoldsUpNoOtherKind(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var discoveries atomic.Int32
		b := newBubble(t)
		b.connect(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/api/v1":
				discoveries.Add(1)
				task.Pause(r.Context(), time.Second, nil)
				discoversNamespaces(w, r)
			case "/apis/rbac.authorization.k8s.io/v1":
				neverAnswering(w, r)
			default:
				clusterWithUID("one")(w, r)
			}
		})
		live := b.live()
		stuck := inBackground(t, func() error { return live.List(t.Context(), &rbacv1.RoleList{}) })
		synctest.Wait()
		// The first to ask gives up before the answer.
		hasty, cancel := context.WithTimeout(t.Context(), time.Second/2)
		defer cancel()
		first := inBackground(t, func() error { return readAPI(hasty, live) })
		synctest.Wait()
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() {
				if took, err := timed(func() error { return readAPI(t.Context(), live) }); err != nil || took != 3*time.Second/2 {
					t.Errorf("after %v: %v", took, err)
				}
			})
		}
		callers.Wait()
		wantEqual(t, "discoveries", discoveries.Load(), 2)
		wantReason(t, first(), remoteerr.Timeout)
		wantReason(t, stuck(), remoteerr.Timeout)
	})
}

func TestTheStepsOfACallShareOneBound(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		// Each step takes nearly all that it may: max(1 s, 2 × 1 s + 2 s) + 10 s is not enough for them.
		const bound = 14 * time.Second
		b := newBubble(t, func(o *etcdpool.Options) {
			o.MaxQueueWait, o.DialTimeout, o.EtcdTimeout = time.Second, time.Second, time.Second
		})
		b.connect(forCallers(func(w http.ResponseWriter, r *http.Request) {
			task.Pause(r.Context(), 9*time.Second, nil)
			discoversNamespaces(w, r)
		}))
		took, err := timed(func() error { return b.live().Get(t.Context(), b.Key, &corev1.Namespace{}) })
		wantReason(t, err, remoteerr.Timeout)
		wantEqual(t, "time", took, bound)
		wantEqual(t, "failures", b.status().Failures, 0)
	})
}
