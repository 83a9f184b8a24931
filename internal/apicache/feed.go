package apicache

import (
	"context"
	"reflect"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// feed stands between a follower and an informer: it is the follower's [apiclient.Sink], and the informer lists and
// watches it in place of the server. The informer sees one list and one watch that never ends, so its reflector never
// backs off or logs. When the follower lists again, the feed sends the informer the events that turn the old contents
// into the new.
type feed struct {
	entry      *entry
	collection atomic.Pointer[collection]
	currency   atomic.Pointer[apiclient.Currency]
	awaited    chan struct{}

	informer  toolscache.SharedIndexInformer
	transform toolscache.TransformFunc // may be nil
	first     chan runtime.Object
	rejected  chan error // why the informer did not take the first list
	events    chan watch.Event
	// dropped holds the transform's latest error until Flush returns it. The informer silently drops an event whose
	// transform fails, so its store is then incomplete.
	dropped atomic.Pointer[error]

	// Only the follower's goroutine uses the remaining fields.
	listed   bool
	barriers int
	// version is the version of the latest list or event. unflushed is set if the informer's store may lag behind it.
	version   string
	unflushed bool
}

func (e *entry) newFeed(c collection, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
	f := &feed{entry: e, awaited: make(chan struct{}, 1), first: make(chan runtime.Object, 1), rejected: make(chan error, 1), events: make(chan watch.Event)}
	f.collection.Store(&c)
	f.currency.Store(&apiclient.Currency{})
	f.informer = toolscache.NewSharedIndexInformer(informerSource{&toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			select {
			case list := <-f.first:
				return list, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		},
		WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) {
			return watch.NewProxyWatcher(f.events), nil
		},
	}}, object, resync, indexers)
	// This call fails only for an informer that has started.
	_ = f.informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *toolscache.Reflector, err error) {
		select {
		case f.rejected <- err:
		default: // The informer is being stopped.
		}
	})
	e.feeds = append(e.feeds, f)
	return fedInformer{SharedIndexInformer: f.informer, feed: f}
}

// fedInformer is a feed's informer as controller-runtime's cache gets it.
type fedInformer struct {
	toolscache.SharedIndexInformer
	feed *feed
}

// RunWithContext runs the informer, and then tells Store.Wait that it has stopped. It would not be enough to wait for
// controller-runtime's cache: with several namespaces, its Start returns without waiting for its informers.
func (i fedInformer) RunWithContext(ctx context.Context) {
	defer i.feed.entry.store.running.Done()
	i.SharedIndexInformer.RunWithContext(ctx)
}

// SetTransform sets the informer's transform, and records the transform's errors in feed.dropped. It also gives the
// feed the transform, which feed.becomes needs.
func (i fedInformer) SetTransform(transform toolscache.TransformFunc) error {
	if transform == nil {
		return nil
	}
	i.feed.transform = func(object any) (_ any, err error) {
		defer task.Recover("the transform", &err)
		return transform(object)
	}
	return i.SharedIndexInformer.SetTransform(func(object any) (any, error) {
		transformed, err := i.feed.transform(object)
		if err != nil {
			i.feed.dropped.Store(&err)
		}
		return transformed, err
	})
}

type informerSource struct{ *toolscache.ListWatch }

// IsWatchListSemanticsUnSupported makes the reflector begin with a list.
func (informerSource) IsWatchListSemanticsUnSupported() bool { return true }

// Publish implements [apiclient.Sink].
func (f *feed) Publish(currency apiclient.Currency) {
	resourceIsGone := apierrors.IsNotFound(currency.Err)
	// A NotFound from a list or a watch means that the whole resource is gone. A reader would take it to mean only that
	// one object does not exist, so report an unknown kind instead.
	if resourceIsGone {
		kind := f.entry.kind
		currency.Err = &meta.NoKindMatchError{GroupKind: kind.GroupKind(), SearchedVersions: []string{kind.Version}}
	}
	if before := f.currency.Swap(&currency); currency.Proof.At.IsZero() || currency.Breaks != before.Breaks {
		f.entry.withdrawals.Add(1)
	}
	f.entry.changed.Broadcast()
	if resourceIsGone && f.listed {
		f.reconcile(nil)
	}
}

// Apply implements [apiclient.Sink].
func (f *feed) Apply(event watch.Event) {
	if object, ok := event.Object.(client.Object); ok {
		f.version = object.GetResourceVersion()
	}
	f.unflushed = true
	f.send(event)
}

// Flush implements [apiclient.Sink].
func (f *feed) Flush() error {
	if f.unflushed {
		f.catchUp()
		f.bookmark(f.version)
		f.unflushed = false
	}
	if err := f.dropped.Swap(nil); err != nil {
		return *err
	}
	return f.entry.ctx.Err()
}

func (f *feed) send(event watch.Event) {
	select {
	case f.events <- event:
	case <-f.entry.ctx.Done():
	}
}

// Replace implements [apiclient.Sink].
func (f *feed) Replace(list runtime.Object) (err error) {
	if f.version, err = meta.NewAccessor().ResourceVersion(list); err != nil {
		return err
	}
	if f.listed {
		items, err := meta.ExtractListWithAlloc(list)
		if err == nil {
			f.reconcile(items)
		}
		return err
	}
	f.first <- list
	select {
	case err := <-f.rejected: // The transform has failed on an object of the list.
		f.dropped.Store(nil)
		return err
	case <-f.informer.HasSyncedChecker().Done():
		f.listed = true
	case <-f.entry.ctx.Done():
	}
	return f.entry.ctx.Err()
}

// reconcile sends the events that make the informer's store hold exactly items. If an object was replaced by another
// with the same name, the old object is deleted first, so that handlers do not see the replacement as an update.
func (f *feed) reconcile(items []runtime.Object) {
	fresh := make(map[types.NamespacedName]client.Object, len(items))
	for _, item := range items {
		if object, ok := item.(client.Object); ok {
			fresh[client.ObjectKeyFromObject(object)] = object
		}
	}
	f.catchUp()
	f.unflushed = true
	f.dropped.Store(nil) // Forget the error: an object that the informer dropped is sent again below.
	for _, item := range f.informer.GetStore().List() {
		held, ok := item.(client.Object)
		if !ok {
			continue
		}
		key := client.ObjectKeyFromObject(held)
		switch object := fresh[key]; {
		case object == nil, held.GetUID() != "" && held.GetUID() != object.GetUID(): // A transform may erase the UID.
			f.send(watch.Event{Type: watch.Deleted, Object: held.DeepCopyObject()})
		case held.GetResourceVersion() != object.GetResourceVersion():
		case f.becomes(object, held):
			delete(fresh, key)
		default:
			// The version is the same but the content differs, as can happen after a restore. An informer treats an
			// update with an unchanged version as a resync, which most handlers do not get. So first send the object
			// with a made-up version. The loop below then sends it with the real version.
			between, _ := object.DeepCopyObject().(client.Object)
			between.SetResourceVersion(staleVersion)
			f.send(watch.Event{Type: watch.Modified, Object: between})
		}
	}
	for _, object := range fresh {
		f.send(watch.Event{Type: watch.Modified, Object: object}) // Handlers get an add if it is new.
	}
}

// staleVersion is a version that no object has, so an update that is based on it fails with a conflict.
const staleVersion = "1"

// becomes reports whether object, which comes from the server, equals held once it has been transformed.
func (f *feed) becomes(object, held client.Object) bool {
	stored := object.DeepCopyObject()
	if f.transform != nil {
		transformed, err := f.transform(stored)
		var ok bool
		if stored, ok = transformed.(runtime.Object); err != nil || !ok {
			return false
		}
	}
	// A typed object has its apiVersion and kind set if it came in a list, but not if it came from a watch. Copy them
	// from held, so that this difference does not count.
	stored.GetObjectKind().SetGroupVersionKind(held.GetObjectKind().GroupVersionKind())
	return reflect.DeepEqual(stored, held)
}

// catchUp waits until the informer's store has taken in all events so far. It sends a bookmark with a made-up version
// after them, and polls until the store shows that version, since the store gives no notification.
func (f *feed) catchUp() {
	f.barriers++
	barrier := "barrier-" + strconv.Itoa(f.barriers)
	f.bookmark(barrier)
	for wait := 100 * time.Microsecond; f.entry.ctx.Err() == nil; wait = min(2*wait, 50*time.Millisecond) {
		switch f.informer.GetStore().LastStoreSyncResourceVersion() {
		case barrier:
			return
		case "": // client-go's AtomicFIFO feature gate is off, so the store does not report its version.
			task.Pause(f.entry.ctx, time.Second, nil)
			return
		}
		task.Pause(f.entry.ctx, wait, nil)
	}
}

func (f *feed) bookmark(version string) {
	object, _ := f.entry.store.options.empty(f.entry.kind) // The same call has succeeded in newCache.
	object.SetResourceVersion(version)
	f.send(watch.Event{Type: watch.Bookmark, Object: object})
}

// The rest of this file connects a feed to the API server.

// collection is the objects of one resource, in one namespace or in all.
type collection struct {
	toolscache.ListerWatcherWithContext
	resource  schema.GroupVersionResource
	namespace string
}

// builtIn returns a scheme of Kubernetes' own kinds. Their plural and scope never change, so they need no rediscovery
// before a list. client-go's global scheme would not do, because users add their own kinds to it.
var builtIn = sync.OnceValue(func() *runtime.Scheme {
	own := runtime.NewScheme()
	_ = scheme.AddToScheme(own) // This cannot fail: client-go has made the same call for its own scheme.
	return own
})

// follow keeps the feed up to date until its informer is removed.
func (f *feed) follow() {
	e := f.entry
	follower := apiclient.Follower{
		Name: e.kind.Kind, Sink: f, ListTimeout: e.store.options.ListTimeout, Awaited: f.awaited, Writes: f.writes,
		SpansNamespaces: e.namespaced && f.collection.Load().namespace == "",
		Source: &toolscache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				return f.collection.Load().ListWithContext(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				return f.collection.Load().WatchWithContext(ctx, options)
			},
		},
	}
	if !builtIn().Recognizes(e.kind.GroupVersionKind) {
		follower.BeforeList = f.rediscover
	}
	e.store.api.Follow(e.ctx, follower)
}

func (f *feed) writes() follow.Writes {
	c := f.collection.Load()
	return f.entry.store.api.Writes(c.resource.Resource, c.namespace)
}

// await tells the follower that a reader waits.
func (f *feed) await() {
	select {
	case f.awaited <- struct{}{}:
	default:
	}
}

// rediscover checks whether the kind's CRD has been recreated with another plural or scope. If the plural has changed,
// the informer switches to the new resource. If the scope has changed, the informer is removed, and the next read
// starts a new informer. If the kind cannot be found, the list that follows reports the error.
func (f *feed) rediscover(ctx context.Context) {
	e, s, known := f.entry, f.entry.store, f.collection.Load()
	mapping, err := mapper.New(s.api.Own()).Mapping(ctx, e.kind.GroupVersionKind)
	switch {
	case err != nil:
	case (mapping.Scope.Name() == meta.RESTScopeNameNamespace) != e.namespaced:
		s.mapper.Reset()
		s.remove(e)
	case mapping.Resource != known.resource:
		s.mapper.Reset()
		// This cache is made only to get the new collections. The error is ignored, because build has already made a
		// similar cache.
		_, _ = e.newCache(mapping, func(moved collection, object runtime.Object, _ time.Duration, _ toolscache.Indexers) toolscache.SharedIndexInformer {
			if moved.namespace == known.namespace {
				f.collection.Store(&moved)
			}
			return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, object, 0, nil)
		})
	}
}
