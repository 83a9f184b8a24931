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
)

// CacheOptions shape the informers behind [Pool.Client], in every cluster. They
// do not affect how the pool finds etcd's pods.
type CacheOptions struct {
	// Uncached lists the kinds that Client reads from the server. Secrets and
	// ConfigMaps are always among them, unless ByObject names them.
	Uncached []client.Object
	// ByObject gives a kind its selectors, namespaces and transform.
	ByObject map[client.Object]cache.ByObject
	// DefaultTransform serves the kinds that have none in ByObject.
	DefaultTransform toolscache.TransformFunc
	// Indexes are the field indexes.
	Indexes []Index
	// SyncPeriod is how often handlers are given every object again. Default:
	// controller-runtime's, about 10 h.
	SyncPeriod time.Duration
	// ListTimeout bounds each request of an informer's list. A reader waits for
	// the list only for APITimeout; the list goes on without it. Default: 5 min.
	ListTimeout time.Duration
}

// Index lets cached lists of Object's kind select by Field.
type Index struct {
	Object  client.Object
	Field   string
	Extract client.IndexerFunc
}

// caching is CacheOptions, checked and sorted by kind.
type caching struct {
	apicache.Options
	uncached []client.Object
}

func newCaching(o *Options) (*caching, error) {
	c := &caching{Options: apicache.Options{
		Scheme: o.Scheme, ListTimeout: o.Cache.ListTimeout,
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
	for _, index := range o.Cache.Indexes {
		if err := c.addIndex(index); err != nil {
			return nil, fmt.Errorf("Options.Cache.Indexes: %q: %w", index.Field, err)
		}
	}
	for _, object := range o.Cache.Uncached {
		if _, err := c.KindOf(object); err != nil {
			return nil, fmt.Errorf("Options.Cache.Uncached: %w", err)
		}
		c.uncached = append(c.uncached, object)
	}
	for _, name := range []string{"Secret", "ConfigMap"} {
		kind := schema.GroupVersionKind{Version: "v1", Kind: name}
		if _, named := c.ByKind[kind]; !named {
			object := &unstructured.Unstructured{} // The scheme need not know it.
			object.SetGroupVersionKind(kind)
			c.uncached = append(c.uncached, object)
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
	c.Indexes = append(c.Indexes, apicache.Index{Kind: kind, Field: index.Field, Extract: index.Extract})
	return nil
}

// Client returns a client that reads from informers and writes to the server.
// An informer starts on the first read of its kind.
//
// A read waits until the informer holds the whole list, and fails with the
// reason CacheNotSynced if that takes longer than APITimeout. While the cluster
// is down it fails, instead of serving old data. Like any cache it can lag
// behind the server. After an outage a read waits for the events that were missed.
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
