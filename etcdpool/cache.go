package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// CacheOptions shape the informers behind [Pool.Client], in every cluster. The pool's own watch on etcd's pods uses
// MaxStaleness too, and none of the other options.
type CacheOptions struct {
	// Uncached lists the kinds that Client reads from the server. Secrets and
	// ConfigMaps are always among them, unless ByObject names them.
	Uncached []client.Object
	// ByObject gives a kind its selectors, namespaces and transform.
	ByObject map[client.Object]cache.ByObject
	// DefaultTransform is the transform for the kinds that have no transform in ByObject.
	DefaultTransform toolscache.TransformFunc
	// Indexes are the field indexes. Only cached kinds can have them.
	Indexes []Index
	// SyncPeriod is how often handlers are given every object again. Default:
	// controller-runtime's, about 10 h.
	SyncPeriod time.Duration
	// ListTimeout bounds each request of an informer's list. A reader waits for the list only for APITimeout, and the
	// list goes on after the reader has given up. Default: 5 min.
	ListTimeout time.Duration
	// MaxStaleness bounds how old a cached read can be: a successful read sees every write that was acknowledged more
	// than MaxStaleness before the read began. Each of an informer's watches lasts 5 s less than this bound and costs
	// two requests, so a longer bound saves requests. With less than 8 s, reads sometimes wait for a second or two.
	// Default: twice ProbeInterval (counted as at least 1 s) plus ProbeTimeout, which makes 25 s.
	MaxStaleness time.Duration
	// ReadOwnWrites makes a cached read wait until it sees every write to its kind that any client of this pool had
	// finished before the read began. The wait is usually brief. After a delete, or a write to an object that the
	// kind's selector leaves out, it can take two seconds.
	//
	// What the cluster does as a result of a write, such as deleting an owner's dependants, is not waited for.
	ReadOwnWrites bool
}

// Index lets cached lists of Object's kind select by Field.
type Index struct {
	Object  client.Object
	Field   string
	Extract client.IndexerFunc
}

// caching is CacheOptions, validated and indexed by kind.
type caching struct {
	apicache.Options
	uncached []client.Object
}

func newCaching(o *Options) (*caching, error) {
	c := &caching{Options: apicache.Options{
		Scheme: o.Scheme, ListTimeout: o.Cache.ListTimeout, APITimeout: o.APITimeout, MaxStaleness: o.Cache.MaxStaleness,
		Uncached: map[schema.GroupVersionKind]bool{},
		Defaults: cache.ByObject{Transform: o.Cache.DefaultTransform}, ByKind: map[schema.GroupVersionKind]cache.ByObject{},
	}}
	if o.Cache.SyncPeriod > 0 {
		c.Defaults.SyncPeriod = &o.Cache.SyncPeriod
	}
	for object, by := range o.Cache.ByObject {
		kind, err := c.KindOf(object)
		if _, twice := c.ByKind[kind.GroupVersionKind]; err == nil && twice {
			err = fmt.Errorf("%s is listed twice", kind.Kind)
		}
		if err != nil {
			return nil, fmt.Errorf("Options.Cache.ByObject: %w", err)
		}
		c.ByKind[kind.GroupVersionKind] = by
	}
	for _, object := range o.Cache.Uncached {
		kind, err := c.KindOf(object)
		if err != nil {
			return nil, fmt.Errorf("Options.Cache.Uncached: %w", err)
		}
		c.uncached, c.Uncached[kind.GroupVersionKind] = append(c.uncached, object), true
	}
	for _, name := range []string{"Secret", "ConfigMap"} {
		kind := schema.GroupVersionKind{Version: "v1", Kind: name}
		if _, named := c.ByKind[kind]; !named {
			object := &unstructured.Unstructured{} // Unstructured, so that this works even if the scheme lacks the kind.
			object.SetGroupVersionKind(kind)
			c.uncached, c.Uncached[kind] = append(c.uncached, object), true
		}
	}
	for _, index := range o.Cache.Indexes {
		if err := c.addIndex(index); err != nil {
			return nil, fmt.Errorf("Options.Cache.Indexes: %q: %w", index.Field, err)
		}
	}
	return c, nil
}

func (c *caching) addIndex(index Index) error {
	kind, err := c.KindOf(index.Object)
	if err != nil {
		return err
	}
	if index.Field == "" || index.Extract == nil {
		return errors.New("an index needs both a Field and an Extract function")
	}
	for _, other := range c.Indexes {
		if other.Kind == kind && other.Field == index.Field {
			return errors.New("it is listed twice")
		}
	}
	added := apicache.Index{Kind: kind, Field: index.Field, Extract: index.Extract}
	c.Indexes = append(c.Indexes, added)
	return c.CheckIndex(added)
}

// Client returns a client that reads from informers and writes to the server.
// An informer starts on the first read of its kind.
//
// A read waits until the informer holds the whole list, and fails with the
// reason CacheNotSynced if that takes longer than APITimeout. While the cluster
// is down it fails, instead of serving old data. It lags behind the server by
// [CacheOptions.MaxStaleness] at most, and after an outage it waits for what was missed.
//
// A read that RBAC forbids gives the server's Forbidden. A kind that cannot be watched is served from lists. If a CRD
// is deleted, reads of its kind give a NoKindMatchError until it returns. If it returns with another scope, an
// informer from GetInformer stops, and a [Watch] goes on.
func (p *Pool) Client(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	h, err := p.connected(ctx, key)
	if err != nil {
		return nil, err
	}
	return h.client()
}

// Cache returns the informers behind [Pool.Client]. The pool runs them, and they
// last through outages and rotations, so a handler is added once. Getting an
// informer keeps the cluster from being evicted as idle.
func (p *Pool) Cache(ctx context.Context, key types.NamespacedName) (cache.Cache, error) {
	h, err := p.connected(ctx, key)
	if err != nil {
		return nil, err
	}
	return h.cache, nil
}

// Watch is a handler on one kind of object in one cluster. It lasts through
// outages and rotations, until it is stopped, the cluster is forgotten, or its
// Secrets have been gone for the IdleTimeout. Where the informer has to list
// again, as after a restore, the handler gets the events that lead from the old
// state to the new.
//
// A deletion that only a new list reveals comes as an ordinary delete, with the object as it was last seen. If a
// restore has given an object's version to other content, the handler gets two updates: the first has the new content
// and the version 1, and the second the real version.
type Watch struct{ inner *apicache.Watch }

// Watch gives handler the events of object's kind, beginning with an add for each existing object. If the cluster
// already has a watch with that name, Watch returns the existing watch and ignores handler, so a reconciler can call
// Watch on every pass.
//
// It does not block, and works while the cluster is down or does not serve the
// kind yet. Controllers use kcpadapter.NewWatcher, which is built on it.
func (p *Pool) Watch(key types.NamespacedName, name string, object client.Object, handler toolscache.ResourceEventHandler) (*Watch, error) {
	if name == "" || handler == nil {
		return nil, errors.New("etcdpool: a watch needs a name and a handler")
	}
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	inner, err := a.handle.cache.Watch(name, object, handler)
	if err != nil {
		return nil, err
	}
	return &Watch{inner}, nil
}

// HasSynced reports whether the handler has finished with every object of the first list. An informer's own HasSynced
// becomes true earlier, without waiting for handlers.
func (w *Watch) HasSynced() bool { return w.inner.HasSynced() }

// WaitForSync waits until HasSynced. It gives up as a read from [Pool.Client]
// does, with the same errors.
func (w *Watch) WaitForSync(ctx context.Context) error { return w.inner.WaitForSync(ctx) }

// Stop ends the watch and frees its name. The handler may still get one event
// that was being delivered.
func (w *Watch) Stop() { w.inner.Stop() }

// Done returns a channel that is closed when the watch has ended, for whatever reason. Call [Pool.Watch] again to begin
// another watch. If an eviction ended this watch, the next watch with the same name also gets the deletions that were
// made in between.
func (w *Watch) Done() <-chan struct{} { return w.inner.Done() }
