package apicache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// entry is the informer of one kind. If the kind is limited to some namespaces, it has an informer for each of them.
type entry struct {
	store   *Store
	kind    Kind
	ctx     context.Context
	stop    context.CancelFunc
	changed task.Signal
	// withdrawals counts the times that a feed's proof was withdrawn. If it changes during a read, the informer may
	// have been partway through applying a new list.
	withdrawals atomic.Int64
	lent        sync.Once
	// hasIndexes is set, under the store's lock, once build has copied the cache's indexes. After that point build does
	// not block, so it is safe to wait for built without a limit.
	hasIndexes bool

	// Set before built is closed.
	built    chan struct{}
	err      error
	cache    cache.Cache
	informer cache.Informer
	feeds    []*feed
	// namespaced is set unless the kind is cluster-scoped.
	namespaced bool
}

// lend keeps the cluster from being evicted for as long as the informer runs, because a caller who has been given the
// informer may add a handler to it.
func (e *entry) lend() {
	e.lent.Do(func() { context.AfterFunc(e.ctx, e.store.cluster.Hold()) })
}

// run builds the informer, which needs discovery, and runs it until the entry is stopped.
func (e *entry) run() {
	s := e.store
	e.err = e.build()
	if e.err != nil {
		s.remove(e)
		close(e.built)
		return
	}
	close(e.built)

	s.running.Add(len(e.feeds)) // for their informers, which the cache runs
	for _, f := range e.feeds {
		s.running.Go(f.follow)
	}
	_ = e.cache.Start(e.ctx) // It fails only if it is started twice.
}

func (e *entry) build() error {
	s := e.store
	_, own := s.api.Own()
	mapping, err := s.mapper.MappingThrough(e.ctx, own.Transport, e.kind.GroupVersionKind)
	if err != nil {
		return err
	}
	s.mu.Lock()
	indexes := s.cache.allIndexes()
	e.hasIndexes = true
	s.mu.Unlock()

	e.namespaced = mapping.Scope.Name() == meta.RESTScopeNameNamespace
	if e.cache, err = e.newCache(mapping, e.newFeed); err != nil {
		return err
	}
	e.informer = span(e.ctx, e.feeds)
	for _, index := range indexes {
		if index.Kind != e.kind {
			continue
		}
		if err := e.addIndex(e.ctx, index); err != nil {
			return fmt.Errorf("index %q on %s: %w", index.Field, e.kind.Kind, err)
		}
	}
	return nil
}

// informerMaker makes the informer of one collection.
type informerMaker func(collection, runtime.Object, time.Duration, toolscache.Indexers) toolscache.SharedIndexInformer

// newCache returns a cache that has not started, and has an informer for each collection.
func (e *entry) newCache(mapping *meta.RESTMapping, newInformer informerMaker) (cache.Cache, error) {
	s := e.store
	object, err := s.options.empty(e.kind)
	if err != nil {
		return nil, err
	}
	config, httpClient := s.api.Own()
	options := s.options.forKind(e.kind)
	namespace, informers := "", 0
	options.HTTPClient, options.Mapper = httpClient, mapper.Only(mapping)
	options.NewInformer = func(source toolscache.ListerWatcher, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
		informers++
		return newInformer(collection{toolscache.ToListerWatcherWithContext(source), mapping.Resource, namespace}, object, resync, indexers)
	}
	c, err := cache.New(config, options)
	if err != nil {
		return nil, err
	}
	// A Get on a cache that has not started fails, but first makes the informer of the namespace that it names.
	// GetInformer would make the informers too, but it can leak goroutines: see [spanning].
	namespaces := slices.Sorted(maps.Keys(options.DefaultNamespaces))
	if len(namespaces) == 0 {
		namespaces = []string{cache.AllNamespaces}
	}
	for i := range namespaces {
		namespace = namespaces[i]
		err := c.Get(e.ctx, client.ObjectKey{Namespace: namespace}, object)
		if _, made := errors.AsType[*cache.ErrCacheNotStarted](err); !made || informers != i+1 {
			return nil, fmt.Errorf("controller-runtime did not make an informer for %s as the pool expects: %w", e.kind.Kind, err)
		}
	}
	return c, nil
}

func (e *entry) addIndex(ctx context.Context, index Index) error {
	if index.Raw != nil {
		return e.informer.AddIndexers(toolscache.Indexers{index.Field: index.Raw})
	}
	object, err := e.store.options.empty(e.kind)
	if err != nil {
		return err
	}
	return e.cache.IndexField(ctx, object, index.Field, index.Extract)
}

// need is what one read needs of an informer.
type need struct {
	// The informer must have every write that was made before since.
	since time.Time
	// own has, for each feed, the writes by the pool's clients that the read must see under ReadOwnWrites. readable
	// fills it in once, after the informer has been built.
	own []follow.Writes
}

func (s *Store) needNow() *need { return &need{since: time.Now().Add(-s.options.MaxStaleness)} }

// readable reports whether every feed has a proof that meets the need n. If it returns an error, the read should fail
// at once. If it returns false and no error, the read should wait.
func (e *entry) readable(n *need) (bool, error) {
	c := e.store.cluster
	if refusal := c.APIRefusal(); refusal != nil {
		return false, refusal
	}
	if len(n.own) != len(e.feeds) {
		n.own = make([]follow.Writes, len(e.feeds))
		for i, f := range e.feeds {
			n.own[i] = f.writes()
		}
	}
	l, readable := c.Snapshot().APILink(), true
	for i, f := range e.feeds {
		switch currency := f.currency.Load(); {
		case l == nil, currency.Breaks != l.Breaks:
			return false, nil
		case currency.Err != nil:
			return false, currency.Err
		case !currency.Proof.Allows(n.since, n.own[i]):
			readable = false
			f.await()
		}
	}
	return readable, nil
}
