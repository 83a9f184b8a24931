package apicache

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
)

// This file is a feed's side towards the server.

// collection is the objects of one resource, in one namespace or in all.
type collection struct {
	toolscache.ListerWatcherWithContext
	resource  schema.GroupVersionResource
	namespace string
}

// builtIn has Kubernetes' own kinds, which never move. Users add theirs to client-go's scheme.
var builtIn = sync.OnceValue(func() *runtime.Scheme {
	own := runtime.NewScheme()
	_ = scheme.AddToScheme(own) // client-go has done the same at its start.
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

// rediscover follows a CRD that has come back in another shape. With another plural the
// informer goes on. With another scope it is removed, and the next read starts a new one.
// If the kind cannot be found, the list that follows says what is wrong.
func (f *feed) rediscover(ctx context.Context) {
	e, s, known := f.entry, f.entry.store, f.collection.Load()
	mapping, err := mapper.New(apiclient.Configure(s.api, s.api.UserAgent)).Mapping(ctx, e.kind.GroupVersionKind)
	switch {
	case err != nil:
	case (mapping.Scope.Name() == meta.RESTScopeNameNamespace) != e.namespaced:
		s.mapper.Reset()
		s.remove(e)
	case mapping.Resource != known.resource:
		s.mapper.Reset()
		// This cache is made only for its collections. One like it has been made before.
		_, _ = e.newCache(mapping, func(moved collection, object runtime.Object, _ time.Duration, _ toolscache.Indexers) toolscache.SharedIndexInformer {
			if moved.namespace == known.namespace {
				f.collection.Store(&moved)
			}
			return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, object, 0, nil)
		})
	}
}
