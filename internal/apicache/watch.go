package apicache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Watch is an event handler for one kind. The handler is attached to the kind's informer as soon as the cluster is up
// and serves the kind, and again to each informer that replaces the first.
type Watch struct {
	watchID
	handler   toolscache.ResourceEventHandler
	options   toolscache.HandlerOptions
	recipient *recipient
	// store is nil for the watch of a [Durable], which moves to the cluster's new Store after each eviction.
	store *Store

	ctx    context.Context
	stop   context.CancelFunc
	retry  chan struct{} // cuts short the backoff between two tries to attach the handler
	synced *allDone      // done when the handler has had its first list
}

type watchID struct {
	name string
	kind Kind
}

func newWatch(ctx context.Context, id watchID, handler toolscache.ResourceEventHandler, to *recipient) *Watch {
	w := &Watch{watchID: id, handler: handler, recipient: to, retry: make(chan struct{}, 1), synced: &allDone{name: id.name, done: make(chan struct{})}}
	w.ctx, w.stop = context.WithCancel(ctx)
	return w
}

// ErrWatchStopped is what WaitForSync returns for a watch that was stopped.
var ErrWatchStopped = errors.New("the watch was stopped")

// Watch adds a watch, or returns the existing watch with that name. It does not block. If an eviction has ended an
// earlier watch with that name, the handler also gets the deletions that were made since the eviction.
func (c *Cache) Watch(name string, object client.Object, handler toolscache.ResourceEventHandler) (*Watch, error) {
	s, kind, err := c.find(object)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch w := s.watches[name]; {
	case s.ctx.Err() != nil:
		return nil, s.api.Ended()
	case w != nil && w.kind != kind:
		return nil, fmt.Errorf("cluster %s has a watch named %q already, on another type (%s): choose another name", s.api.Scope.Cluster, name, w.kind.Kind)
	case w != nil:
		return w, nil
	}
	id := watchID{name, kind}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recipients[id] = cmp.Or(c.recipients[id], newRecipient())
	w := newWatch(s.ctx, id, handler, c.recipients[id])
	w.store, s.watches[name] = s, w
	context.AfterFunc(w.ctx, s.cluster.Hold())
	s.running.Go(func() { w.run(s) })
	return w, nil
}

// Forget ends each [Durable] on c. It also clears the record of which objects each handler has seen. c keeps that record
// so that a watch that is added again after an eviction can report the objects that were deleted in between.
func (c *Cache) Forget() {
	c.end()
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.recipients)
}

// run keeps the handler attached to a store's informer, until the watch or the store ends.
func (w *Watch) run(s *Store) {
	ctx, cancel := task.Until(w.ctx, s.ctx)
	defer cancel()
	for failures := 0; w.ctx.Err() == nil; {
		l := s.cluster.WaitForAPI(ctx)
		if l == nil {
			return
		}
		if err := w.attach(ctx, s); err == nil {
			failures = 0
		} else {
			failures++
			w.pause(ctx, s, s.options.Backoff(failures), l.LinkView)
		}
	}
}

// pause waits for d. It returns early if WaitForSync asks for a retry, or if the API server's link changes.
func (w *Watch) pause(ctx context.Context, s *Store, d time.Duration, was *state.LinkView) {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	for now := s.cluster.Snapshot(); now.API.Use == was.Use && now.API.State == was.State; now = s.cluster.Snapshot() {
		select {
		case <-now.Outdated():
		case <-w.retry:
			return
		case <-ctx.Done():
			return
		}
	}
}

// attach adds the handler to the kind's informer, and blocks until ctx ends or that informer is removed.
func (w *Watch) attach(ctx context.Context, s *Store) error {
	e, err := s.entry(ctx, w.kind)
	if meta.IsNoMatchError(err) { // The kind no longer exists, so the handler gets a delete for each of its objects.
		w.recipient.begin(w).listed()
	}
	if err != nil {
		return err
	}
	delivery := w.recipient.begin(w)
	registration, err := e.informer.AddEventHandlerWithOptions(delivery, w.options)
	if err != nil {
		return err
	}
	// RemoveEventHandler fails only for a registration that came from another informer.
	defer func() { _ = e.informer.RemoveEventHandler(registration) }()
	ctx, cancel := task.Until(ctx, e.ctx)
	defer cancel()
	if task.Pause(ctx, task.Never, registration.HasSyncedChecker().Done()) {
		delivery.listed()
		if !toolscache.IsDone(w.synced) {
			close(w.synced.done)
		}
	}
	<-ctx.Done()
	return nil
}

// HasSynced reports whether the handler has been given the whole first list, and the watch has not ended.
func (w *Watch) HasSynced() bool { return toolscache.IsDone(w.synced) && w.ctx.Err() == nil }

// HasSyncedChecker lets a Watch serve as a toolscache.ResourceEventHandlerRegistration.
func (w *Watch) HasSyncedChecker() toolscache.DoneChecker { return w.synced }

// WaitForSync waits until HasSynced is true. It has the same time limit as a cached read, and fails in the same cases.
func (w *Watch) WaitForSync(ctx context.Context) error {
	s := w.store
	ctx = s.options.Budget.Begin(ctx)
	handling, cancel := s.cluster.Clock().WithTimeout(ctx, s.options.APITimeout)
	defer cancel()
	if w.ctx.Err() == nil && !w.HasSynced() {
		if _, err := s.synced(ctx, w.kind); err != nil {
			return err
		}
		select {
		case w.retry <- struct{}{}:
		default:
		}
		select {
		case <-w.synced.done:
		case <-w.ctx.Done():
		case <-handling.Done():
		}
	}
	switch {
	case w.HasSynced():
		return nil
	case s.ctx.Err() != nil:
		return s.api.Ended()
	case w.ctx.Err() != nil:
		return ErrWatchStopped
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	default:
		return s.api.Scope.Errorf(remoteerr.CacheNotSynced, "the handler of the watch %q has not had the whole list yet: %w", w.name, context.DeadlineExceeded)
	}
}

// Stop ends the watch, and frees the name.
func (w *Watch) Stop() {
	w.stop()
	s := w.store
	s.mu.Lock()
	defer s.mu.Unlock()
	// If the Store has ended, as after an eviction, keep the recipient. The next watch with this name needs it to
	// report the objects that were deleted in between.
	if s.watches[w.name] == w && s.ctx.Err() == nil {
		delete(s.watches, w.name)
		s.cache.mu.Lock()
		defer s.cache.mu.Unlock()
		delete(s.cache.recipients, w.watchID)
	}
}

// Done returns a channel that is closed when the watch has ended.
func (w *Watch) Done() <-chan struct{} { return w.ctx.Done() }

// recipient remembers the objects that a watch's handlers have been given. It outlives informers, so that comparing it
// with the next informer's first list shows which objects were deleted in between.
type recipient struct {
	// mu is held while a handler runs, so that two informers never call it at once.
	mu         sync.Mutex
	deliveries int // the number of the latest delivery
	held       map[client.ObjectKey]client.Object
	// unlisted holds the objects from earlier informers that the current informer has not delivered yet.
	unlisted map[client.ObjectKey]client.Object
}

func newRecipient() *recipient { return &recipient{held: map[client.ObjectKey]client.Object{}} }

// delivery wraps a watch's handler for one informer. It drops all events once the watch has ended, or once a later
// delivery has begun.
type delivery struct {
	*Watch
	number int
	// newHandler is set if the handler has had no list before, and so gets an add for each object.
	newHandler bool
}

// begin returns the delivery for a watch's next informer.
func (r *recipient) begin(w *Watch) *delivery {
	r.mu.Lock()
	defer r.mu.Unlock()
	if w.ctx.Err() == nil { // If w has ended, a later watch with the same name may be using r already.
		r.deliveries, r.unlisted = r.deliveries+1, maps.Clone(r.held)
	}
	return &delivery{Watch: w, number: r.deliveries, newHandler: !toolscache.IsDone(w.synced)}
}

// pass calls f under the recipient's lock, unless the watch has ended or a later delivery has begun.
func (d *delivery) pass(f func(r *recipient)) {
	d.recipient.mu.Lock()
	defer d.recipient.mu.Unlock()
	if d.recipient.deliveries == d.number && d.ctx.Err() == nil {
		f(d.recipient)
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

// listed is called after the informer's first list. It gives the handler a delete for each object that the handler got
// from an earlier informer, and that the list lacked.
func (d *delivery) listed() {
	d.pass(func(r *recipient) {
		for key, object := range r.unlisted {
			delete(r.held, key)
			d.handler.OnDelete(object)
		}
		r.unlisted = nil
	})
}
