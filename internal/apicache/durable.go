package apicache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/selection"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Durable is a [Cache] for code, such as a controller-runtime manager, that sets up its informers once and never tries
// again. So a Durable's informers, handlers and indexes last through outages and evictions. The informers that it gives
// out, and their handlers, end when its Start returns or the cluster is forgotten.
type Durable struct {
	*Cache
	ctx     context.Context
	stop    context.CancelFunc
	started atomic.Bool

	mu        sync.Mutex
	informers map[Kind]*durableInformer
	// filters has an entry for each index added through this Durable. The value is nil if the informer has taken the
	// index. If the name was already in use, the value is the index's function, which listFrom applies as a filter.
	filters map[indexName]client.IndexerFunc
}

// NewDurable returns a Durable on c's informers.
func NewDurable(c *Cache) *Durable {
	d := &Durable{Cache: c, informers: map[Kind]*durableInformer{}, filters: map[indexName]client.IndexerFunc{}}
	d.ctx, d.stop = context.WithCancel(context.Background())
	return d
}

// Start blocks until ctx ends or the cluster is forgotten, and then removes the handlers.
func (d *Durable) Start(ctx context.Context) error {
	d.started.Store(true)
	task.Pause(ctx, task.Never, d.life.Done())
	d.stop()
	return nil
}

// WaitForCacheSync waits, through outages too, until each informer that d has given out has had a whole list. A manager
// calls it before starting its controllers, when d has usually given out no informer yet.
func (d *Durable) WaitForCacheSync(ctx context.Context) bool {
	d.mu.Lock()
	informers := slices.Collect(maps.Values(d.informers))
	d.mu.Unlock()
	for _, i := range informers {
		select {
		case <-i.synced.done:
		case <-i.Done():
		case <-ctx.Done():
		}
		if !i.HasSynced() {
			return false
		}
	}
	return ctx.Err() == nil
}

// GetInformer implements cache.Informers. Once d has started, it waits for the first list, unless the cluster is down.
func (d *Durable) GetInformer(ctx context.Context, object client.Object, options ...cache.InformerGetOption) (cache.Informer, error) {
	kind, err := d.options.KindOf(object)
	if err != nil {
		return nil, err
	}
	listed := false
	if d.started.Load() && blocks(options) {
		if listed, err = d.awaitList(ctx, kind); err != nil {
			return nil, err
		}
	}
	i, err := d.informerOf(kind)
	if err != nil {
		return nil, err
	}
	if listed {
		select {
		case <-i.synced.done:
		case <-i.Done():
		case <-ctx.Done():
		case <-time.After(time.Second): // Do not hang if the cluster has gone down since awaitList returned.
		}
	}
	return i, nil
}

// awaitList waits for a kind's first list. It returns false, and no error, if the cluster is down or forgotten.
func (d *Durable) awaitList(ctx context.Context, kind Kind) (listed bool, _ error) {
	for {
		store, err := d.resolve()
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

func (d *Durable) informerOf(kind Kind) (*durableInformer, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if i := d.informers[kind]; i != nil {
		return i, nil
	}
	i, err := newDurableInformer(d.ctx, d.Cache, kind)
	if err != nil {
		return nil, err
	}
	d.informers[kind] = i
	return i, nil
}

// GetInformerForKind implements cache.Informers.
func (d *Durable) GetInformerForKind(ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption) (cache.Informer, error) {
	object, err := d.options.empty(Kind{GroupVersionKind: gvk})
	if err != nil {
		return nil, err
	}
	return d.GetInformer(ctx, object, options...)
}

// RemoveInformer implements cache.Informers. The handlers that were added through d end.
func (d *Durable) RemoveInformer(ctx context.Context, object client.Object) error {
	kind, err := d.options.KindOf(object)
	if err != nil {
		return err
	}
	d.mu.Lock()
	i := d.informers[kind]
	delete(d.informers, kind)
	d.mu.Unlock()
	if i != nil {
		i.stop() // This ends its handlers too.
	}
	return d.Cache.RemoveInformer(ctx, object)
}

// An informer cannot drop an index, so the first index of each name stays with the cluster. A later Durable for that
// cluster may ask for the same name, perhaps with a different function. Adding a further index each time would make
// indexes pile up. So the later Durable adds none, and uses its function to filter the results of its lists.

// indexName identifies an index by the kind and field that were passed to IndexField.
type indexName struct {
	kind  Kind
	field string
}

// IndexField implements client.FieldIndexer.
func (d *Durable) IndexField(ctx context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	kind, err := d.options.KindOf(object)
	if err != nil {
		return err
	}
	index, name := Index{Kind: kind, Field: field, Extract: extract}, indexName{kind, field}
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, own := d.filters[name]; own {
		return indexTakenError{index}
	}
	err = d.addIndex(ctx, index)
	if _, taken := errors.AsType[indexTakenError](err); taken {
		d.filters[name] = extract
		return nil
	}
	if err == nil {
		d.filters[name] = nil
	}
	return err
}

// List implements client.Reader.
func (d *Durable) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return d.listFrom(ctx, d.Cache, list, options)
}

// Client wraps the cluster's shared cached client, so that its lists can select by the indexes added through d.
func (d *Durable) Client(shared client.Client) client.Client { return durableClient{shared, d} }

type durableClient struct {
	client.Client
	durable *Durable
}

func (c durableClient) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return c.durable.listFrom(ctx, c.Client, list, options)
}

// listFrom lists from reader. If the field selector names an index that d applies as a filter, listFrom lists without
// that term, and then filters the result.
func (d *Durable) listFrom(ctx context.Context, reader client.Reader, list client.ObjectList, options []client.ListOption) error {
	chosen := new(client.ListOptions).ApplyOptions(options)
	if chosen.FieldSelector == nil {
		return reader.List(ctx, list, options...)
	}
	kind, err := d.options.KindOf(list)
	if err != nil {
		return err
	}
	var filters []func(client.Object) bool
	var indexed []fields.Selector
	d.mu.Lock()
	for _, r := range chosen.FieldSelector.Requirements() {
		switch extract := d.filters[indexName{kind, r.Field}]; {
		case r.Operator == selection.NotEquals: // Pass it on, so that the reader reports the unsupported operator.
			indexed = append(indexed, fields.OneTermNotEqualSelector(r.Field, r.Value))
		case extract == nil:
			indexed = append(indexed, fields.OneTermEqualSelector(r.Field, r.Value))
		default:
			filters = append(filters, func(o client.Object) bool { return slices.Contains(extract(o), r.Value) })
		}
	}
	d.mu.Unlock()
	if len(filters) == 0 {
		return reader.List(ctx, list, options...)
	}

	// List the candidates without deep copies. keepMatches then copies only those that pass, and applies the limit.
	candidates := *chosen
	candidates.FieldSelector, candidates.Limit, candidates.UnsafeDisableDeepCopy = nil, 0, new(true)
	if len(indexed) > 0 {
		candidates.FieldSelector = fields.AndSelectors(indexed...)
	}
	if err := reader.List(ctx, list, &candidates); err != nil {
		return err
	}
	return keepMatches(list, kind, filters, chosen.Limit)
}

// keepMatches replaces a list's items with copies of those that pass all filters. A limit of 0 means no limit.
func keepMatches(list client.ObjectList, kind Kind, filters []func(client.Object) bool, limit int64) error {
	var matches []runtime.Object
	err := meta.EachListItem(list, func(item runtime.Object) error {
		object, _ := item.(client.Object) // An informer holds nothing else.
		fails := func(passes func(client.Object) bool) bool { return !passes(object) }
		if (limit <= 0 || int64(len(matches)) < limit) && !slices.ContainsFunc(filters, fails) {
			match := object.DeepCopyObject()
			match.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind)
			matches = append(matches, match)
		}
		return nil
	})
	return errors.Join(err, meta.SetList(list, matches))
}

// durableInformer is the cache.Informer that a Durable gives out. It stays valid when the kind's real informer is
// replaced, as after an eviction, because each of its handlers is a Watch that attaches to the new informer.
type durableInformer struct {
	// Watch has a handler that does nothing. It keeps the informer running, and tells when the informer has synced.
	*Watch
	cache *Cache
}

func newDurableInformer(ctx context.Context, c *Cache, kind Kind) (*durableInformer, error) {
	i := &durableInformer{cache: c}
	var err error
	i.Watch, err = i.register(ctx, kind, toolscache.ResourceEventHandlerFuncs{}, toolscache.HandlerOptions{})
	return i, err
}

// register starts a watch that goes on after each eviction, until ctx ends or the cluster is forgotten.
func (i *durableInformer) register(ctx context.Context, kind Kind, handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (*Watch, error) {
	if ctx.Err() != nil {
		return nil, fmt.Errorf("the informer of %s has stopped", kind.Kind)
	}
	if _, err := i.cache.resolve(); err != nil && !remoteerr.IsNotOurs(err) {
		return nil, err
	}
	w := newWatch(ctx, watchID{"a handler on " + kind.Kind, kind}, handler, newRecipient())
	w.options = options
	go func() {
		defer w.stop()
		for w.ctx.Err() == nil {
			s, err := i.cache.resolve()
			if err != nil {
				return
			}
			release := s.cluster.Hold()
			w.run(s)
			release()
		}
	}()
	return w, nil
}

func (i *durableInformer) HasSynced() bool { return toolscache.IsDone(i.synced) }
func (i *durableInformer) IsStopped() bool { return i.ctx.Err() != nil }

func (i *durableInformer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (i *durableInformer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (i *durableInformer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	w, err := i.register(i.ctx, i.kind, handler, options)
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (i *durableInformer) RemoveEventHandler(registration toolscache.ResourceEventHandlerRegistration) error {
	w, ok := registration.(*Watch)
	if !ok {
		return fmt.Errorf("a %T is not a registration of this informer", registration)
	}
	w.stop()
	return nil
}

// AddIndexers ignores an index whose name is taken, so that the same set-up can run twice. Lists cannot use plain
// client-go indexes, so it does not matter which of the two functions is kept. But lists do use an index whose name
// begins with "field:", which is how controller-runtime names field indexes. A duplicate of such a name is an error.
func (i *durableInformer) AddIndexers(indexers toolscache.Indexers) (err error) {
	for name, function := range indexers {
		failure := i.cache.addIndex(i.ctx, Index{Kind: i.kind, Field: name, Raw: function})
		if _, taken := errors.AsType[indexTakenError](failure); !taken || strings.HasPrefix(name, "field:") {
			err = errors.Join(err, failure)
		}
	}
	return err
}
