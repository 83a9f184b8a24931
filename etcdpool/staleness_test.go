package etcdpool_test

import (
	"bytes"
	"errors"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// bound is the MaxStaleness of tests that wait for it to pass.
const bound = 3 * time.Second

func fresh(o *etcdpool.Options) { o.Cache.MaxStaleness = bound }

func (f cacheFixture) get(reader client.Reader, name string) error {
	return reader.Get(f.t.Context(), client.ObjectKey{Namespace: f.namespace, Name: name}, &corev1.ServiceAccount{})
}

// wantGoneInTime deletes an account, and reads it until the cache says that it is gone.
func (f cacheFixture) wantGoneInTime(cached client.Client, name string) {
	f.t.Helper()
	f.remove(name)
	deleted := time.Now()
	testutil.EventuallyEqual(f.t, "the account is gone", func() bool {
		age, err := time.Since(deleted), f.get(cached, name)
		if err == nil && age > bound {
			f.t.Fatalf("a read gives the account %v after its deletion", age)
		}
		return apierrors.IsNotFound(err)
	}, true)
}

func silent(w http.ResponseWriter, r *http.Request, _ http.Handler) {
	w.Header().Set("Content-Type", "application/json")
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func emptyUntilItsTime(w http.ResponseWriter, r *http.Request, _ http.Handler) {
	w.Header().Set("Content-Type", "application/json")
	w.(http.Flusher).Flush()
	select {
	case <-time.After(time.Duration(testutil.Must(strconv.Atoi(r.URL.Query().Get("timeoutSeconds")))) * time.Second):
	case <-r.Context().Done():
	}
}

func TestTheBoundHoldsWhateverAGatewayDoesToAWatch(t *testing.T) {
	t.Parallel()
	for name, hook := range map[string]testutil.Hook{"leaves it silent": silent, "ends it on time, empty": emptyUntilItsTime, "never answers": hangs} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0), fresh)
			f.Front.Intercept(only(isWatch, hook))
			f.create("x")
			cached := f.cached()
			testutil.NoError(t, f.get(cached, "x"))
			f.wantGoneInTime(cached, "x")
			wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
		})
	}
}

func TestAnIdleInformerIsProvedByItsWatch(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), fresh)
	f.create("x")
	cached := f.cached()
	count := func(verb string) int {
		return f.API.Count(testutil.Request{User: f.User, Verb: verb, Resource: "serviceaccounts"})
	}
	testutil.EventuallyEqual(t, "a third watch", func() bool {
		testutil.Must(f.API.Store.Admin().Put(t.Context(), "/another-kind", "")) // So no mark is at the position already.
		testutil.NoError(t, f.get(cached, "x"))
		return count("watch") >= 3
	}, true)
	wantEqual(t, "lists", f.lists(), 1)
	wantEqual(t, "there is at most a mark for each watch", count("mark") <= count("watch")+1, true)
}

func TestReadsAwaitTheBacklogAlthoughResumedWatchesEndEarly(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0))
	cached := f.resumable()
	f.cutOff()
	f.awaitState(etcdpool.StateDown)
	f.createLarge(2)
	f.create("new")

	var watches atomic.Int32
	f.Front.Intercept(only(func(r *http.Request) bool { return isWatch(r) && watches.Add(1) <= 2 }, answers(http.StatusOK, "application/json", "")))
	f.Relay().Heal()
	f.Relay().Throttle(slowLink)
	f.awaitWithNoOldAnswer(cached, "new")
}

// awaitWithNoOldAnswer waits until a cached read finds an account that was made in an outage.
func (f cacheFixture) awaitWithNoOldAnswer(cached client.Client, name string) {
	f.t.Helper()
	testutil.Eventually(f.t, "a cached read", func() error {
		err := f.get(cached, name)
		if err != nil && !errors.Is(err, remoteerr.ErrConnection) {
			f.t.Fatalf("the cache has answered from before the outage: %v", err)
		}
		return err
	})
}

func (f cacheFixture) rotateCertificate() {
	next := f.Kubeconfig()
	next.Client = testutil.Must(f.API.SecondCA.Client(f.User, testutil.MastersGroup))
	f.publish(f.kubeconfig(next))
	testutil.EventuallyEqual(f.t, "the new certificate is in use", func() bool {
		return bytes.Equal(testutil.Must(f.pool.RESTConfig(f.t.Context(), f.Key)).CertData, next.Client.CertPEM)
	}, true)
}

func TestAQuietKindResumesAfterARotation(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) { o.Cache.MaxStaleness = 10 * time.Second }) // The mark comes 1 s into a watch.
	f.create("old")
	cached, m := f.cached(), f.watch()
	testutil.Must(f.API.Store.Admin().Put(t.Context(), "/another-kind", ""))
	f.rotateCertificate()
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 1)
	f.create("new")
	f.converge(f.API, cached, m)
	wantEqual(t, "lists", f.lists(), 1)
}

// The cluster could have been restored behind a watch that is silent.
func TestARotationDoesNotVouchForASilentWatch(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), fresh)
	var watches atomic.Int32
	f.Front.Intercept(only(func(r *http.Request) bool { return isWatch(r) && watches.Add(1) == 1 }, silent))
	f.watch()
	awaitAtLeast(t, "watches", &watches, 1)
	f.rotateCertificate()
	awaitAtLeast(t, "watches", &watches, 2)
	wantEqual(t, "lists", f.lists(), 2)
}

func TestOwnWritesToOneNamespaceLeaveTheOthersAlone(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) {
		o.Cache.ReadOwnWrites, o.Cache.MaxStaleness = true, time.Hour
		for _, by := range o.Cache.ByObject {
			by.Namespaces["kube-public"] = cache.Config{}
		}
	})
	cached := f.cached()
	testutil.NoError(t, cached.List(t.Context(), &corev1.ServiceAccountList{}))
	testutil.NoError(t, cached.Create(t.Context(), account(f.namespace, "x")))
	testutil.NoError(t, f.get(cached, "x"))
	wantEqual(t, "requests for the other namespace", f.API.Count(testutil.Request{User: f.User, Verb: "mark", Namespace: "kube-public"}), 0)
}

func TestACachedReadSeesThePoolsOwnWrites(t *testing.T) {
	t.Parallel()
	selected := map[string]string{"selected": "yes"}
	f := newCacheFixture(t, behindGateway(0), func(o *etcdpool.Options) {
		o.Cache.ReadOwnWrites = true
		for object, by := range o.Cache.ByObject {
			by.Label = labels.SelectorFromSet(selected)
			o.Cache.ByObject[object] = by
		}
	})
	f.Front.Intercept(only(isWatch, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		next.ServeHTTP(lateWriter{w}, r)
	}))
	ctx, cached := t.Context(), f.cached()
	accounts := testutil.Must(f.pool.Clientset(ctx, f.Key)).CoreV1().ServiceAccounts(f.namespace)
	x := account(f.namespace, "x")
	create := func(finalizers ...string) error {
		*x = *account(f.namespace, "x")
		x.Labels, x.Finalizers = selected, finalizers
		return cached.Create(ctx, x)
	}
	update := func(change func()) func() error {
		return func() error { change(); return cached.Update(ctx, x) }
	}
	for _, step := range []struct {
		name  string
		write func() error
		seen  bool
	}{
		{"nothing", func() error { return nil }, false},
		{"a create", func() error { return create() }, true},
		{"an update", update(func() { x.Annotations = selected }), true},
		{"one that changes nothing", update(func() {}), true},
		{"one out of the selector", update(func() { x.Labels = nil }), false},
		{"one outside it", update(func() { x.Annotations = nil }), false},
		{"one into it, by another client", func() (err error) {
			x.Labels = selected
			x, err = accounts.Update(ctx, x, metav1.UpdateOptions{})
			return err
		}, true},
		{"a delete", func() error { return cached.Delete(ctx, x) }, false},
		{"a create with a finalizer", func() error { return create("example.com/hold") }, true},
		{"its delete", func() error {
			return errors.Join(cached.Delete(ctx, x), f.live().Get(ctx, client.ObjectKeyFromObject(x), x))
		}, true},
		{"the end of its finalizer", update(func() { x.Finalizers = nil }), false},
		{"another create", func() error { return create() }, true},
		{"a delete of all", func() error { return cached.DeleteAllOf(ctx, x, client.InNamespace(f.namespace)) }, false},
	} {
		testutil.NoError(t, step.write())
		var got corev1.ServiceAccount
		err := cached.Get(ctx, client.ObjectKeyFromObject(x), &got)
		if step.seen && got.ResourceVersion != x.ResourceVersion || !step.seen && !apierrors.IsNotFound(err) {
			t.Fatalf("after %s at version %s, a read gives version %q and %v", step.name, x.ResourceVersion, got.ResourceVersion, err)
		}
	}
}

// lateWriter delays each event of a watch, so that a read straight after a write comes first.
type lateWriter struct{ http.ResponseWriter }

func (w lateWriter) Write(p []byte) (int, error) {
	time.Sleep(30 * time.Millisecond)
	return w.ResponseWriter.Write(p)
}

func (w lateWriter) Flush() { w.ResponseWriter.(http.Flusher).Flush() }

func TestAnEventThatATransformRejectsIsNotLost(t *testing.T) {
	t.Parallel()
	var broken atomic.Bool
	f := newCacheFixture(t, members(0), fresh, func(o *etcdpool.Options) {
		o.Cache.DefaultTransform = func(object any) (any, error) {
			if broken.Swap(false) {
				return nil, errors.New("the transform has failed once")
			}
			return object, nil
		}
	})
	f.create("x")
	cached := f.cached()
	testutil.NoError(t, f.get(cached, "x"))
	broken.Store(true)
	f.wantGoneInTime(cached, "x")
}

func TestTheMembersAreFollowedAlthoughTheirPodsMayNotBeWatched(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(1))
	f.Front.Intercept(only(isWatch, answersStatus(http.StatusForbidden, "cannot watch resource pods")))
	f.etcd()
	testutil.Must(f.AddMember(t.Context()))
	testutil.EventuallyEqual(t, "nodes", func() int { return len(testutil.Must(f.pool.EtcdNodes(t.Context(), f.Key))) }, 2)
	testutil.EventuallyEqual(t, "lines about the watch", func() int { return len(f.logs.Lines("etcd's pods", "cannot watch")) }, 1)

	f.Front.Intercept(only(func(r *http.Request) bool { return r.URL.Path == "/api/v1/namespaces/kube-system/pods" }, answersStatus(http.StatusForbidden, "cannot list")))
	testutil.EventuallyEqual(t, "lines about the list", func() int { return len(f.logs.Lines("Keeping the etcd members", "cannot list")) }, 1)
}
