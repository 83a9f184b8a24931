package etcdpool_test

import (
	"fmt"
	"maps"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// The cache tests use ServiceAccounts, which nothing else here creates, in a
// namespace of their own.

func account(namespace, name string) *corev1.ServiceAccount {
	return &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
}

type cacheFixture struct {
	*fixture
	namespace string
}

var namespaces sync.Mutex
var lastNamespace int

func newCacheFixture(t *testing.T, cluster testutil.ClusterOptions, options ...option) cacheFixture {
	t.Helper()
	namespaces.Lock()
	lastNamespace++
	namespace := "accounts-" + strconv.Itoa(lastNamespace)
	namespaces.Unlock()
	f := cacheFixture{namespace: namespace, fixture: newFixture(t, cluster, append([]option{func(o *etcdpool.Options) {
		o.Cache.ByObject = map[client.Object]cache.ByObject{&corev1.ServiceAccount{}: {Namespaces: map[string]cache.Config{namespace: {}}}}
	}}, options...)...)}
	f.makeNamespace(f.API)
	return f
}

func (f cacheFixture) makeNamespace(api *testutil.APIServer) {
	testutil.Must(api.Client.CoreV1().Namespaces().Create(f.t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: f.namespace}}, metav1.CreateOptions{}))
}

func (f cacheFixture) cached() client.Client {
	f.t.Helper()
	c, err := f.pool.Client(f.t.Context(), f.Key)
	testutil.NoError(f.t, err)
	return c
}

func (f cacheFixture) createIn(api *testutil.APIServer, names ...string) {
	f.t.Helper()
	var group errgroup.Group
	group.SetLimit(16)
	for _, name := range names {
		group.Go(func() error {
			return errOf(api.Client.CoreV1().ServiceAccounts(f.namespace).Create(f.t.Context(), account(f.namespace, name), metav1.CreateOptions{}))
		})
	}
	testutil.NoError(f.t, group.Wait())
}

func (f cacheFixture) create(names ...string) { f.t.Helper(); f.createIn(f.API, names...) }

func (f cacheFixture) remove(name string) {
	f.t.Helper()
	testutil.NoError(f.t, f.API.Client.CoreV1().ServiceAccounts(f.namespace).Delete(f.t.Context(), name, metav1.DeleteOptions{}))
}

func (f cacheFixture) lists() int {
	return f.API.Count(testutil.Request{User: f.User, Verb: "list", Resource: "serviceaccounts"})
}

// watch mirrors the accounts, once the handler has had the first list.
func (f cacheFixture) watch() *mirror {
	f.t.Helper()
	m := newMirror(f.t)
	w, err := f.pool.Watch(f.Key, "mirror", &corev1.ServiceAccount{}, m)
	testutil.NoError(f.t, err)
	testutil.NoError(f.t, w.WaitForSync(f.t.Context()))
	return m
}

// resumable returns a cached client whose informer has had an event, from which it can resume after a break.
func (f cacheFixture) resumable() client.Client {
	f.t.Helper()
	cached := f.cached()
	testutil.NoError(f.t, cached.List(f.t.Context(), &corev1.ServiceAccountList{}))
	f.create("first-event")
	f.awaitCached(cached, "first-event")
	return cached
}

// converge waits until a cached list and a mirror hold just what a server does.
func (f cacheFixture) converge(api *testutil.APIServer, reader client.Reader, m *mirror) {
	f.t.Helper()
	want := uids(testutil.Must(api.Client.CoreV1().ServiceAccounts(f.namespace).List(f.t.Context(), metav1.ListOptions{})))
	testutil.Eventually(f.t, "convergence", func() error {
		var list corev1.ServiceAccountList
		if err := reader.List(f.t.Context(), &list); err != nil {
			return err
		}
		if read, watched := uids(&list), m.snapshot(); !maps.Equal(read, want) || !maps.Equal(watched, want) {
			return fmt.Errorf("read %v and watched %v, want %v", read, watched, want)
		}
		return nil
	})
}

func uids(list *corev1.ServiceAccountList) map[string]types.UID {
	byName := map[string]types.UID{}
	for _, item := range list.Items {
		byName[item.Name] = item.UID
	}
	return byName
}

// mirror builds state from events, and fails the test on one that does not fit.
type mirror struct {
	t     *testing.T
	delay time.Duration

	mu      sync.Mutex
	objects map[string]types.UID
	events  int
}

func newMirror(t *testing.T) *mirror { return &mirror{t: t, objects: map[string]types.UID{}} }

func (m *mirror) note(event string, raw any, fits func(held, got types.UID) bool) {
	time.Sleep(m.delay)
	if tombstone, ok := raw.(toolscache.DeletedFinalStateUnknown); ok {
		raw = tombstone.Obj
	}
	object := raw.(client.Object)
	m.mu.Lock()
	defer m.mu.Unlock()
	if held := m.objects[object.GetName()]; !fits(held, object.GetUID()) {
		m.t.Errorf("%s of %s with the UID %s, while holding %q", event, object.GetName(), object.GetUID(), held)
	}
	m.events++
	if m.objects[object.GetName()] = object.GetUID(); event == "delete" {
		delete(m.objects, object.GetName())
	}
}

func same(held, got types.UID) bool { return held == got }

func (m *mirror) OnAdd(object any, _ bool) {
	m.note("add", object, func(held, _ types.UID) bool { return held == "" })
}
func (m *mirror) OnUpdate(_, object any) { m.note("update", object, same) }
func (m *mirror) OnDelete(object any)    { m.note("delete", object, same) }

func (m *mirror) snapshot() map[string]types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.objects)
}

func (m *mirror) count() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.events
}
