package apicache

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Store holds the informers and watches on one Conn, until its context ends.
type Store struct {
	ctx     context.Context
	conn    *apiconn.Conn
	mapper  meta.RESTMapper
	options *Options
	indexes func() []Index
	running sync.WaitGroup

	mu      sync.RWMutex
	entries map[Kind]*entry
	watches map[string]*Watch
}

// NewStore returns the store behind c for as long as ctx, the Conn's context, lasts.
func (c *Cache) NewStore(ctx context.Context, conn *apiconn.Conn, mapper meta.RESTMapper) *Store {
	return &Store{
		ctx: ctx, conn: conn, mapper: mapper, options: c.options, indexes: c.allIndexes,
		entries: map[Kind]*entry{}, watches: map[string]*Watch{},
	}
}

// Busy reports whether a caller may be waiting for events.
func (s *Store) Busy() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, e := range s.entries {
		if e.lent.Load() {
			return true
		}
	}
	return len(s.watches) > 0
}

// Wait blocks until all informers have stopped. Call it after the context has ended.
func (s *Store) Wait() {
	s.mu.Lock()
	watches := slices.Collect(maps.Values(s.watches))
	s.mu.Unlock()
	for _, w := range watches {
		w.loop.Wait()
	}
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
		if _, err := s.conn.Ready(ctx); err != nil {
			return nil, err
		}
		if e = s.start(kind); e == nil {
			return nil, s.conn.Ended(s.ctx)
		}
	}
	select {
	case <-e.built:
		return e, e.err
	default:
	}
	select {
	case <-e.built:
		return e, e.err
	case <-ctx.Done():
		return nil, s.notSynced(ctx, kind)
	}
}

func (s *Store) start(kind Kind) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries[kind] == nil && s.ctx.Err() == nil {
		e := &entry{store: s, kind: kind, built: make(chan struct{})}
		e.ctx, e.stop = context.WithCancel(s.ctx)
		s.entries[kind] = e
		indexes := s.indexes()
		s.running.Go(func() { e.run(indexes) })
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

// synced returns a kind's informer once it may be read.
func (s *Store) synced(ctx context.Context, kind Kind) (*entry, error) {
	var limit <-chan time.Time
	for {
		e, err := s.entry(ctx, kind)
		if err != nil {
			return nil, err
		}
		if ok, err := e.readable(); ok || err != nil {
			return e, err
		}
		if limit == nil {
			limit = time.After(s.options.ReadTimeout)
		}
		fed, reconnected := e.changed.Next(), s.conn.Changed()
		if ok, err := e.readable(); ok || err != nil {
			return e, err
		}
		select {
		case <-fed:
		case <-reconnected:
		case <-e.ctx.Done():
			if s.ctx.Err() != nil {
				return nil, s.conn.Ended(s.ctx)
			}
		case <-ctx.Done():
			return nil, s.notSynced(ctx, kind)
		case <-limit:
			return nil, s.notSynced(ctx, kind)
		}
	}
}

// notSynced is the error for a wait that is over while a list is not.
func (s *Store) notSynced(ctx context.Context, kind Kind) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	failure := s.conn.Errorf(remoteerr.CacheNotSynced, "the list of %s is still arriving: %w", kind.Kind, context.DeadlineExceeded)
	if s.conn.Held() == nil {
		failure = s.conn.Errorf(remoteerr.Timeout, "the cache of %s is waiting for a connection: %w", kind.Kind, context.DeadlineExceeded)
	}
	failure.RetryAfter = time.Second
	return failure
}
