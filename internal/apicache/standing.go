package apicache

import (
	"context"
	"errors"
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
}

// NewStanding returns a Standing on c's informers.
func NewStanding(c *Cache) *Standing {
	s := &Standing{Cache: c, informers: map[Kind]*standingInformer{}}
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

// WaitForCacheSync waits for nothing, because a manager starts no controller until
// it has returned. Each read waits for its own informer.
func (*Standing) WaitForCacheSync(ctx context.Context) bool { return ctx.Err() == nil }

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

// IndexField implements client.FieldIndexer.
func (s *Standing) IndexField(ctx context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	return ignoreTaken(s.Cache.IndexField(ctx, object, field, extract))
}

// ignoreTaken lets the same set-up run again: an index is the cluster's, and outlasts
// the Standing and the informer that it was added to.
func ignoreTaken(err error) error {
	if _, taken := errors.AsType[indexTakenError](err); taken {
		return nil
	}
	return err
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
