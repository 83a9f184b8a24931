package capi

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// registration is one Watcher on one set of a cluster's informers.
//
// A Watcher adds its handler to the informers itself, so the pool has no Watch
// for it. A marker stands in: a Watch whose handler does nothing, and which lasts
// exactly as long as those informers. It is the registration's key, so new
// informers get a new registration at once, and its Done channel says when the
// registration is over. The registration also ends if its informer is removed, as when
// a CRD comes back with another scope.
type registration struct {
	start  func() error // runs once
	marker *etcdpool.Watch
	failed atomic.Bool
	// given is the informer that the Watcher has got, or nil.
	given atomic.Pointer[cache.Informer]
}

// ended is true before the cluster can have other informers.
func (r *registration) ended() bool {
	select {
	case <-r.marker.Done():
		return true
	default:
		given := r.given.Load()
		return r.failed.Load() || given != nil && (*given).IsStopped()
	}
}

// Watch starts watcher, unless the cluster has one of that name. Call it on every
// pass: a watch lasts through outages and rotations, and is started again after
// the pool has forgotten or evicted the cluster. Like the getters, it fails while
// the cluster is down.
func (c *ClusterCache) Watch(ctx context.Context, cluster client.ObjectKey, watcher clustercache.Watcher) error {
	if watcher == nil || watcher.Name() == "" {
		return errors.New("capi: Watch needs a watcher with a name")
	}
	informers, marker, err := c.informers(ctx, cluster, watcher)
	if err == nil {
		err = c.register(*marker, informers, watcher).start()
	}
	if err != nil {
		return fmt.Errorf("starting the watch %q of %T: %w", watcher.Name(), watcher.Object(), mark(err))
	}
	return nil
}

// informers returns a cluster's informers and a marker on them. The cluster may be
// forgotten between the two calls to the pool, so it repeats them until the
// informers are the same before and after it has placed the marker.
func (c *ClusterCache) informers(ctx context.Context, cluster client.ObjectKey, watcher clustercache.Watcher) (cache.Cache, *etcdpool.Watch, error) {
	var before cache.Cache
	var marker *etcdpool.Watch
	for {
		informers, err := c.pool.Cache(ctx, cluster)
		if err != nil || informers == before {
			return informers, marker, err
		}
		before = informers
		marker, err = c.pool.Watch(cluster, "clustercache/"+watcher.Name(), watcher.Object(), toolscache.ResourceEventHandlerFuncs{})
		if err != nil {
			return nil, nil, err
		}
	}
}

func (c *ClusterCache) register(marker etcdpool.Watch, informers cache.Cache, watcher clustercache.Watcher) *registration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.watches[marker]; r != nil && !r.ended() {
		return r
	}
	r := &registration{marker: &marker}
	r.start = sync.OnceValue(func() error {
		if err := watcher.Watch(watcherCache{informers, r}); err != nil {
			r.failed.Store(true)
			c.drop(r)
			return err
		}
		go func() {
			<-marker.Done() // Closing the pool closes it too.
			c.drop(r)
		}()
		return nil
	})
	c.watches[marker] = r
	return r
}

func (c *ClusterCache) drop(r *registration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watches[*r.marker] == r {
		delete(c.watches, *r.marker)
	}
}

// watcherCache is the cache that a Watcher gets. A source.Kind keeps asking for its
// informer after any error, and gives up only if the informer refuses its
// handler. So once the registration has ended, it is given an informer
// that refuses. Otherwise the old source would add a second handler beside that
// of the next registration.
type watcherCache struct {
	cache.Cache
	registration *registration
}

func (c watcherCache) GetInformer(ctx context.Context, object client.Object, options ...cache.InformerGetOption) (cache.Informer, error) {
	return c.registration.informer(func() (cache.Informer, error) { return c.Cache.GetInformer(ctx, object, options...) })
}

func (c watcherCache) GetInformerForKind(ctx context.Context, kind schema.GroupVersionKind, options ...cache.InformerGetOption) (cache.Informer, error) {
	return c.registration.informer(func() (cache.Informer, error) { return c.Cache.GetInformerForKind(ctx, kind, options...) })
}

// informer calls get, which starts an evicted cluster again. So it looks at the
// marker before, to leave such a cluster alone, and again afterwards: only if the
// marker has lasted until then is the informer one of those that it is on.
func (r *registration) informer(get func() (cache.Informer, error)) (cache.Informer, error) {
	if !r.ended() {
		informer, err := get()
		if !r.ended() {
			if err == nil {
				r.given.Store(&informer)
			}
			return informer, mark(err)
		}
	}
	return endedInformer{toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, &metav1.PartialObjectMetadata{}, 0, toolscache.Indexers{})}, nil
}

var errWatchEnded = fmt.Errorf("%w: the cluster was forgotten or evicted, so call Watch again", clustercache.ErrClusterNotConnected)

// endedInformer is an informer that never runs.
type endedInformer struct{ cache.Informer }

func (endedInformer) IsStopped() bool { return true }

func (endedInformer) AddEventHandler(toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return nil, errWatchEnded
}

func (endedInformer) AddEventHandlerWithResyncPeriod(toolscache.ResourceEventHandler, time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return nil, errWatchEnded
}

func (endedInformer) AddEventHandlerWithOptions(toolscache.ResourceEventHandler, toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	return nil, errWatchEnded
}
