package apicache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Watch is a named handler on one kind. It is attached to the informer as
// soon as there can be one: when the cluster is up and serves the kind.
type Watch struct {
	subscription
	store   *Store
	ctx     context.Context
	stop    context.CancelCauseFunc
	retry   chan struct{} // cuts short the backoff of attach
	changed task.Signal

	attached atomic.Pointer[attachment]
}

// subscription is what a watch is made from.
type subscription struct {
	watchID
	handler toolscache.ResourceEventHandler
	options toolscache.HandlerOptions
	// newHandler is set until the handler has been attached to an informer.
	newHandler bool
	recipient  *recipient
}

type watchID struct {
	name string
	kind Kind
}

type attachment struct {
	entry        *entry
	registration toolscache.ResourceEventHandlerRegistration
	// synced is closed when the handler has had the first list, and the deletions that it shows.
	synced <-chan struct{}
}

// ErrWatchStopped ends the waits on a watch that was stopped.
var ErrWatchStopped = errors.New("the watch was stopped")

// Watch adds a watch, or returns the one that has the name. It does not block. If an eviction
// has ended a watch of that name, the handler also gets the deletions made since.
func (c *Cache) Watch(name string, object client.Object, handler toolscache.ResourceEventHandler) (*Watch, error) {
	kind, err := c.options.KindOf(object)
	if err != nil {
		return nil, err
	}
	return c.watch(subscription{watchID: watchID{name, kind}, handler: handler, newHandler: true})
}

// recipientOf returns the recipient that lasts until a watch is stopped or the cluster is forgotten.
func (c *Cache) recipientOf(id watchID) *recipient {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.recipients[id] == nil {
		c.recipients[id] = newRecipient()
	}
	return c.recipients[id]
}

// Forget drops what c has kept for the watches that come after an eviction.
func (c *Cache) Forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.recipients)
}

func (c *Cache) watch(sub subscription) (*Watch, error) {
	name, kind := sub.name, sub.kind
	s, err := c.resolve()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, s.api.Ended()
	}
	if w := s.watches[name]; w != nil {
		if w.kind != kind {
			return nil, fmt.Errorf("cluster %s has a watch named %q already, on another type (%s): choose another name", s.api.Scope.Cluster, name, w.kind.Kind)
		}
		return w, nil
	}
	if sub.recipient == nil {
		sub.recipient = c.recipientOf(sub.watchID)
	}
	w := &Watch{subscription: sub, store: s, retry: make(chan struct{}, 1)}
	w.ctx, w.stop = context.WithCancelCause(s.ctx)
	context.AfterFunc(w.ctx, s.cluster.Hold())
	s.watches[name] = w
	s.running.Go(w.attach)
	return w, nil
}

// attach adds the handler to the informer, and tries until that has worked.
func (w *Watch) attach() {
	c := w.store.cluster
	for failures := 1; w.ctx.Err() == nil; failures++ {
		l := c.WaitForAPI(w.ctx)
		if l == nil {
			return
		}
		if err := w.tryAttach(); err == nil {
			return
		}
		w.pause(w.store.options.Backoff(failures), l.LinkView)
	}
}

// pause ends early if WaitForSync asks, or the API server's link is no longer as it was.
func (w *Watch) pause(d time.Duration, was *state.LinkView) {
	ctx, cancel := context.WithTimeout(w.ctx, d)
	defer cancel()
	for s := w.store.cluster.Snapshot(); s.API.Use == was.Use && s.API.State == was.State; s = w.store.cluster.Snapshot() {
		select {
		case <-s.Outdated():
		case <-w.retry:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (w *Watch) tryAttach() error {
	s := w.store
	e, err := s.entry(w.ctx, w.kind)
	if meta.IsNoMatchError(err) { // Whatever the handler holds has gone with its kind.
		delivery, _ := w.recipient.begin(w.handler, w.newHandler)
		delivery.listed()
	}
	if err != nil {
		return err
	}
	delivery, resumes := w.recipient.begin(w.handler, w.newHandler)
	registration, err := e.informer.AddEventHandlerWithOptions(delivery, w.options)
	if err != nil {
		return err
	}
	w.newHandler = false
	a := &attachment{entry: e, registration: registration, synced: registration.HasSyncedChecker().Done()}

	both, cancel := task.Until(w.ctx, e.ctx)
	if resumes {
		listed, synced := a.synced, make(chan struct{})
		a.synced = synced
		s.running.Go(func() {
			if task.Pause(both, task.Never, listed) {
				delivery.listed()
				close(synced)
			}
		})
	}
	w.attached.Store(a)
	w.changed.Broadcast()
	s.running.Add(1)
	context.AfterFunc(both, func() {
		defer s.running.Done()
		cancel()
		_ = e.informer.RemoveEventHandler(registration) // It is this informer's.
		w.attached.Store(nil)
		w.attach() // The watch goes on if it was the informer that was removed.
	})
	return nil
}

// HasSynced reports whether the handler has been given the whole first list.
func (w *Watch) HasSynced() bool {
	a := w.attached.Load()
	if a == nil || w.ctx.Err() != nil {
		return false
	}
	select {
	case <-a.synced:
		return true
	default:
		return false
	}
}

// WaitForSync waits until HasSynced. It gives up as a cached read would.
func (w *Watch) WaitForSync(ctx context.Context) error {
	s := w.store
	ctx = s.options.Budget.Begin(ctx)
	limit := time.After(s.options.APITimeout)
	for !w.HasSynced() {
		if s.ctx.Err() != nil {
			return s.api.Ended()
		}
		if w.ctx.Err() != nil {
			return ErrWatchStopped
		}
		if _, err := s.synced(ctx, w.kind); err != nil {
			return err
		}
		progress := w.changed.Next()
		if a := w.attached.Load(); a != nil && a.entry.ctx.Err() == nil {
			progress = a.synced
		} else {
			select {
			case w.retry <- struct{}{}:
			default:
			}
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
			return s.api.Scope.Errorf(remoteerr.CacheNotSynced, "the handler of the watch %q has not had the whole list yet: %w", w.name, context.DeadlineExceeded)
		}
	}
	return nil
}

// Stop removes the handler, and frees the name.
func (w *Watch) Stop() {
	s := w.store
	s.mu.Lock()
	if s.watches[w.name] == w && s.ctx.Err() == nil { // After an eviction, the next watch needs the recipient.
		delete(s.watches, w.name)
		s.cache.mu.Lock()
		delete(s.cache.recipients, w.watchID)
		s.cache.mu.Unlock()
	}
	w.stop(ErrWatchStopped)
	s.mu.Unlock()
	if a := w.attached.Load(); a != nil {
		_ = a.entry.informer.RemoveEventHandler(a.registration) // It is this informer's.
	}
}

// Done returns a channel that is closed when the watch has ended.
func (w *Watch) Done() <-chan struct{} { return w.ctx.Done() }

// recipient remembers what a watch's handlers have been given. It outlives informers, so
// the next informer's first list can show what was deleted in between.
type recipient struct {
	// mu is held while a handler runs, so that two informers never call it at once.
	mu      sync.Mutex
	current *delivery
	held    map[client.ObjectKey]client.Object
	// unlisted are the objects from earlier informers that the current one has not given yet.
	unlisted map[client.ObjectKey]client.Object
}

func newRecipient() *recipient { return &recipient{held: map[client.ObjectKey]client.Object{}} }

// delivery is the handler that one informer gets. It passes nothing on once there is a later one.
type delivery struct {
	to      *recipient
	handler toolscache.ResourceEventHandler
	// newHandler is set if the handler has had no list before, and so gets an add for each object.
	newHandler bool
}

// begin returns the delivery for the next informer, and whether any earlier one has left objects.
func (r *recipient) begin(handler toolscache.ResourceEventHandler, isNew bool) (_ *delivery, resumes bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current, r.unlisted = &delivery{to: r, handler: handler, newHandler: isNew}, maps.Clone(r.held)
	return r.current, len(r.held) > 0
}

func (d *delivery) pass(f func(r *recipient)) {
	d.to.mu.Lock()
	defer d.to.mu.Unlock()
	if d.to.current == d {
		f(d.to)
	}
}

func (d *delivery) OnAdd(added any, inFirstList bool) {
	d.pass(func(r *recipient) {
		object, _ := added.(client.Object) // The feed sends nothing else.
		key := client.ObjectKeyFromObject(object)
		before, held := r.held[key]
		r.held[key] = object
		delete(r.unlisted, key)
		switch {
		case held && before.GetUID() != object.GetUID():
			d.handler.OnDelete(before)
			d.handler.OnAdd(object, inFirstList)
		case held && !d.newHandler:
			d.handler.OnUpdate(before, object)
		default:
			d.handler.OnAdd(object, inFirstList)
		}
	})
}

func (d *delivery) OnUpdate(before, after any) {
	d.pass(func(r *recipient) {
		object, _ := after.(client.Object)
		r.held[client.ObjectKeyFromObject(object)] = object
		d.handler.OnUpdate(before, after)
	})
}

func (d *delivery) OnDelete(deleted any) {
	d.pass(func(r *recipient) {
		if object, ok := deleted.(client.Object); ok {
			delete(r.held, client.ObjectKeyFromObject(object))
		}
		d.handler.OnDelete(deleted)
	})
}

// listed deletes what the informer's first list has lacked.
func (d *delivery) listed() {
	d.pass(func(r *recipient) {
		for key, object := range r.unlisted {
			delete(r.held, key)
			d.handler.OnDelete(object)
		}
		r.unlisted = nil
	})
}
