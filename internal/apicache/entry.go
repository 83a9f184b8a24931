package apicache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// entry is the informer of one kind: one for each namespace, if it is limited
// to some.
type entry struct {
	store   *Store
	kind    Kind
	ctx     context.Context
	stop    context.CancelFunc
	changed task.Signal
	relists atomic.Int64 // lets a reader see that a list began under it
	lent    sync.Once
	// hasIndexes is set, under the store's lock, once it has taken the indexes
	// that there are. The rest of its build waits for nothing.
	hasIndexes bool

	// Set before built is closed.
	built    chan struct{}
	err      error
	cache    cache.Cache
	informer cache.Informer
	feeds    []*feed
	// unstarted counts the feeds whose informer the cache has yet to ask for.
	unstarted sync.WaitGroup
}

// lend keeps the cluster from eviction for as long as the informer runs,
// because a caller who has it may add a handler.
func (e *entry) lend() {
	e.lent.Do(func() { context.AfterFunc(e.ctx, e.store.api.Hold()) })
}

// run builds the informer, which takes discovery, and starts it.
func (e *entry) run() {
	s := e.store
	e.err = e.build()
	if e.err != nil {
		s.remove(e)
		close(e.built)
		return
	}
	close(e.built)

	// The cache serves reads once it has been started. Left to run the informers
	// too, it would keep three more goroutines for each.
	ended, end := context.WithCancel(e.ctx)
	end()
	_ = e.cache.Start(ended) // It fails only if it is started twice.
	e.unstarted.Wait()
	for _, f := range e.feeds {
		s.running.Go(func() { f.informer.RunWithContext(log.IntoContext(e.ctx, log.Log.WithName("cache"))) })
		s.running.Add(1)
		s.api.Follow(e.ctx, apiclient.Follower{Source: f.source, Sink: f, ListTimeout: s.options.ListTimeout}, s.running.Done)
	}
}

// lentInformer is an informer as the cache gets it, which cannot run it.
type lentInformer struct {
	toolscache.SharedIndexInformer
	asked func()
}

func (i lentInformer) RunWithContext(context.Context) { i.asked() }

func (e *entry) build() error {
	s := e.store
	object, err := s.options.empty(e.kind)
	if err != nil {
		return err
	}
	mapper, err := s.mapper.Only(apiclient.Own(e.ctx), e.kind.GroupVersionKind)
	if err != nil {
		return err
	}
	s.mu.Lock()
	indexes := s.indexes()
	e.hasIndexes = true
	s.mu.Unlock()

	config, httpClient := apiclient.Configure(s.api, s.api.UserAgent)
	options := s.options.forKind(e.kind)
	options.HTTPClient, options.Mapper, options.NewInformer = httpClient, mapper, e.newFeed
	if e.cache, err = cache.New(config, options); err != nil {
		return err
	}
	// A read makes the informer of its namespace; see spanning for why not GetInformer.
	namespaces := slices.Collect(maps.Keys(options.DefaultNamespaces))
	if len(namespaces) == 0 {
		namespaces = []string{cache.AllNamespaces}
	}
	for _, namespace := range namespaces {
		err := e.cache.Get(e.ctx, client.ObjectKey{Namespace: namespace}, object)
		if _, made := errors.AsType[*cache.ErrCacheNotStarted](err); !made {
			return err
		}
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

// readable reports whether the informer is whole and follows the server. If
// not, an error means that waiting is no use.
func (e *entry) readable() (bool, error) {
	if refusal := e.store.api.APIRefusal(); refusal != nil {
		return false, refusal
	}
	for _, f := range e.feeds {
		if state := f.state.Load(); !state.trust.Holds() {
			return false, state.err
		}
	}
	return true, nil
}
