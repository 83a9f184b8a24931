package apicache_test

// These tests pin what this package relies on in client-go and controller-runtime
// and their documentation does not promise. They call only those libraries. If
// one fails after an upgrade, change the code that its comment names.

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/features"
	featurestesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const listVersion = "10"

var podKind = corev1.SchemeGroupVersion.WithKind("Pod")

func pod(name, version string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, ResourceVersion: version}}
}

// fakeFeed is an informer's source, made as feed.go makes it: a list, and then
// one watch that never ends.
type fakeFeed struct {
	*toolscache.ListWatch
	events         chan watch.Event
	lists, watches atomic.Int32
}

func (*fakeFeed) IsWatchListSemanticsUnSupported() bool { return true }

func newFakeFeed(pods ...corev1.Pod) *fakeFeed {
	f := &fakeFeed{events: make(chan watch.Event)}
	f.ListWatch = &toolscache.ListWatch{
		ListWithContextFunc: func(context.Context, metav1.ListOptions) (runtime.Object, error) {
			f.lists.Add(1)
			return &corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: listVersion}, Items: pods}, nil
		},
		WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) {
			f.watches.Add(1)
			return watch.NewProxyWatcher(f.events), nil
		},
	}
	return f
}

// send fails the test if the informer does not take the event. The test's bubble
// would otherwise panic with a deadlock, and end the other tests too.
func (f *fakeFeed) send(t *testing.T, kind watch.EventType, object runtime.Object) {
	t.Helper()
	select {
	case f.events <- watch.Event{Type: kind, Object: object}:
	case <-time.After(time.Minute):
		t.Fatal("the informer does not read its watch")
	}
}

// run starts an informer on f that ends with the test, and lets it settle.
func (f *fakeFeed) run(t *testing.T, object runtime.Object) toolscache.SharedIndexInformer {
	informer := toolscache.NewSharedIndexInformer(f, object, 0, toolscache.Indexers{})
	go informer.RunWithContext(t.Context())
	synctest.Wait()
	return informer
}

// recorder is a handler that notes its calls. Read it after synctest.Wait.
type recorder struct{ calls []string }

func (r *recorder) note(verb string, object any) {
	r.calls = append(r.calls, verb+" "+object.(client.Object).GetResourceVersion())
}

func (r *recorder) OnAdd(object any, _ bool) { r.note("add", object) }
func (r *recorder) OnUpdate(_, object any)   { r.note("update", object) }
func (r *recorder) OnDelete(object any)      { r.note("delete", object) }

func record(t *testing.T, informer toolscache.SharedIndexInformer) *recorder {
	t.Helper()
	r := &recorder{}
	_, err := informer.AddEventHandler(r)
	noError(t, err)
	return r
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantVersion(t *testing.T, informer toolscache.SharedIndexInformer, want string) {
	t.Helper()
	synctest.Wait()
	if got := informer.GetStore().LastStoreSyncResourceVersion(); got != want {
		t.Fatalf("the store's version is %q, want %q", got, want)
	}
}

// feed.catchUp sends a bookmark whose version is no number, and polls the store
// for it. The feed then puts back a real version, which may be an older one.
func TestClientGoShowsABarrierBookmarkInTheStoreAndToNoHandler(t *testing.T) {
	for form, empty := range map[string]client.Object{
		"typed": &corev1.Pod{}, "unstructured": &unstructured.Unstructured{}, "metadata": &metav1.PartialObjectMetadata{},
	} {
		t.Run(form, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				empty.GetObjectKind().SetGroupVersionKind(podKind)
				f := newFakeFeed()
				informer := f.run(t, empty)
				handler := record(t, informer)
				// Even an empty list must set a version, since none means that the gate is off.
				wantVersion(t, informer, listVersion)
				for _, version := range []string{"barrier-1", "5", "barrier-2", "0"} {
					bookmark := empty.DeepCopyObject().(client.Object)
					bookmark.SetResourceVersion(version)
					f.send(t, watch.Bookmark, bookmark)
					wantVersion(t, informer, version)
				}
				if len(handler.calls) > 0 {
					t.Errorf("the handler saw bookmarks: %q", handler.calls)
				}
			})
		})
	}
}

// feed.catchUp takes its barrier as proof that the store holds all earlier events.
// An event that the barrier had overtaken would leave its own version in the store.
func TestClientGoKeepsABarrierBookmarkBehindEarlierEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFakeFeed()
		informer := f.run(t, &corev1.Pod{})
		sent := 0
		for round := range 50 {
			for range 20 {
				sent++
				f.send(t, watch.Modified, pod(strconv.Itoa(sent), strconv.Itoa(sent)))
			}
			barrier := "barrier-" + strconv.Itoa(round)
			f.send(t, watch.Bookmark, pod("", barrier))
			wantVersion(t, informer, barrier)
			if held := len(informer.GetStore().ListKeys()); held != sent {
				t.Fatalf("the store holds %d of the %d objects that came before the barrier", held, sent)
			}
		}
	})
}

// feed.catchUp stops polling if the store has no version. It would poll for ever
// if the store had one and ignored bookmarks.
func TestClientGoGivesTheStoreNoVersionWithoutAtomicFIFO(t *testing.T) {
	featurestesting.SetFeatureDuringTest(t, features.AtomicFIFO, false)
	synctest.Test(t, func(t *testing.T) {
		f := newFakeFeed(*pod("a", "1"))
		informer := f.run(t, &corev1.Pod{})
		f.send(t, watch.Modified, pod("a", "11"))
		f.send(t, watch.Bookmark, pod("", "barrier-1"))
		wantVersion(t, informer, "")
	})
}

// A feed has one list to give, and no initial events for a watch. informerSource
// opts out of those through a method that client-go finds by its name.
func TestClientGoListsOnceAndKeepsAWatchThatNeverEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFakeFeed(*pod("a", "1"))
		informer := f.run(t, &corev1.Pod{})
		if !toolscache.IsDone(informer.HasSyncedChecker()) {
			t.Error("the list did not sync the informer")
		}
		time.Sleep(48 * time.Hour) // The clock is the bubble's.
		if lists, watches := f.lists.Load(), f.watches.Load(); lists != 1 || watches != 1 {
			t.Errorf("the informer made %d lists and %d watches, want one of each", lists, watches)
		}
	})
}

// feed.reconcile sends every object of a later list as modified, even one that is
// new or, after a restore, older. It deletes first if a name has a new object.
func TestClientGoTellsAddsFromUpdatesByItsStoreAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFakeFeed()
		handler := record(t, f.run(t, &corev1.Pod{}))
		f.send(t, watch.Modified, pod("a", "20"))
		f.send(t, watch.Modified, pod("a", "5"))
		f.send(t, watch.Deleted, pod("a", "5"))
		f.send(t, watch.Modified, pod("a", "3"))
		synctest.Wait()
		if want := []string{"add 20", "update 5", "delete 5", "add 3"}; !slices.Equal(handler.calls, want) {
			t.Errorf("the handler saw %q, want %q", handler.calls, want)
		}
	})
}

// fakeServer is a transport that notes each URL and answers with an empty list.
type fakeServer struct{ urls []string }

func (s *fakeServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.urls = append(s.urls, req.URL.RequestURI())
	return &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}},
		Body: io.NopCloser(strings.NewReader(`{"kind": "PodList", "apiVersion": "v1"}`)),
	}, nil
}

// fedCache is a controller-runtime cache, made as entry.go makes it.
type fedCache struct {
	cache.Cache
	server   fakeServer
	sources  []toolscache.ListerWatcher // what NewInformer was given
	rejected chan error                 // what the informers' error handlers were given
}

func newFedCache(t *testing.T, options cache.Options, pods ...corev1.Pod) *fedCache {
	t.Helper()
	c := &fedCache{rejected: make(chan error, 1)}
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(podKind, meta.RESTScopeNamespace)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Node"), meta.RESTScopeRoot)
	options.Mapper, options.HTTPClient = mapper, &http.Client{Transport: &c.server}
	options.NewInformer = func(source toolscache.ListerWatcher, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		c.sources = append(c.sources, source)
		informer := toolscache.NewSharedIndexInformer(newFakeFeed(pods...), object, resync, indexers)
		noError(t, informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *toolscache.Reflector, err error) {
			select {
			case c.rejected <- err:
			default:
			}
		}))
		return informer
	}
	var err error
	c.Cache, err = cache.New(&rest.Config{Host: "http://127.0.0.1"}, options)
	noError(t, err)
	return c
}

// provoke reads from the cache before it has started, as entry.build does.
func (c *fedCache) provoke(t *testing.T, namespace string, object client.Object) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := c.Get(ctx, client.ObjectKey{Namespace: namespace}, object)
	if _, ok := errors.AsType[*cache.ErrCacheNotStarted](err); !ok {
		t.Fatalf("a read before Start gave %v, want ErrCacheNotStarted", err)
	}
}

// start runs the cache until the test ends, and lets it settle.
func (c *fedCache) start(t *testing.T) {
	go func() { _ = c.Start(t.Context()) }() // It fails only if it is started twice.
	synctest.Wait()
}

// entry.build makes its informers by reading from a cache that has not started.
// It takes ErrCacheNotStarted to mean that NewInformer has been called.
func TestControllerRuntimeMakesAnInformerBeforeItReturnsErrCacheNotStarted(t *testing.T) {
	metadata := &metav1.PartialObjectMetadata{}
	metadata.SetGroupVersionKind(podKind)
	untyped := &unstructured.Unstructured{}
	untyped.SetGroupVersionKind(podKind)
	for name, tc := range map[string]struct {
		object     client.Object
		namespaces []string
		informers  int
	}{
		"typed":                    {&corev1.Pod{}, nil, 1},
		"unstructured":             {untyped, nil, 1},
		"metadata":                 {metadata, nil, 1},
		"two namespaces":           {&corev1.Pod{}, []string{"a", "b"}, 2},
		"a namespace and the rest": {&corev1.Pod{}, []string{"a", cache.AllNamespaces}, 2},
		"a kind with no namespace": {&corev1.Node{}, []string{"a", "b"}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				options, reads := cache.Options{}, []string{cache.AllNamespaces}
				if tc.namespaces != nil {
					options.DefaultNamespaces, reads = map[string]cache.Config{}, tc.namespaces
					for _, namespace := range tc.namespaces {
						options.DefaultNamespaces[namespace] = cache.Config{}
					}
				}
				c := newFedCache(t, options)
				for _, namespace := range reads {
					c.provoke(t, namespace, tc.object)
				}
				if len(c.sources) != tc.informers {
					t.Errorf("the reads made %d informers, want %d", len(c.sources), tc.informers)
				}
			})
		})
	}
}

// An entry has followers only for the informers that entry.build provoked. Indexes
// and reads must use those, and the cache must leave the server to the followers.
func TestControllerRuntimeIndexesAndReadsTheProvokedInformer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newFedCache(t, cache.Options{}, *pod("a", "1"), *pod("b", "2"))
		c.provoke(t, cache.AllNamespaces, &corev1.Pod{})
		noError(t, c.IndexField(t.Context(), &corev1.Pod{}, "name", func(o client.Object) []string { return []string{o.GetName()} }))
		c.start(t)

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var found corev1.PodList
		noError(t, c.List(ctx, &found, client.MatchingFields{"name": "b"}))
		if len(found.Items) != 1 || len(c.sources) != 1 || len(c.server.urls) > 0 {
			t.Errorf("found %d pods with %d informers and the requests %q, want one pod, one informer and no request",
				len(found.Items), len(c.sources), c.server.urls)
		}
	})
}

// feed.Replace waits for the informer to sync or to report an error. A transform's
// error must reach the handler that the feed set, which the cache must not replace.
func TestAFailedTransformOfTheFirstListReachesTheInformersErrorHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failure := errors.New("the transform failed")
		c := newFedCache(t, cache.Options{DefaultTransform: func(any) (any, error) { return nil, failure }}, *pod("a", "1"))
		c.provoke(t, cache.AllNamespaces, &corev1.Pod{})
		c.start(t)
		select {
		case err := <-c.rejected:
			if !strings.Contains(err.Error(), failure.Error()) {
				t.Errorf("the handler got %q, want the transform's error", err)
			}
		default:
			t.Error("the handler was not called")
		}
	})
}

// A follower lists and watches through the source that NewInformer was given, even
// before the cache starts. Only that source knows the namespace and the selectors.
func TestControllerRuntimeGivesNewInformerASourceWithTheSelectors(t *testing.T) {
	c := newFedCache(t, cache.Options{
		DefaultNamespaces:    map[string]cache.Config{"ns": {}},
		DefaultLabelSelector: labels.SelectorFromSet(labels.Set{"a": "b"}),
		DefaultFieldSelector: fields.OneTermEqualSelector("spec.nodeName", "c"),
	})
	c.provoke(t, "ns", &corev1.Pod{})
	if len(c.sources) != 1 {
		t.Fatalf("the read made %d informers, want 1", len(c.sources))
	}
	source := toolscache.ToListerWatcherWithContext(c.sources[0])
	_, err := source.ListWithContext(t.Context(), metav1.ListOptions{Limit: 2, Continue: "next"})
	noError(t, err)
	w, err := source.WatchWithContext(t.Context(), metav1.ListOptions{ResourceVersion: "7"})
	noError(t, err)
	w.Stop()

	const path, selectors = "/api/v1/namespaces/ns/pods?", "fieldSelector=spec.nodeName%3Dc&labelSelector=a%3Db"
	want := []string{
		path + "continue=next&" + selectors + "&limit=2",
		path + "allowWatchBookmarks=true&" + selectors + "&resourceVersion=7&watch=true",
	}
	if !slices.Equal(c.server.urls, want) {
		t.Errorf("the source asked for\n%q, want\n%q", c.server.urls, want)
	}
}
