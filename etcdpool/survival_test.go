package etcdpool_test

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// churn creates and deletes accounts until it is stopped. A list could not make
// up for a lost event.
func (f cacheFixture) churn() (events func() int, stop func()) {
	var wg sync.WaitGroup
	var stopped atomic.Bool
	var count atomic.Int64
	wg.Go(func() {
		for i := 0; !stopped.Load(); i++ {
			f.create("churn-" + strconv.Itoa(i))
			f.remove("churn-" + strconv.Itoa(i))
			count.Add(2)
			time.Sleep(10 * time.Millisecond)
		}
	})
	stop = func() {
		stopped.Store(true)
		wg.Wait()
	}
	f.t.Cleanup(stop)
	return func() int { return int(count.Load()) }, stop
}

func TestWatchesLoseNoEventAndListNothing(t *testing.T) {
	t.Parallel()
	rotate := func(f cacheFixture, old string) {
		next := f.TokenKubeconfig()
		f.publish(f.kubeconfig(next))
		testutil.EventuallyEqual(f.t, "the new token", func() bool { return testutil.Must(f.pool.RESTConfig(f.t.Context(), f.Key)).BearerToken == next.Token }, true)
		f.API.RevokeToken(old)
	}
	for name, tc := range map[string]struct {
		disturb  func(f cacheFixture, token string, someWrites func())
		sameConn bool
	}{
		"the token changes": {func(f cacheFixture, token string, _ func()) { rotate(f, token) }, true},
		"the token changes and connections are cut": {func(f cacheFixture, token string, _ func()) {
			rotate(f, token)
			f.Relay().Cut()
		}, false},
		"the token is revoked before it is replaced": {func(f cacheFixture, token string, someWrites func()) {
			f.API.RevokeToken(token)
			f.Relay().Cut()
			f.awaitState(etcdpool.StateDown)
			someWrites()
			f.secrets.Set(f.kubeconfig(f.TokenKubeconfig()))
		}, false},
		"the endpoint moves": {func(f cacheFixture, _ string, _ func()) {
			old := f.Relay()
			testutil.Must(f.MoveEndpoint())
			old.Refuse()
			f.publish(f.KubeconfigSecret())
			testutil.EventuallyEqual(f.t, "old sockets", old.Open, 0)
		}, false},
		"an outage": {func(f cacheFixture, _ string, someWrites func()) {
			f.cutOff()
			f.awaitState(etcdpool.StateDown)
			someWrites()
			f.Relay().Heal()
		}, false},
		"the connection goes silent": {func(f cacheFixture, _ string, _ func()) { f.Relay().FreezeExisting() }, false},
		"the Secret is deleted for a while": {func(f cacheFixture, _ string, someWrites func()) {
			f.secrets.Delete(f.KubeconfigSecret())
			f.pool.Refresh(f.Key)
			f.awaitState(etcdpool.StateDown)
			someWrites()
			f.publish(f.KubeconfigSecret())
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, fronted(0), impatient, func(o *etcdpool.Options) { o.ProbeInterval, o.Cache.MaxStaleness = time.Second, time.Hour })
			k := f.TokenKubeconfig()
			f.secrets.Set(f.kubeconfig(k))
			cached, m := f.cached(), f.watch()
			written, stop := f.churn()
			someWrites := func() {
				target := written() + 10
				testutil.EventuallyEqual(t, "writes", func() bool { return written() >= target }, true)
			}
			someWrites()
			testutil.EventuallyEqual(t, "a first event, to resume from", func() bool { return m.count() > 0 }, true)
			tc.disturb(f, k.Token, someWrites)
			someWrites()
			stop()
			testutil.EventuallyEqual(t, "events", m.count, written())
			f.converge(f.API, cached, m)
			wantEqual(t, "lists", f.lists(), 1)
			if tc.sameConn {
				wantEqual(t, "watches", f.API.Count(testutil.Request{User: f.User, Verb: "watch"}), 1)
			}
		})
	}
}

func TestProbesRebuildNothing(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(1), func(o *etcdpool.Options) {
		o.ProbeInterval, o.RefreshInterval, o.Cache.MaxStaleness = 20*time.Millisecond, 200*time.Millisecond, time.Hour
	})
	f.watch()
	f.etcd()
	testutil.EventuallyEqual(t, "many probes", func() bool {
		return f.API.Count(testutil.Request{User: f.User, Verb: "get", Resource: "namespaces"}) > 100
	}, true)
	wantEqual(t, "lists of accounts and pods", f.API.Count(testutil.Request{User: f.User, Verb: "list"}), 2)
	wantEqual(t, "watches", f.API.Count(testutil.Request{User: f.User, Verb: "watch"}), 2)
	wantEqual(t, "log lines", len(f.logs.Lines()), 1)
}

// It is not parallel, since it reads the process's own log.
func TestAnOutageFailsCachedReadsAndLogsTwoLines(t *testing.T) {
	f := newCacheFixture(t, members(1))
	f.create("a")
	cached, m := f.cached(), f.watch()
	f.etcd()
	f.converge(f.API, cached, m)
	f.logs.Reset()
	libraryLogs.Reset()

	f.cutOff()
	f.awaitState(etcdpool.StateDown)
	testutil.EventuallyEqual(t, "several trials", func() bool {
		wantReason(t, cached.List(t.Context(), &corev1.ServiceAccountList{}), remoteerr.Refused)
		wantReason(t, cached.List(t.Context(), &corev1.NodeList{}), remoteerr.Refused)
		return f.status().Failures > 6
	}, true)
	f.Relay().Heal()
	f.create("b")
	f.converge(f.API, cached, m)
	f.awaitMemberState(0, etcdpool.StateConnected)

	// The rig's kubelet logs in this process too.
	lines := slices.DeleteFunc(append(f.logs.Lines(), libraryLogs.Lines()...), func(line string) bool { return strings.Contains(line, "forward") })
	if len(lines) != 2 || !strings.Contains(lines[0], "Cannot reach the cluster") || !strings.Contains(lines[1], "Connected") {
		t.Errorf("logged:\n%s", strings.Join(lines, "\n"))
	}
}

func TestCachesFollowAClusterWhoseHistoryIsLost(t *testing.T) {
	t.Parallel()
	cluster := members(0)
	cluster.APIServer = testutil.NewTestAPIServer(t, testutil.APIServerOptions{DisableWatchCache: true})
	f := newCacheFixture(t, cluster)
	f.create("kept", "deleted", "reborn")
	cached, m := f.cached(), f.watch()
	whileCutOff := func(change func()) {
		f.cutOff()
		f.awaitState(etcdpool.StateDown)
		change()
		f.Relay().Heal()
	}

	t.Log("compaction")
	whileCutOff(func() {
		f.remove("deleted")
		f.remove("reborn")
		f.create("reborn", "added")
		testutil.NoError(t, f.API.Compact(t.Context()))
	})
	f.converge(f.API, cached, m)
	wantEqual(t, "lists", f.lists(), 2)
	wantEqual(t, "events", m.count(), 3+4)

	t.Log("a restore from an older snapshot")
	snapshot := testutil.Must(f.API.Store.Snapshot(t.Context()))
	// This informer's position is too early to show the restore.
	ghost := testutil.Must(f.API.Client.CoreV1().Nodes().Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "ghost"}}, metav1.CreateOptions{}))
	getGhost := func() error { return cached.Get(t.Context(), client.ObjectKeyFromObject(ghost), &corev1.Node{}) }
	testutil.NoError(t, getGhost())
	f.remove("kept")
	for i := range 100 { // more than a restart writes
		f.create("lost-" + strconv.Itoa(i))
	}
	f.converge(f.API, cached, m)
	whileCutOff(func() {
		f.API.Stop()
		testutil.NoError(t, f.API.Store.Restore(t.Context(), snapshot))
		testutil.NoError(t, f.API.Start(t.Context()))
		f.create("x", "y", "z")
	})
	f.converge(f.API, cached, m)
	wantEqual(t, "objects", len(m.snapshot()), 6)
	testutil.EventuallyEqual(t, "the Node to go", func() bool { return apierrors.IsNotFound(getGhost()) }, true)

	t.Log("another cluster under the same name")
	other := testutil.NewTestCluster(t, members(0))
	f.makeNamespace(other.API)
	f.createIn(other.API, "kept", "foreign")
	f.publish(f.kubeconfig(other.Kubeconfig()))
	f.converge(other.API, cached, m)
	f.createIn(other.API, "later")
	f.converge(other.API, cached, m)
}

// serveNodes stands in for an API server that is at version 9. Its nth list of
// Nodes is empty and has the version n.
func (f *fixture) serveNodes(watch func(w http.ResponseWriter, version string)) {
	f.serveNodesWith(func() string { return "" }, watch)
}

func (f *fixture) serveNodesWith(items func() string, watch func(w http.ResponseWriter, version string)) {
	var lists atomic.Int32
	f.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Audit-Id", "1")
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.URL.Path == "/api/v1":
			fmt.Fprint(w, `{"resources": [{"name": "nodes", "kind": "Node"}]}`)
		case r.URL.Path != "/api/v1/nodes", testutil.IsMark(r):
			fmt.Fprint(w, `{"metadata": {"resourceVersion": "9"}}`)
		case !r.URL.Query().Has("watch"):
			fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "NodeList", "metadata": {"resourceVersion": "%d"}, "items": [%s]}`, lists.Add(1), items())
		default:
			w.(http.Flusher).Flush()
			watch(w, r.URL.Query().Get("resourceVersion"))
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	})
	f.t.Cleanup(f.pool.Close) // before the server, which waits for its watches
}

const nodeAdded = `{"type": "ADDED", "object": {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "new", "uid": "1", "resourceVersion": "9"}}}`

func TestAnEventThatCannotBeDecodedJamsNothing(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0))
	f.serveNodes(func(w http.ResponseWriter, version string) {
		fmt.Fprint(w, map[string]string{"1": `{"type": "ADDED", "object": {"apiVersion": "v1", "kind": "Node", "spec": 7}}`, "2": nodeAdded}[version])
	})
	m := newMirror(t)
	testutil.Must(f.pool.Watch(f.Key, "w", &corev1.Node{}, m))
	testutil.EventuallyEqual(t, "events", m.count, 1)
}

func TestATransformsErrorIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	var mended atomic.Bool
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) {
		o.Cache.DefaultTransform = func(object any) (any, error) {
			if !mended.Load() {
				return nil, errors.New("the transform is broken")
			}
			return object, nil
		}
	})
	f.create("a")
	list := func() error { return f.cached().List(t.Context(), &corev1.ServiceAccountList{}) }
	if err := list(); err == nil || !strings.Contains(err.Error(), "the transform is broken") {
		t.Fatalf("got %v", err)
	}
	mended.Store(true)
	testutil.Eventually(t, "the list", list)
}
