package kcpadapter

import (
	"errors"
	"fmt"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/apicache"
)

// Cluster returns one of a pool's clusters as controller-runtime's own type, for
// code that is written for that. It does no I/O. Its client and cache are those of
// [etcdpool.Pool.Client], its API reader that of [etcdpool.Pool.LiveClient], and its
// configuration that of [etcdpool.Pool.StableConfig]. Like them it works until the
// cluster is forgotten.
//
// Add it to a manager, or call its Start, so that its handlers and event recorders
// end with that. Everything works before Start too.
//
// Indexes, informers and handlers can be added in an outage, and take effect after it.
// A read waits for a whole list, or fails.
//
// An informer, a handler or the cache has synced only after a whole list. So a controller with a
// source.Kind on this cache does not start while the cluster is down, and after its
// CacheSyncTimeout the manager stops with an error. [NewWatcher] holds up no controller.
func Cluster(pool *etcdpool.Pool, key types.NamespacedName) cluster.Cluster {
	config := pool.StableConfig(key)
	parts := apicache.PartsOf(config)
	durable := apicache.NewDurable(parts.Cache)
	inner, innerErr := cluster.New(config, func(o *cluster.Options) {
		o.Scheme = parts.Scheme
		o.MapperProvider = func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return parts.Mapper, nil }
		o.NewCache = func(*rest.Config, cache.Options) (cache.Cache, error) { return durable, nil }
		o.NewClient = func(*rest.Config, client.Options) (client.Client, error) {
			shared, err := parts.Client()
			return durable.Client(shared), err
		}
	})
	reader, readerErr := parts.LiveClient()
	if err := errors.Join(innerErr, readerErr); err != nil {
		// They fail only for a malformed configuration, and this one is the pool's own.
		panic(fmt.Errorf("kcpadapter: building the cluster %s: %w", key, err))
	}
	return &pooledCluster{Cluster: inner, reader: reader}
}

// pooledCluster embeds controller-runtime's for its event recorders, whose methods
// differ between v0.24 and v0.25.
type pooledCluster struct {
	cluster.Cluster
	reader client.Reader
}

func (c *pooledCluster) GetAPIReader() client.Reader { return c.reader }
