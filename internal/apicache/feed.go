package apicache

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// feed is the sink of a follower and the source of an informer. The informer
// sees one list and one watch that never ends, so its reflector never backs off
// or logs. A later list reaches it as the events that make up the difference.
type feed struct {
	entry    *entry
	source   toolscache.ListerWatcherWithContext // the server
	informer toolscache.SharedIndexInformer
	first    chan runtime.Object
	rejected chan error // why the informer did not take the first list
	events   chan watch.Event
	state    atomic.Pointer[feedState]

	// The follower's own.
	listed, stale bool
	barriers      int
	backlog       string // the version of the last event that came while reads were held back
}

// feedState says whether the informer may be read: if it is whole and its watch
// is trusted. Otherwise err may say why not.
type feedState struct {
	trust *apiclient.Trust
	err   error
}

func (e *entry) newFeed(source toolscache.ListerWatcher, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
	f := &feed{entry: e, source: toolscache.ToListerWatcherWithContext(source), first: make(chan runtime.Object, 1), rejected: make(chan error, 1), events: make(chan watch.Event)}
	f.state.Store(&feedState{})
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
	// It fails only for an informer that has started.
	_ = f.informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *toolscache.Reflector, err error) {
		select {
		case f.rejected <- err:
		default: // It is being stopped.
		}
	})
	e.feeds = append(e.feeds, f)
	e.unstarted.Add(1)
	return lentInformer{SharedIndexInformer: f.informer, asked: e.unstarted.Done}
}

type informerSource struct{ *toolscache.ListWatch }

// IsWatchListSemanticsUnSupported makes the reflector begin with a list.
func (informerSource) IsWatchListSemanticsUnSupported() bool { return true }

func (f *feed) publish(state feedState) {
	f.state.Store(&state)
	f.entry.changed.Broadcast()
}

func (f *feed) Stale() {
	f.stale = true
	f.publish(feedState{})
	f.entry.relists.Add(1)
}

func (f *feed) Watching(trust *apiclient.Trust) {
	if f.backlog != "" {
		f.catchUp()
		f.bookmark(f.backlog)
		f.backlog = ""
	}
	f.publish(feedState{trust: trust})
}

func (f *feed) Failed(err error) {
	if apierrors.IsNotFound(err) {
		// It is the resource that is gone. A reader must not take it for its object.
		kind := f.entry.kind
		err = &meta.NoKindMatchError{GroupKind: kind.GroupKind(), SearchedVersions: []string{kind.Version}}
		if f.stale && f.listed {
			f.reconcile(nil, "0")
		}
	}
	f.publish(feedState{err: err})
}

func (f *feed) Apply(event watch.Event) {
	if object, ok := event.Object.(client.Object); ok && !f.state.Load().trust.Holds() {
		f.backlog = object.GetResourceVersion()
	}
	f.send(event)
}

func (f *feed) send(event watch.Event) {
	select {
	case f.events <- event:
	case <-f.entry.ctx.Done():
	}
}

// Replace returns once the informer's store holds the list.
func (f *feed) Replace(list runtime.Object) error {
	if f.listed {
		items, err := meta.ExtractListWithAlloc(list)
		if err != nil {
			return err
		}
		version, err := meta.NewAccessor().ResourceVersion(list)
		if err != nil {
			return err
		}
		f.reconcile(items, version)
	} else {
		f.first <- list
		select {
		case err := <-f.rejected: // by a transform
			return err
		case <-f.informer.HasSyncedChecker().Done():
		case <-f.entry.ctx.Done():
		}
	}
	f.listed, f.stale = true, false
	return f.entry.ctx.Err()
}

// reconcile makes the store hold items. An object whose name has passed to
// another is deleted first, so that handlers do not take the two for one.
func (f *feed) reconcile(items []runtime.Object, version string) {
	fresh := make(map[types.NamespacedName]client.Object, len(items))
	for _, item := range items {
		if object, ok := item.(client.Object); ok {
			fresh[client.ObjectKeyFromObject(object)] = object
		}
	}
	f.catchUp()
	for _, item := range f.informer.GetStore().List() {
		held, ok := item.(client.Object)
		if !ok {
			continue
		}
		key := client.ObjectKeyFromObject(held)
		switch object := fresh[key]; {
		case object == nil, held.GetUID() != "" && held.GetUID() != object.GetUID(): // A transform may erase the UID.
			f.send(watch.Event{Type: watch.Deleted, Object: held.DeepCopyObject()})
		case held.GetUID() != "" && held.GetResourceVersion() == object.GetResourceVersion():
			delete(fresh, key)
		}
	}
	for _, object := range fresh {
		f.send(watch.Event{Type: watch.Modified, Object: object}) // Handlers get an add if it is new.
	}
	f.catchUp()
	f.bookmark(version)
}

// catchUp waits until the store has taken in all events so far, by sending a
// bookmark after them. The store does not announce it, so this has to poll.
func (f *feed) catchUp() {
	f.barriers++
	barrier := "barrier-" + strconv.Itoa(f.barriers)
	f.bookmark(barrier)
	for wait := 100 * time.Microsecond; f.entry.ctx.Err() == nil; wait = min(2*wait, 50*time.Millisecond) {
		switch f.informer.GetStore().LastStoreSyncResourceVersion() {
		case barrier:
			return
		case "": // client-go's AtomicFIFO gate is off, and the store does not tell.
			task.Pause(f.entry.ctx, time.Second, nil)
			return
		}
		task.Pause(f.entry.ctx, wait, nil)
	}
}

func (f *feed) bookmark(version string) {
	object, _ := f.entry.store.options.empty(f.entry.kind) // It has made one before.
	object.SetResourceVersion(version)
	f.send(watch.Event{Type: watch.Bookmark, Object: object})
}
