package kcpadapter

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Options configure [NewPool]. The zero value suits production.
type Options struct {
	// Pool configures the pool itself. Its Credentials default to a
	// [kubeconfig.Secrets], whose Reader defaults to the manager's API reader.
	// Its Scheme and Logger default to the manager's, and its Metrics to
	// controller-runtime's registry.
	Pool etcdpool.Options
	// Namespaces limits the watch on Secrets, for a manager that may not list
	// them everywhere. Secrets elsewhere are still read, but not watched.
	// Default: all namespaces.
	Namespaces []string

	// Owner is an empty object, typed, unstructured or metadata, of the kind
	// that stands for a cluster. A cluster's key is that of its owner.
	//
	// The leader connects to each ready owner's cluster without waiting for a call; other replicas connect on first
	// use. Every replica forgets a cluster when its owner is gone or has a new UID, and calls for a cluster with no
	// owner fail with the reason Closed. An owner that is being deleted is not gone yet, so its cluster stays usable.
	//
	// A change to an owner's spec or labels runs Pool.ProfileFor again, and a change to its status alone does not. The
	// exception is an Owner that is only metadata, of a kind with no status subresource: there the two look the same.
	//
	// Owners are watched through the manager's cache, which needs get, list and
	// watch on them. Default: none, and you call [etcdpool.Pool.Forget].
	//
	// The cache's transforms must keep what Ready and Filter read. An owner that the cache does not show is read from the
	// server. If its selectors or namespaces hide an owner, that cluster connects only on use, and the owner's deletion is
	// noticed at the next read of its Secrets.
	Owner client.Object
	// Ready reports whether an owner's cluster may be dialled. Until then calls
	// fail with the reason NotReady, and no failure is counted. Default:
	// [InfrastructureProvisioned] for Cluster API's Cluster, and otherwise always.
	//
	// Ready and Filter get objects of Owner's type, concurrently. They must not
	// block, change the object or depend on anything but it.
	Ready func(owner client.Object) bool
	// Filter reports whether this replica manages an owner. For any other
	// owner's cluster, calls fail with the reason NotManaged, and what the pool
	// held is released. Default: this replica manages all owners.
	//
	// If the manager's cache selects this replica's owners by label, give Filter the same
	// selector. Otherwise the pool still serves calls for a cluster whose owner the cache hides.
	Filter func(owner client.Object) bool
}

// NewPool returns a pool that the manager runs, whether or not this replica is the leader. The pool can be used at
// once. The manager closes it after its controllers have stopped; close it yourself only if the manager is never
// started.
//
// Once the manager has started, the pool hears of every change to a Secret. The
// watch needs no label, ignores the selectors of the manager's cache, and holds
// only names and versions. It never delays the manager: if it is forbidden, that
// is logged once and it keeps trying in the background.
func NewPool(mgr manager.Manager, options Options) (*etcdpool.Pool, error) {
	poolOptions := options.Pool
	if poolOptions.Credentials == nil {
		poolOptions.Credentials = kubeconfig.Secrets{}
	}
	if secrets, ok := poolOptions.Credentials.(kubeconfig.Secrets); ok && secrets.Reader == nil {
		secrets.Reader = mgr.GetAPIReader()
		poolOptions.Credentials = secrets
	}
	if poolOptions.Scheme == nil {
		poolOptions.Scheme = mgr.GetScheme()
	}
	if poolOptions.Metrics == nil {
		poolOptions.Metrics = metrics.Registry
	}
	if poolOptions.Logger.IsZero() {
		poolOptions.Logger = mgr.GetLogger().WithName("etcdpool")
	}

	var life *owners
	if options.Owner != nil {
		var err error
		life, err = newOwners(mgr, options)
		if err != nil {
			return nil, fmt.Errorf("kcpadapter: %w", err)
		}
		poolOptions.ProfileFor = life.profileFor
	} else if options.Ready != nil || options.Filter != nil {
		return nil, errors.New("kcpadapter: Options.Ready and Options.Filter judge owners: set Options.Owner too")
	}

	watches, err := newSecretWatches(mgr, options.Namespaces, poolOptions.Logger)
	if err != nil {
		return nil, fmt.Errorf("kcpadapter: %w", err)
	}
	poolOptions.Credentials = notingSource{poolOptions.Credentials, watches}
	pool, err := etcdpool.New(poolOptions)
	if err != nil {
		return nil, err
	}
	if life != nil {
		life.pool = pool
	}
	if err := mgr.Add(&runnable{pool: pool, watches: watches, owners: life, log: poolOptions.Logger, cache: readyCache{mgr.GetCache()}}); err != nil {
		pool.Close()
		return nil, fmt.Errorf("kcpadapter: adding the pool to the manager: %w", err)
	}
	return pool, nil
}

// runnable ties the pool's life to the manager's.
//
// The pool must run on every replica, and must stay open until the last reconcile has returned. A manager has no option
// for that order. As of controller-runtime v0.24, it stops the runnables that need no leadership first, then the
// controllers, and then the caches. It treats any runnable that has a GetCache method as a cache. So this type has a
// GetCache method, in order to be stopped last.
type runnable struct {
	pool    *etcdpool.Pool
	watches []*secretWatch
	owners  *owners // nil without Options.Owner
	log     logr.Logger
	cache   readyCache
}

// GetCache has the manager start and stop the pool together with its caches.
func (r *runnable) GetCache() cache.Cache { return r.cache }

// shutdownLimit bounds the wait for the pool to shut down. It is well within the 30 s that a manager, and a pod, have
// to stop by default.
const shutdownLimit = 10 * time.Second

// Start blocks until ctx has ended and the pool is closed.
func (r *runnable) Start(ctx context.Context) error {
	var wg sync.WaitGroup
	for _, w := range r.watches {
		wg.Go(func() { w.run(ctx, r.pool.SecretChanged) })
	}
	if r.owners != nil {
		wg.Go(func() { r.owners.run(ctx, r.log) })
	}
	wg.Wait()

	stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownLimit)
	defer cancel()
	if err := r.pool.Shutdown(stopping); err != nil {
		// The error is not returned, because the manager would treat an error from Start as a crash.
		r.log.Error(err, "The pool did not stop in time")
	}
	return nil
}

// readyCache is what GetCache returns. The manager only calls its WaitForCacheSync,
// before it starts the controllers, and the pool has nothing to wait for.
type readyCache struct{ cache.Cache }

func (readyCache) WaitForCacheSync(context.Context) bool { return true }

// Cluster returns one of a pool's clusters as a [cluster.Cluster], for code
// that is written for that interface. It does no I/O. Its client and cache come
// from [etcdpool.Pool.Client], its API reader from [etcdpool.Pool.LiveClient],
// and its configuration from [etcdpool.Pool.StableConfig]. Like them it works
// until the cluster is forgotten.
//
// Add it to a manager, or call its Start, so that its handlers and event recorders end
// when the manager stops or Start's context ends. Start also returns when the cluster is forgotten.
// Everything works before Start too.
//
// Indexes, informers and handlers can be added in an outage, and take effect after it.
// A read waits for a whole list, or fails.
//
// An informer, a handler or the cache reports that it has synced only after it has received a whole list. So a
// controller with a source.Kind on this cache does not start while the cluster is down, and after its CacheSyncTimeout
// the manager stops with an error. [NewWatcher] holds up no controller.
//
// Its lists use the field indexes that were added through it, so the same set-up can run again on a new Cluster. Only
// the first index of a name is kept with the informer, so a later Cluster's lists by that name look at every object.
// An index on a kind that is not cached is refused.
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
		// Both calls fail only for a malformed configuration, and the pool has made this configuration itself.
		panic(fmt.Errorf("kcpadapter: building the cluster %s: %w", key, err))
	}
	return &pooledCluster{Cluster: inner, reader: reader}
}

// pooledCluster embeds controller-runtime's own Cluster to inherit its event
// recorders, whose methods differ between v0.24 and v0.25.
type pooledCluster struct {
	cluster.Cluster
	reader client.Reader
}

func (c *pooledCluster) GetAPIReader() client.Reader { return c.reader }
