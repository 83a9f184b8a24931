package apicache

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Watch is a named handler on one kind. Its loop attaches it to the informer as
// soon as there can be one: when the cluster is up and serves the kind.
type Watch struct {
	store   *Store
	name    string
	kind    Kind
	handler toolscache.ResourceEventHandler
	ctx     context.Context
	stop    context.CancelCauseFunc
	loop    *task.Loop
	changed task.Signal

	attached atomic.Pointer[attachment]
	failures int // the loop's own
}

type attachment struct {
	entry        *entry
	registration toolscache.ResourceEventHandlerRegistration
}

// ErrWatchStopped ends the waits on a watch that was stopped.
var ErrWatchStopped = errors.New("the watch was stopped")

// Watch adds a watch, or returns the one that has the name. It does not block.
func (c *Cache) Watch(name string, object client.Object, handler toolscache.ResourceEventHandler) (*Watch, error) {
	s, kind, err := c.find(object)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, s.conn.Ended(s.ctx)
	}
	if w := s.watches[name]; w != nil {
		if w.kind != kind {
			return nil, fmt.Errorf("cluster %s has a watch named %q already, on another type (%s): choose another name", s.conn.Cluster, name, w.kind.Kind)
		}
		return w, nil
	}
	w := &Watch{store: s, name: name, kind: kind, handler: handler}
	w.ctx, w.stop = context.WithCancelCause(s.ctx)
	w.loop = task.NewLoop(w.ctx, w.attach)
	w.loop.Within(0)
	s.watches[name] = w
	return w, nil
}

// Reconnected has the watches that wait for the cluster try again.
func (s *Store) Reconnected() {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, w := range s.watches {
		if w.attached.Load() == nil {
			w.loop.Within(0)
		}
	}
}

func (w *Watch) attach(ctx context.Context) time.Duration {
	if a := w.attached.Load(); a != nil && a.entry.ctx.Err() == nil {
		return task.Never
	}
	w.attached.Store(nil)
	e, err := w.store.entry(ctx, w.kind)
	var registration toolscache.ResourceEventHandlerRegistration
	if err == nil {
		registration, err = e.informer.AddEventHandler(w.handler)
	}
	if err != nil {
		w.failures++
		return w.store.conn.Backoff(w.failures)
	}
	w.failures = 0
	w.attached.Store(&attachment{entry: e, registration: registration})
	w.changed.Broadcast()

	both, cancel := task.Until(w.ctx, e.ctx)
	context.AfterFunc(both, func() {
		cancel()
		_ = e.informer.RemoveEventHandler(registration) // It is this informer's.
		w.loop.Within(0)                                // if it was the informer that was removed
	})
	return task.Never
}

// HasSynced reports whether the handler has been given the whole first list.
func (w *Watch) HasSynced() bool {
	a := w.attached.Load()
	return a != nil && w.ctx.Err() == nil && a.registration.HasSynced()
}

// WaitForSync waits until HasSynced. It gives up as a cached read would.
func (w *Watch) WaitForSync(ctx context.Context) error {
	s := w.store
	limit := time.After(s.options.ReadTimeout)
	for !w.HasSynced() {
		if s.ctx.Err() != nil {
			return s.conn.Ended(s.ctx)
		}
		if w.ctx.Err() != nil {
			return ErrWatchStopped
		}
		if _, err := s.synced(ctx, w.kind); err != nil {
			return err
		}
		progress := w.changed.Next()
		if a := w.attached.Load(); a != nil && a.entry.ctx.Err() == nil {
			progress = a.registration.HasSyncedChecker().Done()
		} else {
			w.loop.Within(0)
		}
		select {
		case <-progress:
			continue
		case <-w.ctx.Done():
			continue
		case <-ctx.Done():
		case <-limit:
		}
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		if !w.HasSynced() {
			return s.conn.Errorf(remoteerr.CacheNotSynced, "the handler of the watch %q has not had the whole list yet: %w", w.name, context.DeadlineExceeded)
		}
	}
	return nil
}

// Stop removes the handler, and frees the name.
func (w *Watch) Stop() {
	s := w.store
	s.mu.Lock()
	if s.watches[w.name] == w {
		delete(s.watches, w.name)
	}
	w.stop(ErrWatchStopped)
	s.mu.Unlock()
	w.loop.Within(0) // stops its timer
	if a := w.attached.Load(); a != nil {
		_ = a.entry.informer.RemoveEventHandler(a.registration) // It is this informer's.
	}
}

// Done returns a channel that is closed when the watch has ended.
func (w *Watch) Done() <-chan struct{} { return w.ctx.Done() }
