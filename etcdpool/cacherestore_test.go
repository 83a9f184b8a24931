package etcdpool_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func numbered(prefix string, n int) (names []string) {
	for i := range n {
		names = append(names, prefix+strconv.Itoa(i))
	}
	return names
}

// The cases share one restore, since it takes a server's restart.
func TestCachesFollowARestoreThatHasWrittenPastThem(t *testing.T) {
	t.Parallel()
	api := testutil.NewTestAPIServer(t, testutil.APIServerOptions{})
	cluster := testutil.ClusterOptions{APIServer: api, NoEtcd: true}
	type follower struct {
		cacheFixture
		cached client.Client
		mirror *mirror
	}
	busy, quiet := &follower{cacheFixture: newCacheFixture(t, cluster)}, &follower{cacheFixture: newCacheFixture(t, cluster)}
	quiet.create("deleted", "newest")
	tool := newCacheFixture(t, cluster)
	snapshot := testutil.Must(api.Store.Snapshot(t.Context()))

	// The quiet one's list reflects a deletion that the restore undoes, and it sees no event.
	quiet.remove("deleted")
	for _, f := range []*follower{busy, quiet} {
		f.cached, f.mirror = f.cacheFixture.cached(), f.watch()
	}
	busy.create(numbered("lost-", 40)...)
	tool.create(numbered("lost-", 3)...)
	ownInformers := []func() []string{tool.clientGoInformer(runtime.ContentTypeJSON), tool.clientGoInformer(runtime.ContentTypeProtobuf)}
	holdsJust := func(names ...string) {
		for _, held := range ownInformers {
			testutil.EventuallyEqual(t, "what client-go's informer holds", func() string { return strings.Join(held(), " ") }, strings.Join(names, " "))
		}
	}
	holdsJust("lost-0", "lost-1", "lost-2")
	tool.remove("lost-2")
	holdsJust("lost-0", "lost-1")
	tool.cutOff()
	restoreMayEnd := time.After(7 * time.Second)
	for _, f := range []*follower{busy, quiet} {
		f.converge(api, f.cached, f.mirror)
		f.cutOff()
	}
	api.Stop()
	testutil.NoError(t, api.Store.Restore(t.Context(), snapshot))
	testutil.NoError(t, api.Start(t.Context()))
	busy.create(numbered("fresh-", 60)...)

	for _, f := range []*follower{busy, quiet} {
		f.Relay().Heal()
	}
	<-restoreMayEnd
	tool.Relay().Heal()
	holdsJust()
	busy.awaitWithNoOldAnswer(busy.cached, "fresh-0")
	quiet.awaitWithNoOldAnswer(quiet.cached, "deleted")
	for _, f := range []*follower{busy, quiet} {
		f.converge(api, f.cached, f.mirror)
	}
}

// clientGoInformer runs an informer on StableConfig, and returns a way to get the sorted names in it.
func (f cacheFixture) clientGoInformer(contentType string) func() []string {
	config := f.pool.StableConfig(f.Key)
	config.ContentType = contentType
	informer := coreinformers.NewServiceAccountInformer(kubernetes.NewForConfigOrDie(config), f.namespace, 0, nil)
	var running sync.WaitGroup
	running.Go(func() { informer.RunWithContext(logr.NewContext(f.t.Context(), logr.Discard())) })
	f.t.Cleanup(running.Wait)
	return func() (names []string) {
		for _, key := range informer.GetStore().ListKeys() {
			names = append(names, strings.TrimPrefix(key, f.namespace+"/"))
		}
		slices.Sort(names)
		return names
	}
}

func TestACallersWatchResumesAfterABreakTooShortForARestore(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0))
	accounts := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().ServiceAccounts(f.namespace)
	from := testutil.Must(accounts.List(t.Context(), metav1.ListOptions{})).ResourceVersion
	for _, name := range []string{"before", "after"} {
		f.create(name)
		var w watch.Interface
		testutil.Eventually(t, "a watch", func() (err error) {
			w, err = accounts.Watch(t.Context(), metav1.ListOptions{ResourceVersion: from})
			return err
		})
		added := next(t, w.ResultChan()).Object.(*corev1.ServiceAccount)
		wantEqual(t, "the event", added.Name, name)
		from = added.ResourceVersion
		f.Relay().Cut()
		for event := range w.ResultChan() {
			t.Errorf("the watch ended with %+v", event)
		}
	}
}

func TestAVersionThatWasReadAfterALongBreakCanBeWatched(t *testing.T) {
	t.Parallel()
	f, ctx := newCacheFixture(t, members(0)), t.Context()
	accounts := testutil.Must(f.pool.Clientset(ctx, f.Key)).CoreV1().ServiceAccounts(f.namespace)
	f.create("one")
	only := metav1.SingleObject(testutil.Must(accounts.Get(ctx, "one", metav1.GetOptions{})).ObjectMeta)
	interrupted := testutil.Must(accounts.Watch(ctx, only))
	f.cutOff()
	next(t, interrupted.ResultChan())
	time.Sleep(7 * time.Second) // The time that passes is what is tested.
	f.Relay().Heal()
	f.awaitState(etcdpool.StateConnected)
	if err := apierrors.FromObject(next(t, testutil.Must(accounts.Watch(ctx, only)).ResultChan()).Object); !apierrors.IsResourceExpired(err) {
		t.Errorf("the resumed watch got %v", err)
	}

	testutil.Must(accounts.Get(ctx, "one", metav1.GetOptions{}))
	w := testutil.Must(accounts.Watch(ctx, only))
	defer w.Stop()
	f.remove("one")
	wantEqual(t, "the event", next(t, w.ResultChan()).Type, watch.Deleted)
}

func TestAVersionThatARestoreHasGivenToOtherContentIsAnUpdate(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0))
	var history atomic.Int32
	f.serveNodesWith(func() string {
		// Whether an object has its kind depends on how it has come.
		kind := []string{"", `"apiVersion": "v1", "kind": "Node", `}[history.Load()]
		return fmt.Sprintf(`{%s"metadata": {"name": "same", "uid": "1", "resourceVersion": "4"}},
			{"metadata": {"name": "x", "uid": "2", "resourceVersion": "5", "generation": %d}}`, kind, history.Load())
	}, func(http.ResponseWriter, string) {})
	var seen atomic.Int64
	w := testutil.Must(f.pool.Watch(f.Key, "w", &corev1.Node{}, toolscache.ResourceEventHandlerFuncs{UpdateFunc: func(before, after any) {
		was, is := before.(*corev1.Node), after.(*corev1.Node)
		if is.Name != "x" {
			t.Errorf("an update of %s, which has not changed", is.Name)
		}
		if was.ResourceVersion != is.ResourceVersion { // Many handlers heed no other.
			seen.Store(is.Generation)
		}
	}}))
	testutil.NoError(t, w.WaitForSync(t.Context()))

	history.Store(1)
	f.Relay().Cut()
	testutil.EventuallyEqual(t, "the handler's generation", seen.Load, 1)
	var x corev1.Node
	testutil.NoError(t, f.cached().Get(t.Context(), client.ObjectKey{Name: "x"}, &x))
	wantEqual(t, "generation and version", fmt.Sprint(x.Generation, " ", x.ResourceVersion), "1 5")
}

func TestACRDThatReturnsInAnotherShapeIsFoundAgain(t *testing.T) {
	t.Parallel()
	f, ctx := newFixture(t, members(0)), t.Context()
	kind := schema.GroupVersionKind{Group: f.ID + ".example.com", Version: "v1", Kind: "Widget"}
	widget := func(namespace, name string) *unstructured.Unstructured {
		object := &unstructured.Unstructured{}
		object.SetGroupVersionKind(kind)
		object.SetNamespace(namespace)
		object.SetName(name)
		return object
	}
	admin := func() client.Client { return testutil.Must(client.New(f.API.AdminConfig(), client.Options{})) } // It has discovered nothing.
	lister := testutil.Must(newPool(t, f.secrets, logr.Discard()).LiveClient(ctx, f.Key))
	m := newMirror(t)
	testutil.Must(f.pool.Watch(f.Key, "widgets", widget("", ""), m))
	readers := []client.Reader{testutil.Must(f.pool.Client(ctx, f.Key)), f.live()}

	for i, shape := range []struct{ plural, scope, namespace string }{{"widgets", "Cluster", ""}, {"widgetries", "Cluster", ""}, {"widgetries", "Namespaced", "default"}} {
		crd, name := &unstructured.Unstructured{}, "number-"+strconv.Itoa(i)
		testutil.NoError(t, crd.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
			"metadata": {"name": "%[2]s.%[1]s"}, "spec": {"group": %[1]q, "scope": %[3]q, "names": {"plural": %[2]q, "kind": "Widget"},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`, kind.Group, shape.plural, shape.scope)))
		testutil.NoError(t, admin().Create(ctx, crd))
		testutil.Eventually(t, "the kind", func() error { return admin().Create(ctx, widget(shape.namespace, name)) })
		if shape.namespace != "" { // The former path now leads to all namespaces.
			testutil.NoError(t, admin().Create(ctx, widget("kube-public", "another")))
			list := &unstructured.UnstructuredList{}
			list.SetGroupVersionKind(kind)
			testutil.NoError(t, lister.List(ctx, list, client.InNamespace(shape.namespace)))
			wantEqual(t, "widgets in one namespace", len(list.Items), 1)
			testutil.NoError(t, admin().Delete(ctx, widget("kube-public", "another")))
		}
		_ = lister.Get(ctx, client.ObjectKey{Name: name}, widget("", "")) // It learns the shape.
		for _, reader := range readers {
			testutil.Eventually(t, "a read of "+name, func() error {
				return reader.Get(ctx, client.ObjectKey{Namespace: shape.namespace, Name: name}, widget("", ""))
			})
		}
		testutil.EventuallyEqual(t, "the handler holds only "+name, func() bool { held := m.snapshot(); return len(held) == 1 && held[name] != "" }, true)

		testutil.NoError(t, admin().Delete(ctx, crd))
		testutil.EventuallyEqual(t, "the CRD is gone", func() bool { return apierrors.IsNotFound(admin().Get(ctx, client.ObjectKeyFromObject(crd), crd)) }, true)
	}
}

// After a first restore, the raft log no longer shows a second.
func TestAQuietEtcdWatchTellsASecondRestoreFromARestart(t *testing.T) {
	t.Parallel()
	ctx, e := t.Context(), testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	write := func(key, value string, times int) (revision int64) {
		for range times {
			revision = testutil.Must(e.Admin().Put(ctx, key, value)).Header.Revision
		}
		return revision
	}
	write("other", "earlier", 50)
	snapshot, service := testutil.Must(e.Snapshot(ctx)), testutil.NewTestRelay(t, e.Member(0).Relay.Addr())
	restore := func() {
		testutil.NoError(t, e.Restore(ctx, snapshot))
		for range 10 { // These entries have no revision.
			testutil.Must(e.Admin().Grant(ctx, 60))
		}
	}
	restart := func() { testutil.NoError(t, e.Member(0).Restart(ctx)) }

	for _, tt := range []struct {
		name string
		// progresses is set if the watch has an event, and is then told of later revisions.
		progresses bool
		change     func()
		resumes    bool
	}{
		{name: "no event, and a restart", change: restart, resumes: true},
		{name: "no event, and a restore", change: restore},
		{name: "progress, and a restart", progresses: true, change: restart, resumes: true},
		{name: "progress, and a restore", progresses: true, change: restore},
	} {
		testutil.NoError(t, e.Restore(ctx, snapshot))
		var newest atomic.Int64
		h := newHostedEtcd(t, e, []string{service.Addr()}, seeingEventsOfOther(&newest))
		etcd := h.anyVoter()
		revision := write("other", "lost", 5)
		events := etcd.Watch(ctx, "key")
		if tt.progresses {
			write("key", "in the next snapshot", 1)
			testutil.NoError(t, receive(t, events).Err())
			snapshot = testutil.Must(e.Snapshot(ctx))
			revision = write("other", "lost", 5)
			testutil.NoError(t, etcd.RequestProgress(ctx))
			wantEqual(t, "progress", receive(t, events).Header.Revision, revision)
		}
		testutil.EventuallyEqual(t, "the newest write that the pool has asked for", newest.Load, revision)

		service.Refuse()
		service.Cut()
		testutil.EventuallyEqual(t, "the member", func() etcdpool.State { return h.pool.Status(h.key).Members[0].State }, etcdpool.StateDown)
		tt.change()
		write("other", "fresh", 20)
		write("key", "fresh", 1)
		service.Heal()
		if err := receive(t, events).Err(); tt.resumes {
			testutil.NoError(t, err)
		} else {
			wantReason(t, err, remoteerr.Closed, "restored")
		}
		h.pool.Close()
	}
}

// seeingEventsOfOther stores the revision of each event on the key "other", once the stream that brought it has ended.
func seeingEventsOfOther(revision *atomic.Int64) option {
	return func(o *etcdpool.Options) {
		o.EtcdDialOptions = append(o.EtcdDialOptions, grpc.WithChainStreamInterceptor(
			func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
				stream, err := open(ctx, desc, conn, method, options...)
				return eventSpy{stream, func(event *mvccpb.Event) {
					if string(event.Kv.Key) == "other" {
						context.AfterFunc(ctx, func() { revision.Store(event.Kv.ModRevision) })
					}
				}}, err
			}))
	}
}

type eventSpy struct {
	grpc.ClientStream
	saw func(*mvccpb.Event)
}

func (s eventSpy) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if response, ok := message.(*pb.WatchResponse); ok && len(response.Events) > 0 {
		s.saw(response.Events[len(response.Events)-1])
	}
	return err
}

func TestAnEtcdWatchEndsAfterARestoreThatHasWrittenPastIt(t *testing.T) {
	t.Parallel()
	ctx, e := t.Context(), testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	write := func(value string, times int) {
		for range times {
			testutil.Must(e.Admin().Put(ctx, "key", value))
		}
	}
	write("earlier", 50)
	snapshot, service := testutil.Must(e.Snapshot(ctx)), testutil.NewTestRelay(t, e.Member(0).Relay.Addr())
	h := newHostedEtcd(t, e, []string{service.Addr()})
	outOfSight := func(change func()) {
		service.Refuse()
		service.Cut()
		testutil.EventuallyEqual(t, "the member", func() etcdpool.State { return h.pool.Status(h.key).Members[0].State }, etcdpool.StateDown)
		change()
		service.Heal()
	}
	events, eventless := h.anyVoter().Watch(ctx, "key"), h.anyVoter().Watch(ctx, "another")

	outOfSight(func() {
		testutil.NoError(t, e.Member(0).Restart(ctx))
		write("lost", 5)
	})
	for received := 0; received < 5; {
		response := receive(t, events)
		testutil.NoError(t, response.Err())
		received += len(response.Events)
	}

	outOfSight(func() {
		testutil.NoError(t, e.Restore(ctx, snapshot))
		write("fresh", 200)
	})
	wantReason(t, receive(t, eventless).Err(), remoteerr.Closed, "restored")
	wantReason(t, receive(t, events).Err(), remoteerr.Closed, "restored")

	t.Log("the same snapshot again, whose log looks like the one before")
	events = h.anyVoter().Watch(ctx, "key")
	write("later", 1)
	testutil.NoError(t, receive(t, events).Err())
	outOfSight(func() {
		testutil.NoError(t, e.Restore(ctx, snapshot))
		for range 10 { // These entries have no revision.
			testutil.Must(e.Admin().Grant(ctx, 60))
		}
		write("latest", 210)
	})
	wantReason(t, receive(t, events).Err(), remoteerr.Closed, "restored")
}
