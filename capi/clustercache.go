package capi

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

const (
	// firstDialWait is how long GetHealthCheckingState waits for a cluster's first dial. It is long enough for a
	// healthy cluster, and short enough that silent clusters do not tie up a controller's workers.
	firstDialWait = time.Second
	// defaultAttemptInterval is how often Cluster API tries to connect.
	defaultAttemptInterval = 30 * time.Second
)

// ClusterCache is a [clustercache.ClusterCache] on a pool. It is safe for
// concurrent use.
//
// Unlike in Cluster API's own cache, a getter such as GetClient waits for a cluster's first dial, and for the dial that
// follows a broken connection. Otherwise it does no I/O, and fails at once while the cluster is down.
type ClusterCache struct {
	pool     *etcdpool.Pool
	admin    *etcdadmin.Admin
	clusters cache.Cache              // the manager's
	filter   func(client.Object) bool // may be nil
	timeout  time.Duration
	log      logr.Logger

	attemptInterval atomic.Int64 // 0 for the default

	mu       sync.Mutex
	watches  map[watchKey]func() error
	rechecks map[rechecks]struct{} // one for each running source
}

var _ clustercache.ClusterCache = (*ClusterCache)(nil)

// Pool returns the pool, whose keys are those of the Clusters. The manager closes it.
func (c *ClusterCache) Pool() *etcdpool.Pool { return c.pool }

// GetClient returns a client that reads from a cache, as [etcdpool.Pool.Client] does. It may be kept until the Cluster
// is deleted, replaced or filtered out. Unlike the reads of Cluster API's own cached client, its reads fail while the
// cluster is down.
func (c *ClusterCache) GetClient(ctx context.Context, cluster client.ObjectKey) (client.Client, error) {
	return marking(c.pool.Client(ctx, cluster))
}

// GetReader is [ClusterCache.GetClient] for reading.
func (c *ClusterCache) GetReader(ctx context.Context, cluster client.ObjectKey) (client.Reader, error) {
	return c.GetClient(ctx, cluster)
}

// GetUncachedClient is [ClusterCache.GetClient] with every read sent to the server.
func (c *ClusterCache) GetUncachedClient(ctx context.Context, cluster client.ObjectKey) (client.Client, error) {
	return marking(c.pool.LiveClient(ctx, cluster))
}

// GetRESTConfig returns a copy of the credentials that work now. Connections made
// from it do not follow a rotation, and their errors are not typed.
func (c *ClusterCache) GetRESTConfig(ctx context.Context, cluster client.ObjectKey) (*rest.Config, error) {
	config, err := c.pool.RESTConfig(ctx, cluster)
	if err != nil {
		return nil, mark(err)
	}
	config.Timeout = c.timeout
	return config, nil
}

// GetHealthCheckingState reports on the connection to a cluster's API server. If the first dial has not finished, it
// starts that dial if need be and waits for up to a second, because KubeadmControlPlane calls this method before any
// getter, and gives up if the state is the zero value.
//
// Until a cluster has answered once, ConsecutiveFailures rises by one every 30 s,
// however often the pool dials. Cluster API's controllers use the count as a clock:
// after a restart, they keep the existing conditions until the count reaches 5.
func (c *ClusterCache) GetHealthCheckingState(ctx context.Context, cluster client.ObjectKey) clustercache.HealthCheckingState {
	// Call a getter with a cancelled context, which makes the pool connect to the API server but does not wait. Until
	// the API server has been asked for, the cluster's status may describe an etcd member instead.
	noWait, cancel := context.WithCancel(ctx)
	cancel()
	_, _ = c.pool.Cache(noWait, cluster) // Any failure shows in the status, which is read next.
	status := c.pool.Status(cluster)
	if status.State == etcdpool.StateIdle || status.State == etcdpool.StateConnecting {
		ctx, cancel := context.WithTimeout(ctx, firstDialWait)
		defer cancel()
		_, _ = c.pool.Cache(ctx, cluster) // Any failure shows in the status, which is read next.
		status = c.pool.Status(cluster)
	}
	return healthState(status.ConnectionStatus, time.Now(), cmp.Or(time.Duration(c.attemptInterval.Load()), defaultAttemptInterval))
}

func healthState(status etcdpool.ConnectionStatus, now time.Time, attemptInterval time.Duration) clustercache.HealthCheckingState {
	state := clustercache.HealthCheckingState{
		LastProbeTime: status.LastProbe, LastProbeSuccessTime: status.LastSuccess, ConsecutiveFailures: status.Failures,
	}
	if status.LastSuccess.IsZero() && status.State == etcdpool.StateDown {
		state.ConsecutiveFailures = 1 + int(now.Sub(status.Since)/attemptInterval)
	}
	return state
}

// The next two methods are not in the ClusterCache interface, but Cluster API's own cache has them. Cluster API's test
// suites, and the suites that providers have copied from them, assert that the methods exist.

// Shutdown closes the pool without waiting for the manager to stop, as
// [etcdpool.Pool.Close] does. Watches end, and from then on the getters and the
// clients that they gave out fail with the reason Closed. It may be called again.
func (c *ClusterCache) Shutdown() { c.pool.Close() }

// SetConnectionCreationRetryInterval has the pool wait no longer than interval
// before it dials again after a failure: see [etcdpool.Pool.LimitBackoff].
// Unlike Cluster API's cache, the pool may try sooner. The interval also takes
// the place of the 30 s in [ClusterCache.GetHealthCheckingState]. An interval
// that is not positive restores the defaults.
func (c *ClusterCache) SetConnectionCreationRetryInterval(interval time.Duration) {
	c.attemptInterval.Store(int64(max(interval, 0)))
	c.pool.LimitBackoff(interval)
}

// defaultTimeout is the default of both Cluster API and the pool for an API call.
const defaultTimeout = 10 * time.Second

// SetupWithManager is [New] with the signature of [clustercache.SetupWithManager].
// The result is a [*ClusterCache].
//
// It ignores the context and the controller's options: the pool lives as long as
// the manager, and looks after each cluster without a queue of workers.
func SetupWithManager(_ context.Context, mgr manager.Manager, options clustercache.Options, _ controller.Options) (clustercache.ClusterCache, error) {
	c, err := New(mgr, options)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// New returns a ClusterCache on a new pool, which the manager runs. The manager's
// scheme must have Cluster API's core v1beta2 types.
//
// It translates options for [kcpadapter.NewPool], and then lets each function in adjust change the result, except for
// its Owner. options.SecretClient, which is optional, serves the first read of a cluster's Secrets. Later reads go to
// the manager's API server, since a cache may still hold the credentials that have just failed.
//
// In a pod with POD_NAMESPACE, POD_NAME and POD_UID set, the leader looks for
// that pod in each cluster that connects. It then uses the in-cluster address
// for the cluster that has the pod.
func New(mgr manager.Manager, options clustercache.Options, adjust ...func(*kcpadapter.Options)) (*ClusterCache, error) {
	translated := translate(options)
	for _, change := range adjust {
		change(&translated)
	}
	translated.Owner = &clusterv1.Cluster{}
	home := newHome(&translated.Pool)

	pool, err := kcpadapter.NewPool(mgr, translated)
	if err != nil {
		return nil, fmt.Errorf("capi: %w", err)
	}
	if home != nil {
		if err := home.setup(mgr, pool); err != nil {
			pool.Close()
			return nil, fmt.Errorf("capi: adding the controller that finds this pod's own cluster: %w", err)
		}
	}
	return &ClusterCache{
		pool:     pool,
		admin:    etcdadmin.New(pool),
		clusters: mgr.GetCache(),
		filter:   translated.Filter,
		timeout:  cmp.Or(translated.Pool.APITimeout, defaultTimeout),
		log:      mgr.GetLogger().WithName("clustercache"),
		watches:  map[watchKey]func() error{},
		rechecks: map[rechecks]struct{}{},
	}, nil
}

func translate(from clustercache.Options) kcpadapter.Options {
	pool := etcdpool.Options{
		Credentials: kubeconfig.Secrets{Cached: from.SecretClient},
		UserAgent:   from.Client.UserAgent,
		QPS:         from.Client.QPS,
		Burst:       from.Client.Burst,
		APITimeout:  from.Client.Timeout,
		Cache: etcdpool.CacheOptions{
			Uncached:         from.Client.Cache.DisableFor,
			ByObject:         from.Cache.ByObject,
			DefaultTransform: from.Cache.DefaultTransform,
		},
	}
	if from.Cache.SyncPeriod != nil {
		pool.Cache.SyncPeriod = *from.Cache.SyncPeriod
	}
	for _, index := range from.Cache.Indexes {
		pool.Cache.Indexes = append(pool.Cache.Indexes, etcdpool.Index{Object: index.Object, Field: index.Field, Extract: index.ExtractValue})
	}
	return kcpadapter.Options{Pool: pool, Filter: func(owner client.Object) bool {
		if from.WatchFilterValue != "" && owner.GetLabels()[clusterv1.WatchLabel] != from.WatchFilterValue {
			return false
		}
		return from.ClusterFilter == nil || from.ClusterFilter(owner.(*clusterv1.Cluster))
	}}
}
