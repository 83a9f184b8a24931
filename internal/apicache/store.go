package apicache

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Store holds the informers and watches of one cluster, until the cluster ends. It is not client-go's store of objects,
// which this package calls "the informer's store".
type Store struct {
	ctx     context.Context
	cluster *cluster.Cluster
	api     *apiclient.Client
	mapper  *mapper.Mapper
	options *Options
	cache   *Cache
	running sync.WaitGroup

	mu      sync.RWMutex
	entries map[Kind]*entry
	watches map[string]*Watch
}

// NewStore returns the Store that serves c until the given cluster ends.
func (c *Cache) NewStore(of *cluster.Cluster, api *apiclient.Client, mapper *mapper.Mapper) *Store {
	return &Store{
		ctx: of.Context(), cluster: of, api: api, mapper: mapper, options: c.options, cache: c,
		entries: map[Kind]*entry{}, watches: map[string]*Watch{},
	}
}

// Wait blocks until all informers and watches have stopped. Call it after the cluster has ended.
func (s *Store) Wait() {
	// Taking the lock waits for any holder that is about to add a goroutine to s.running. Later holders see that s.ctx
	// has ended, and add none.
	s.mu.Lock()
	s.entries, s.watches = nil, nil
	s.mu.Unlock()
	s.running.Wait()
}

func (s *Store) lookup(kind Kind) *entry {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.entries[kind]
}

func (s *Store) all() []*entry {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.entries))
}

// entry returns a kind's informer, starting it if need be. It may not have synced.
func (s *Store) entry(ctx context.Context, kind Kind) (*entry, error) {
	e := s.lookup(kind)
	if e == nil {
		if _, err := s.cluster.API(ctx); err != nil {
			return nil, err
		}
		e = s.start(kind)
		if e == nil {
			return nil, s.api.Ended()
		}
	}
	select {
	case <-e.built:
		return e, e.err
	default:
	}
	limited, cancel := s.cluster.Clock().WithTimeout(ctx, cluster.Allow(ctx, task.Never))
	defer cancel()
	built := task.Pause(limited, task.Never, e.built)
	switch {
	case s.ctx.Err() != nil:
		return nil, s.api.Ended()
	case built:
		return e, e.err
	default:
		return nil, s.notSynced(ctx, kind)
	}
}

// start returns a kind's entry, starting it if need be. It returns nil if there is none and the cluster has ended.
func (s *Store) start(kind Kind) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries[kind] == nil && s.ctx.Err() == nil {
		e := &entry{store: s, kind: kind, built: make(chan struct{})}
		e.ctx, e.stop = context.WithCancel(s.ctx)
		s.entries[kind] = e
		s.running.Go(e.run)
	}
	return s.entries[kind]
}

func (s *Store) remove(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries[e.kind] == e {
		delete(s.entries, e.kind)
	}
	e.stop()
}

// synced returns a kind's informer once it is current enough for a read that begins now.
func (s *Store) synced(ctx context.Context, kind Kind) (*entry, error) {
	return s.serving(ctx, kind, s.needNow())
}

// serving returns a kind's informer once it is current enough for a read that needs n.
func (s *Store) serving(ctx context.Context, kind Kind, n *need) (*entry, error) {
	var limited context.Context
	for {
		e, err := s.entry(ctx, kind)
		if err != nil {
			return nil, err
		}
		if ok, err := e.readable(n); ok || err != nil {
			return e, err
		}
		if limited == nil {
			var cancel context.CancelFunc
			limited, cancel = s.cluster.Clock().WithTimeout(ctx, cluster.Allow(ctx, s.options.APITimeout))
			defer cancel()
			defer s.cluster.Awaited()()
		}
		fed, stepped := e.changed.Next(), s.cluster.Snapshot().Outdated()
		if ok, err := e.readable(n); ok || err != nil {
			return e, err
		}
		select {
		case <-fed:
		case <-stepped:
		case <-e.ctx.Done():
			if s.ctx.Err() != nil {
				return nil, s.api.Ended()
			}
		case <-limited.Done():
			return nil, s.notSynced(ctx, kind)
		}
	}
}

// notSynced returns the error for a reader that has stopped waiting before the informer was ready.
func (s *Store) notSynced(ctx context.Context, kind Kind) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	failure := s.api.Scope.Errorf(remoteerr.CacheNotSynced, "the cache of %s is still catching up: %w", kind.Kind, context.DeadlineExceeded)
	if s.cluster.Snapshot().APILink() == nil {
		failure = s.api.Scope.Errorf(remoteerr.Timeout, "the cache of %s is waiting for a connection: %w", kind.Kind, context.DeadlineExceeded)
	}
	return failure
}
