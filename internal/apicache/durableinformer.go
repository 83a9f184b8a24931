package apicache

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// durableInformer stands for whichever informer a kind has, now or later.
type durableInformer struct {
	// durableHandler has a handler that does nothing. It keeps the informer running, and says
	// when that has synced.
	*durableHandler
	cache *Cache
	kind  Kind

	mu       sync.Mutex
	handlers map[*durableHandler]bool
}

func newDurableInformer(ctx context.Context, c *Cache, kind Kind) (*durableInformer, error) {
	i := &durableInformer{cache: c, kind: kind, handlers: map[*durableHandler]bool{}}
	var err error
	i.durableHandler, err = i.register(ctx, toolscache.ResourceEventHandlerFuncs{}, toolscache.HandlerOptions{})
	return i, err
}

func (i *durableInformer) IsStopped() bool {
	select {
	case <-i.ended:
		return true
	default:
		return i.ctx.Err() != nil
	}
}

// end returns when no watch is left that could start the informer again.
func (i *durableInformer) end() {
	i.durableHandler.end()
	i.mu.Lock()
	defer i.mu.Unlock()
	for o := range i.handlers {
		o.end()
	}
}

func (i *durableInformer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (i *durableInformer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (i *durableInformer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	o, err := i.register(i.ctx, handler, options)
	if err != nil {
		return nil, err
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	i.handlers[o] = true
	return o, nil
}

func (i *durableInformer) RemoveEventHandler(registration toolscache.ResourceEventHandlerRegistration) error {
	o, ok := registration.(*durableHandler)
	if !ok {
		return fmt.Errorf("a %T is not a registration of this informer", registration)
	}
	o.end()
	i.mu.Lock()
	defer i.mu.Unlock()
	delete(i.handlers, o)
	return nil
}

// AddIndexers lets the same set-up run again. No list can go by such an index, unless its name
// is one that controller-runtime gives to a field's, so it does not matter whose function runs.
func (i *durableInformer) AddIndexers(indexers toolscache.Indexers) (err error) {
	for name, function := range indexers {
		failure := i.cache.addIndex(i.ctx, Index{Kind: i.kind, Field: name, Raw: function})
		if _, taken := errors.AsType[indexTakenError](failure); !taken || strings.HasPrefix(name, "field:") {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// A durableHandler registers itself again after its cluster is evicted.
type durableHandler struct {
	ctx    context.Context
	cancel context.CancelFunc
	ended  chan struct{} // closed when it has no watch any more
	synced *allDone
}

// durableHandlers numbers the durableHandlers, for the names of their watches.
var durableHandlers atomic.Uint64

func (i *durableInformer) register(ctx context.Context, handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (*durableHandler, error) {
	if ctx.Err() != nil {
		return nil, fmt.Errorf("the informer of %s has stopped", i.kind.Kind)
	}
	name := fmt.Sprintf("handler#%d", durableHandlers.Add(1))
	sub := subscription{watchID: watchID{name, i.kind}, handler: handler, options: options, recipient: newRecipient()}
	// It returns no watch, and no error, if the cluster has been forgotten.
	watch := func() (*Watch, error) {
		for {
			w, err := i.cache.watch(sub)
			if remoteerr.IsNotOurs(err) {
				return nil, nil
			}
			if evicted := errors.Is(err, remoteerr.ErrConnection); !evicted {
				return w, err
			}
		}
	}
	w, err := watch()
	if err != nil {
		return nil, err
	}
	o := &durableHandler{ended: make(chan struct{}), synced: &allDone{name: i.kind.Kind + " " + name, done: make(chan struct{})}}
	o.ctx, o.cancel = context.WithCancel(ctx)
	go func() {
		defer close(o.ended)
		for ; w != nil; w, _ = watch() { // Only the first can fail.
			if !o.HasSynced() && awaitSync(o.ctx, w) {
				close(o.synced.done)
			}
			task.Pause(o.ctx, task.Never, w.Done())
			w.Stop()
			if o.ctx.Err() != nil {
				return
			}
		}
	}()
	return o, nil
}

// awaitSync reports false if ctx or the watch has ended first.
func awaitSync(ctx context.Context, w *Watch) bool {
	ctx, cancel := task.Until(ctx, w.ctx)
	defer cancel()
	c := w.store.cluster
	for failures := 1; ; failures++ {
		err := w.WaitForSync(ctx)
		failure, unreachable := remoteerr.Find(err)
		switch {
		case ctx.Err() != nil:
			return false
		case unreachable && failure.Reason == remoteerr.CacheNotSynced:
		case err == nil:
			return true
		default:
			task.Pause(ctx, w.store.options.Backoff(failures), c.Snapshot().Outdated())
		}
	}
}

func (o *durableHandler) end() {
	o.cancel()
	<-o.ended
}

func (o *durableHandler) HasSynced() bool                          { return toolscache.IsDone(o.synced) }
func (o *durableHandler) HasSyncedChecker() toolscache.DoneChecker { return o.synced }
