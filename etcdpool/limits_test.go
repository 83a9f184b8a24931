package etcdpool_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const mebibyte = 1 << 20

// flood answers with text that has no end. It keeps a pool with no limit from filling the
// machine: after floodCap bytes of one response it hangs up, and fails the test.
type flood struct {
	t        *testing.T
	requests atomic.Int32
}

const floodCap = 64 * mebibyte

func (f *flood) of(start, repeated string) testutil.Hook {
	chunk := strings.Repeat(repeated, 1+(64<<10)/len(repeated))
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		f.requests.Add(1)
		w.Header().Set("Content-Type", "application/json")
		_, err := io.WriteString(w, start)
		for sent := 0; err == nil; sent += len(chunk) {
			if sent > floodCap {
				f.t.Errorf("the pool has taken %d MiB of one response", sent/mebibyte)
				panic(http.ErrAbortHandler)
			}
			_, err = io.WriteString(w, chunk)
		}
	}
}

func TestAResponseThatNeverEndsIsRefused(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		path, option string
		call         func(context.Context, *fixture) error
	}{
		"a live list": {"/nodes", "Limits.ResponseBytes", func(ctx context.Context, f *fixture) error { return f.live().List(ctx, &corev1.NodeList{}) }},
		"a cached list": {"/nodes", "Limits.ResponseBytes", func(ctx context.Context, f *fixture) error {
			return testutil.Must(f.pool.Client(ctx, f.Key)).List(ctx, &corev1.NodeList{})
		}},
		"etcd's pods": {"/pods", "Limits.Members", func(ctx context.Context, f *fixture) error { return errOf(f.pool.EtcdNodes(ctx, f.Key)) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(1), noTrials, func(o *etcdpool.Options) { o.Limits.ResponseBytes = 8 * mebibyte })
			live, endless := f.live(), &flood{t: t}
			f.Front.Intercept(only(pathHas(tc.path), endless.of("", " ")))
			wantReason(t, tc.call(t.Context(), f), remoteerr.TooLarge, tc.option)
			wantEqual(t, "requests", endless.requests.Load(), 1)
			testutil.NoError(t, readAPI(t.Context(), live))
			wantEqual(t, "sockets", f.Relay().Accepted(), 1)
		})
	}
}

func TestAListWhosePagesNeverEndIsRefusedUntilItEnds(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), func(o *etcdpool.Options) { o.Limits.ListBytes = 32 << 10 })
	f.create("real")
	page := `{"kind":"ServiceAccountList","apiVersion":"v1","metadata":{"resourceVersion":"1","continue":"more"},"items":[]` + strings.Repeat(" ", 10<<10) + `}`
	f.Front.Intercept(only(pathHas("/serviceaccounts"), answers(http.StatusOK, "application/json", page)))
	var list corev1.ServiceAccountList
	wantReason(t, f.cached().List(t.Context(), &list), remoteerr.TooLarge, "the list of ServiceAccount", "Limits.ListBytes")

	f.Front.Intercept(nil)
	testutil.Eventually(t, "the list works", func() error { return f.cached().List(t.Context(), &list) })
	wantEqual(t, "objects", len(list.Items), 1)
}

func TestEventsThatNeverEndDoNotFillAnInformer(t *testing.T) {
	t.Parallel()
	const limit, padding = mebibyte, 10 << 10
	f := newCacheFixture(t, behindGateway(0), func(o *etcdpool.Options) { o.Limits.ListBytes = limit })
	var watches atomic.Int32
	f.Front.Intercept(only(isWatch, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if watches.Add(1) > 1 {
			next.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		for n := 0; n < floodCap/padding && r.Context().Err() == nil; n++ {
			_, _ = fmt.Fprintf(w, `{"type":"ADDED","object":{"kind":"ServiceAccount","apiVersion":"v1","metadata":`+
				`{"namespace":%q,"name":"a%d","uid":"%[2]d","resourceVersion":"2","annotations":{"a":%q}}}}`, f.namespace, n, strings.Repeat("x", padding))
		}
	}))
	m := f.watch()
	testutil.Eventually(t, "the informer has listed again", func() error {
		if held := len(m.snapshot()); held > limit/padding+10 {
			t.Fatalf("the informer holds %d objects of %d bytes", held, padding)
		}
		if watches.Load() < 2 {
			return fmt.Errorf("%d watches", watches.Load())
		}
		return nil
	})
	f.create("real")
	f.converge(f.API, f.cached(), m)
}

func TestAnEventThatNeverEndsEndsItsWatch(t *testing.T) {
	t.Parallel()
	f, endless := newFixture(t, behindGateway(0)), &flood{t: t}
	first := `{"type":"ADDED","object":{"kind":"Node","apiVersion":"v1","metadata":{"name":"}\"{"}}}`
	f.Front.Intercept(only(isWatch, endless.of(first+"[", `"`+strings.Repeat("x", 1000)+"\",{},\n")))
	w := testutil.Must(testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Nodes().Watch(t.Context(), metav1.ListOptions{}))
	defer w.Stop()
	wantEqual(t, "the first event", (<-w.ResultChan()).Type, watch.Added)
	last := <-w.ResultChan()
	if status, _ := last.Object.(*metav1.Status); status == nil || !strings.Contains(status.Message, "an event of the watch is over the limit") {
		t.Errorf("the watch ended with %+v", last)
	}
}

func TestTooManyPodsGiveAnErrorAndNoTunnels(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) { o.Limits.Members = 3 })
	core, pods := f.API.Client.CoreV1(), []string{"a", "b", "c"}
	model := testutil.Must(core.Pods("kube-system").Get(t.Context(), f.Node(0).Pod, metav1.GetOptions{}))
	for _, name := range pods {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: f.ID + name, Labels: model.Labels}, Spec: model.Spec}
		pod.Spec.NodeName = f.ID + name
		testutil.Must(core.Pods("kube-system").Create(t.Context(), pod, metav1.CreateOptions{}))
	}
	wantReason(t, errOf(f.pool.EtcdNodes(t.Context(), f.Key)), remoteerr.TooLarge, "more than 3 nodes", "Limits.Members")
	wantReason(t, errOf(f.pool.Etcd(t.Context(), f.Key)), remoteerr.TooLarge)
	wantEqual(t, "tunnels", f.Node(0).Member.Relay.Accepted(), 0)
	testutil.NoError(t, readAPI(t.Context(), f.live()))

	testutil.NoError(t, core.Pods("kube-system").Delete(t.Context(), f.ID+pods[0], *metav1.NewDeleteOptions(0)))
	testutil.Eventually(t, "the member is reached", func() error { return errOf(f.pool.EtcdMember(t.Context(), f.Key, f.Node(0).Name)) })
}

func TestTooManyEndpointsGiveAnError(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	h := newHostedEtcd(t, e, []string{e.Member(0).Relay.Addr(), testutil.ClosedAddr(t)}, func(o *etcdpool.Options) { o.Limits.Members = 1 })
	wantReason(t, errOf(h.pool.Etcd(t.Context(), h.key)), remoteerr.TooLarge, "Limits.Members")
}

func TestAReplyFromEtcdHasALimitToo(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	etcd := newHostedEtcd(t, e, e.Endpoints(), func(o *etcdpool.Options) { o.Limits.ResponseBytes = 100_000 }).anyVoter()
	testutil.Must(etcd.Put(t.Context(), "large", strings.Repeat("x", 100_000)))
	if _, err := etcd.Get(t.Context(), "large"); err == nil || !strings.Contains(err.Error(), "larger than max") {
		t.Errorf("got %v", err)
	}
	testutil.NoError(t, readEtcd(t.Context(), etcd))
}

func TestATimeoutSaysThatTheAnswerHadBegun(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(0), func(o *etcdpool.Options) { o.APITimeout = short })
	live := f.live()
	testutil.NoError(t, live.List(t.Context(), &corev1.NodeList{}))
	f.Front.Intercept(only(pathHas("/nodes"), func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		for r.Context().Err() == nil {
			_, _ = io.WriteString(w, " ")
			_ = http.NewResponseController(w).Flush()
			time.Sleep(short / 20)
		}
	}))
	wantReason(t, live.List(t.Context(), &corev1.NodeList{}), remoteerr.Timeout, "began, and was not complete within 2s", "Options.APITimeout")
}
