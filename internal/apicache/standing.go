package apicache

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Standing is a [Cache] for code that sets up its informers once, and gives up if
// that fails. What it is asked for stands, through outages and evictions, until
// its Start returns or the cluster is forgotten.
type Standing struct {
	*Cache
	ctx     context.Context
	stop    context.CancelFunc
	started atomic.Bool

	mu        sync.Mutex
	informers map[Kind]*standingInformer
	// filters has an entry for each of its indexes. That is nil if the informer has the index.
	filters map[indexName]client.IndexerFunc
}

// NewStanding returns a Standing on c's informers.
func NewStanding(c *Cache) *Standing {
	s := &Standing{Cache: c, informers: map[Kind]*standingInformer{}, filters: map[indexName]client.IndexerFunc{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Start blocks until ctx ends, and then removes the handlers.
func (s *Standing) Start(ctx context.Context) error {
	s.started.Store(true)
	<-ctx.Done()
	s.stop()
	return nil
}

// WaitForCacheSync waits, through outages too, until each informer that was got from s has
// had a whole list. A manager calls it before it starts its controllers, when there is usually none.
func (s *Standing) WaitForCacheSync(ctx context.Context) bool {
	s.mu.Lock()
	informers := slices.Collect(maps.Values(s.informers))
	s.mu.Unlock()
	for _, i := range informers {
		select {
		case <-i.synced.done:
		case <-i.ended:
		case <-ctx.Done():
		}
		if !i.HasSynced() {
			return false
		}
	}
	return ctx.Err() == nil
}

// GetInformer implements cache.Informers. Once s has started it waits for the first
// list, but not for a cluster that is down.
func (s *Standing) GetInformer(ctx context.Context, object client.Object, options ...cache.InformerGetOption) (cache.Informer, error) {
	kind, err := s.options.KindOf(object)
	if err != nil {
		return nil, err
	}
	listed := false
	if s.started.Load() && blocks(options) {
		if listed, err = s.awaitList(ctx, kind); err != nil {
			return nil, err
		}
	}
	i, err := s.informerOf(kind)
	if err != nil {
		return nil, err
	}
	if listed {
		select {
		case <-i.synced.done:
		case <-i.ended:
		case <-ctx.Done():
		case <-time.After(time.Second): // The cluster has gone down just now.
		}
	}
	return i, nil
}

// awaitList reports false, and no error, for a cluster that is down or forgotten.
func (s *Standing) awaitList(ctx context.Context, kind Kind) (listed bool, _ error) {
	for {
		store, err := s.resolve()
		if err == nil {
			_, err = store.synced(ctx, kind)
		}
		failure, unreachable := remoteerr.Find(err)
		switch {
		case !unreachable, ctx.Err() != nil:
			return err == nil, err
		case failure.Reason != remoteerr.CacheNotSynced:
			return false, nil
		}
	}
}

func (s *Standing) informerOf(kind Kind) (*standingInformer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.informers[kind]; i != nil {
		return i, nil
	}
	i, err := newStandingInformer(s.ctx, s.Cache, kind)
	if err != nil {
		return nil, err
	}
	s.informers[kind] = i
	return i, nil
}

// GetInformerForKind implements cache.Informers.
func (s *Standing) GetInformerForKind(ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption) (cache.Informer, error) {
	object, err := s.options.empty(Kind{GroupVersionKind: gvk})
	if err != nil {
		return nil, err
	}
	return s.GetInformer(ctx, object, options...)
}

// RemoveInformer implements cache.Informers. The handlers that were added through s end.
func (s *Standing) RemoveInformer(ctx context.Context, object client.Object) error {
	kind, err := s.options.KindOf(object)
	if err != nil {
		return err
	}
	s.mu.Lock()
	i := s.informers[kind]
	delete(s.informers, kind)
	s.mu.Unlock()
	if i != nil {
		i.end()
	}
	return s.Cache.RemoveInformer(ctx, object)
}
