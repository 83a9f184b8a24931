package apicache

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Cache is the cache.Cache that callers hold. It looks up the cluster's current Store on each call, so it keeps working
// after an idle cluster has been evicted and its Store closed.
type Cache struct {
	options *Options
	resolve func() (*Store, error)
	// life ends when the cluster is forgotten.
	life context.Context
	end  context.CancelFunc

	mu         sync.Mutex
	indexes    []Index // added by addIndex
	recipients map[watchID]*recipient
}

var _ cache.Cache = (*Cache)(nil)

// New returns a cache on the stores that resolve finds.
func New(options *Options, resolve func() (*Store, error)) *Cache {
	life, end := context.WithCancel(context.Background())
	return &Cache{options: options, resolve: resolve, life: life, end: end, recipients: map[watchID]*recipient{}}
}

func (c *Cache) allIndexes() []Index {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Concat(c.options.Indexes, c.indexes)
}

func (c *Cache) find(object runtime.Object) (*Store, Kind, error) {
	kind, err := c.options.KindOf(object)
	if err != nil {
		return nil, kind, err
	}
	s, err := c.resolve()
	return s, kind, err
}

// read waits until the kind's informer is current, and then calls the given function on it. If the informer's proof is
// withdrawn during that call, the result may be inconsistent, so read starts again.
func (c *Cache) read(ctx context.Context, into runtime.Object, read func(client.Reader) error) error {
	s, kind, err := c.find(into)
	if err != nil {
		return err
	}
	ctx = s.options.Budget.Begin(ctx)
	for n := s.needNow(); ; {
		e, err := s.serving(ctx, kind, n)
		if err != nil {
			return err
		}
		withdrawals := e.withdrawals.Load()
		if ok, _ := e.readable(n); !ok {
			continue
		}
		err = read(e.cache)
		if e.withdrawals.Load() == withdrawals {
			return err
		}
	}
}

// Get implements client.Reader.
func (c *Cache) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	return c.read(ctx, object, func(r client.Reader) error { return r.Get(ctx, key, object, options...) })
}

// List implements client.Reader.
func (c *Cache) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return c.read(ctx, list, func(r client.Reader) error { return r.List(ctx, list, options...) })
}

// GetInformer implements cache.Informers.
func (c *Cache) GetInformer(ctx context.Context, object client.Object, options ...cache.InformerGetOption) (cache.Informer, error) {
	s, kind, err := c.find(object)
	if err != nil {
		return nil, err
	}
	get := s.entry
	if blocks(options) {
		get = s.synced
	}
	e, err := get(s.options.Budget.Begin(ctx), kind)
	if err != nil {
		return nil, err
	}
	e.lend()
	return e.informer, nil
}

// blocks reports whether the options ask GetInformer to wait until the informer has synced, which is the default.
func blocks(options []cache.InformerGetOption) bool {
	var chosen cache.InformerGetOptions
	for _, option := range options {
		option(&chosen)
	}
	return chosen.BlockUntilSynced == nil || *chosen.BlockUntilSynced
}

// GetInformerForKind implements cache.Informers.
func (c *Cache) GetInformerForKind(ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption) (cache.Informer, error) {
	object, err := c.options.empty(Kind{GroupVersionKind: gvk})
	if err != nil {
		return nil, err
	}
	return c.GetInformer(ctx, object, options...)
}

// RemoveInformer implements cache.Informers.
func (c *Cache) RemoveInformer(_ context.Context, object client.Object) error {
	s, kind, err := c.find(object)
	if err != nil {
		return err
	}
	if e := s.lookup(kind); e != nil {
		s.remove(e)
	}
	return nil
}

// IndexField implements client.FieldIndexer. It starts no informer.
func (c *Cache) IndexField(ctx context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	kind, err := c.options.KindOf(object)
	if err != nil {
		return err
	}
	return c.addIndex(ctx, Index{Kind: kind, Field: field, Extract: extract})
}

type indexTakenError struct{ Index }

func (e indexTakenError) Error() string {
	return fmt.Sprintf("%s has an index %q already", e.Kind.Kind, e.Field)
}

// addIndex adds an index to the kind's running informer, if there is one, and to the kind's future informers.
func (c *Cache) addIndex(ctx context.Context, index Index) error {
	if err := c.options.CheckIndex(index); err != nil {
		return err
	}
	s, err := c.resolve()
	if err != nil {
		return err
	}
	// entry.build copies the indexes under the store's lock, and sets hasIndexes. So either it has yet to copy them and
	// will get this index too, or hasIndexes shows that it has missed this index, which is then added below.
	s.mu.RLock()
	c.mu.Lock()
	same := func(other Index) bool {
		return other.Kind == index.Kind && other.Field == index.Field && (other.Raw == nil) == (index.Raw == nil)
	}
	taken := slices.ContainsFunc(c.options.Indexes, same) || slices.ContainsFunc(c.indexes, same)
	if !taken {
		c.indexes = append(c.indexes, index)
	}
	e := s.entries[index.Kind]
	missed := e != nil && e.hasIndexes
	c.mu.Unlock()
	s.mu.RUnlock()

	if taken {
		return indexTakenError{index}
	}
	if !missed {
		return nil
	}
	<-e.built
	if e.err != nil {
		return nil //nolint:nilerr // The next informer gets the index.
	}
	return e.addIndex(ctx, index)
}

// Start only waits for ctx or the cluster to end: the pool runs the informers.
func (c *Cache) Start(ctx context.Context) error {
	s, err := c.resolve()
	if err != nil {
		return err
	}
	task.Pause(ctx, task.Never, s.ctx.Done())
	return nil
}

// WaitForCacheSync waits until each informer that has been started holds its first list, or is known to be unable to
// get that list. It keeps waiting through an outage, for as long as ctx allows.
func (c *Cache) WaitForCacheSync(ctx context.Context) bool {
	s, err := c.resolve()
	if err != nil {
		return false
	}
	for _, e := range s.all() {
		for {
			before := s.cluster.Snapshot()
			_, err := s.synced(ctx, e.kind)
			failure, unreachable := remoteerr.Find(err)
			if ctx.Err() != nil || s.ctx.Err() != nil {
				return false
			}
			if !unreachable {
				break
			}
			task.Pause(ctx, failure.RetryAfter, before.Outdated())
		}
	}
	return s.ctx.Err() == nil
}
