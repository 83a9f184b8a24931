package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const idleTimeout = 1600 * time.Millisecond

func soonIdle(o *etcdpool.Options) {
	o.IdleTimeout, o.ProbeInterval = idleTimeout, 200*time.Millisecond
}

func TestAnIdleClusterIsEvictedAndKeptClientsReturn(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(1), soonIdle)
	f.create("a")
	cached, etcd := f.cached(), f.etcd()
	byName := func(object client.Object) []string { return []string{object.GetName()} }
	testutil.NoError(t, testutil.Must(f.pool.Cache(t.Context(), f.Key)).IndexField(t.Context(), &corev1.ServiceAccount{}, "name", byName))
	for range 2 {
		var list corev1.ServiceAccountList
		testutil.NoError(t, errors.Join(cached.List(t.Context(), &list, client.MatchingFields{"name": "a"}), readEtcd(t.Context(), etcd)))
		wantEqual(t, "items", len(list.Items), 1)
		f.awaitState(etcdpool.StateIdle)
		testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
		runtime.GC()
	}
	f.pool.Forget(f.Key)
	wantReason(t, readEtcd(t.Context(), etcd), remoteerr.Closed)
}

func TestOwnersAndWatchesKeepACluster(t *testing.T) {
	t.Parallel()
	for name, keep := range map[string]func(cacheFixture){
		"an owner":      func(f cacheFixture) { testutil.NoError(f.t, f.pool.Connect(f.Key)) },
		"a named watch": func(f cacheFixture) { f.watch() },
		"an informer": func(f cacheFixture) {
			testutil.Must(testutil.Must(f.pool.Cache(f.t.Context(), f.Key)).GetInformer(f.t.Context(), &corev1.ServiceAccount{}))
		},
		"an API watch": func(f cacheFixture) {
			clientset := testutil.Must(f.pool.Clientset(f.t.Context(), f.Key))
			f.t.Cleanup(testutil.Must(clientset.CoreV1().Secrets(f.namespace).Watch(f.t.Context(), metav1.ListOptions{})).Stop)
		},
		"an etcd watch": func(f cacheFixture) { f.etcd().Watch(f.t.Context(), "key") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, members(1), soonIdle)
			keep(f)
			time.Sleep(2 * idleTimeout) // the time that passes is what is tested
			wantEqual(t, "state", f.status().State, etcdpool.StateConnected)

			f.secrets.Delete(f.KubeconfigSecret())
			f.pool.Refresh(f.Key)
			f.awaitState(etcdpool.StateIdle)
			if f.publish(f.KubeconfigSecret()); name == "an owner" {
				f.awaitState(etcdpool.StateConnected)
			}
		})
	}
}

func TestAWatchThatIsRegisteredAgainAfterAnEvictionHearsOfDeletions(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), soonIdle)
	f.create("kept", "deleted", "replaced")
	testutil.NoError(t, f.pool.Connect(f.Key))
	f.watch()
	first := testutil.Must(f.pool.Watch(f.Key, "mirror", &corev1.ServiceAccount{}, newMirror(t)))
	go func() { <-first.Done(); first.Stop() }()
	f.secrets.Delete(f.KubeconfigSecret())
	f.pool.Refresh(f.Key)
	f.awaitState(etcdpool.StateIdle)
	f.remove("deleted")
	f.remove("replaced")
	f.create("replaced")
	f.publish(f.KubeconfigSecret())
	runtime.GC()

	events := make(chan string, 10)
	second := testutil.Must(f.pool.Watch(f.Key, "mirror", &corev1.ServiceAccount{}, toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { events <- "add " + object.(client.Object).GetName() },
		DeleteFunc: func(object any) { events <- "delete " + object.(client.Object).GetName() },
	}))
	testutil.NoError(t, second.WaitForSync(t.Context()))
	wantEqual(t, "events before it has synced", len(events), 4)
	got := []string{next(t, events), next(t, events), next(t, events), next(t, events)}
	if slices.Index(got, "delete replaced") > slices.Index(got, "add replaced") {
		t.Errorf("the events are out of order: %v", got)
	}
	slices.Sort(got)
	wantEqual(t, "events", strings.Join(got, ", "), "add kept, add replaced, delete deleted, delete replaced")
}

func TestEndingWakesEveryWaiterOfASilentCluster(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*fixture){
		"Forget": func(f *fixture) { f.pool.Forget(f.Key) },
		"Close":  func(f *fixture) { f.pool.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, members(1), func(o *etcdpool.Options) {
				o.DialTimeout, o.APITimeout, o.EtcdTimeout, o.ProbeTimeout = time.Hour, time.Hour, time.Hour, time.Hour
			})
			ctx, cached, live, etcd := t.Context(), f.cached(), f.live(), f.etcd()
			testutil.NoError(t, readAPI(ctx, live))
			f.Relay().Freeze()
			w, dials := testutil.Must(f.pool.Watch(f.Key, "w", &corev1.Node{}, newMirror(t))), f.Relay().Accepted()
			var wg sync.WaitGroup
			for _, wait := range []func() error{
				func() error { return readAPI(ctx, live) },
				func() error { return cached.List(ctx, &corev1.ServiceAccountList{}) },
				func() error { return w.WaitForSync(ctx) },
				func() error { return readEtcd(ctx, etcd) },
				func() error { last := <-etcd.Watch(ctx, "key"); return last.Err() },
				func() error { return errOf(f.pool.DialPod(ctx, f.Key, f.pod(0), 1)) },
			} {
				wg.Go(func() {
					if err := hasReason(wait(), remoteerr.Closed); err != nil {
						t.Error(err)
					}
				})
			}
			testutil.EventuallyEqual(t, "the stalled dial", f.Relay().Accepted, dials+1)
			end(f.fixture)
			wg.Wait()
			<-w.Done()
			testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
		})
	}
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // empties the sync.Pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestDeletedClustersLeaveNothing(t *testing.T) {
	f := newCacheFixture(t, members(0))
	well, silent, slow := f.Relay(), testutil.Must(f.MoveEndpoint()), testutil.Must(f.MoveEndpoint())
	silent.Freeze()
	k := f.Kubeconfig()
	servers := []string{well.URL(), silent.URL(), slow.URL(), "https://" + testutil.ClosedAddr(t)}
	live := func(i int) {
		key := types.NamespacedName{Namespace: "fleet", Name: strconv.Itoa(i)}
		k.Server = servers[i%4]
		secret, dials := testutil.KubeconfigSecret(key, k), silent.Accepted()
		f.secrets.Set(secret)
		defer f.secrets.Delete(secret)
		defer f.pool.Forget(key)
		watch := func() *etcdpool.Watch {
			return testutil.Must(f.pool.Watch(key, "w", &corev1.ServiceAccount{}, newMirror(t)))
		}
		switch i % 4 {
		case 0:
			testutil.NoError(t, watch().WaitForSync(t.Context()))
		case 1:
			watch()
			testutil.EventuallyEqual(t, "the dial", silent.Accepted, dials+1)
		case 2:
			testutil.NoError(t, readAPI(t.Context(), testutil.Must(f.pool.LiveClient(t.Context(), key))))
			slow.FreezeExisting()
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			wantReason(t, watch().WaitForSync(ctx), remoteerr.CacheNotSynced)
		case 3:
			wantReason(t, watch().WaitForSync(t.Context()), remoteerr.Refused)
		}
	}
	goroutines := clientGoroutines()
	for i := range 8 { // fills the libraries' own caches
		live(i)
	}
	heap := liveHeap()
	for i := range 200 {
		live(8 + i)
	}

	libraryLogs.Reset()
	f.logs.Reset()
	activity := func() int { return well.Accepted() + silent.Accepted() + slow.Accepted() + f.secrets.Reads() }
	before := activity()
	testutil.Eventually(t, "goroutines to end", goroutines.Check)
	testutil.EventuallyEqual(t, "sockets", func() int { return well.Open() + silent.Open() + slow.Open() }, 0)
	time.Sleep(time.Second) // several backoffs, in which nothing must happen
	wantEqual(t, "dials and reads", activity(), before)
	wantEqual(t, "log", f.logs.String()+libraryLogs.String(), "")

	// Frozen connections stay in the relays until they are cut.
	silent.Cut()
	slow.Cut()
	testutil.Eventually(t, "the heap to shrink", func() error {
		// The smallest cluster takes 20 KiB, so one kind of 50 left behind shows.
		if grown := liveHeap() - heap; grown > 900<<10 {
			return fmt.Errorf("it has grown by %d KiB", grown>>10)
		}
		return nil
	})
}

// next fails the test if no value comes.
func next[T any](t *testing.T, values <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return value
}
