package capi

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// watchKey names one Watcher on one cluster.
type watchKey struct {
	// shared is the pool's cache for the cluster, and identifies the cluster here. A cluster that is forgotten and used
	// again gets a new cache, so its watchers get new keys and are started again.
	shared cache.Cache
	name   string
}

// Watch starts watcher, unless the cluster already has a watcher of that name. Call it on every
// pass: a watch lasts through outages, rotations and evictions, and is started again after the
// pool has forgotten the cluster. Like the getters, Watch fails while the cluster is down.
func (c *ClusterCache) Watch(ctx context.Context, cluster client.ObjectKey, watcher clustercache.Watcher) error {
	if watcher == nil || watcher.Name() == "" {
		return errors.New("capi: Watch needs a watcher with a name")
	}
	shared, err := c.pool.Cache(ctx, cluster)
	if err == nil {
		err = c.starter(ctx, cluster, watchKey{shared, watcher.Name()}, watcher)()
	}
	if errors.Is(err, errForgotten) {
		return c.Watch(ctx, cluster, watcher)
	}
	if err != nil {
		return fmt.Errorf("starting the watch %q of %T: %w", watcher.Name(), watcher.Object(), mark(err))
	}
	return nil
}

var errForgotten = errors.New("the cluster was forgotten meanwhile")

// starter returns a function that starts a watcher once, and gives all callers the result.
func (c *ClusterCache) starter(ctx context.Context, cluster client.ObjectKey, key watchKey, watcher clustercache.Watcher) func() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watches[key] == nil {
		c.watches[key] = sync.OnceValue(func() error {
			err := c.start(ctx, cluster, key, watcher)
			if err != nil {
				c.drop(key)
			}
			return err
		})
	}
	return c.watches[key]
}

// start gives the watcher a cache whose handlers last as long as the cluster.
func (c *ClusterCache) start(ctx context.Context, cluster client.ObjectKey, key watchKey, watcher clustercache.Watcher) error {
	lasting := kcpadapter.Cluster(c.pool, cluster).GetCache()
	// Check that the cluster has not been forgotten since key was made. If it has, lasting belongs to the cluster that
	// the pool has started in its place, and Watch must try again with a new key.
	switch shared, err := c.pool.Cache(ctx, cluster); {
	case err != nil:
		return err
	case shared != key.shared:
		return errForgotten
	}
	if err := watcher.Watch(lasting); err != nil {
		return err
	}
	go func() {
		defer c.drop(key)
		// Wait until the cluster is forgotten or the pool is closed, and only then drop the key. Start blocks until the
		// cluster ends, and then returns nil. A further call blocks again if the cluster was only evicted, and
		// otherwise fails.
		for forgotten := false; !forgotten; {
			forgotten = key.shared.Start(context.WithoutCancel(ctx)) != nil
		}
	}()
	return nil
}

func (c *ClusterCache) drop(key watchKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.watches, key)
}
