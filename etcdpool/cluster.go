package etcdpool

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// cluster is what callers' clients hold on to. It has no socket or goroutine:
// those belong to its run, which ends if it is idle and starts again on use.
type cluster struct {
	pool  *Pool
	key   types.NamespacedName
	run   atomic.Pointer[run]
	owned atomic.Bool // by a call of Connect

	mapper             *apiconn.Mapper
	cache              *apicache.Cache
	client, liveClient func() (client.Client, error)
	clientset          func() (*kubernetes.Clientset, error)

	// Under the pool's lock.
	ended      error
	hasCleanup bool
}

func newCluster(p *Pool, key types.NamespacedName) *cluster {
	c := &cluster{pool: p, key: key}
	config, httpClient := apiconn.Transport(c.api).Client(p.options.UserAgent)
	c.mapper = apiconn.NewMapper(config, httpClient)
	c.cache = apicache.New(&p.caching.Options, c.store)
	newClient := func(cache *client.CacheOptions) func() (client.Client, error) {
		return sync.OnceValues(func() (client.Client, error) {
			return client.New(config, client.Options{HTTPClient: httpClient, Scheme: p.options.Scheme, Mapper: c.mapper, Cache: cache})
		})
	}
	c.liveClient = newClient(nil)
	c.client = newClient(&client.CacheOptions{Reader: c.cache, DisableFor: p.caching.uncached, Unstructured: true})
	c.clientset = sync.OnceValues(func() (*kubernetes.Clientset, error) {
		return kubernetes.NewForConfigAndClient(config, httpClient)
	})
	return c
}

// running returns the cluster's run, or nil. c may be nil.
func (c *cluster) running() *run {
	if c == nil {
		return nil
	}
	return c.run.Load()
}

// use returns the cluster's run, starting it if need be, and keeps it from
// being evicted for a while.
func (c *cluster) use(target remoteerr.Target) (r *run, err error) {
	for r == nil || r != c.run.Load() {
		if r = c.run.Load(); r == nil {
			c.pool.mu.Lock()
			r, err = c.start(target)
			c.pool.mu.Unlock()
		}
		if err != nil {
			return nil, err
		}
		if !r.used.Load() {
			r.used.Store(true)
		}
	}
	r.refresher.want(target)
	return r, nil
}

func (c *cluster) refresh(why trigger) {
	if r := c.run.Load(); r != nil {
		r.refresher.now(why)
	} else if c.owned.Load() { // and evicted for want of Secrets
		_, _ = c.use(remoteerr.APIServer) // It fails only if the cluster has ended.
	}
}

// start gives the cluster a run if it has none. The pool's lock must be held.
func (c *cluster) start(target remoteerr.Target) (*run, error) {
	p := c.pool
	if cause := cmp.Or(c.ended, context.Cause(p.ctx)); cause != nil {
		ended := subject(c.key, target).Blame(cause)
		ended.Target = target
		return nil, ended
	}
	if c.run.Load() == nil {
		c.run.Store(newRun(c))
	}
	p.clusters[c.key] = c
	delete(p.dormant, c.key)
	return c.run.Load(), nil
}

func (c *cluster) api() (*apiconn.Conn, error) {
	r, err := c.use(remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return r.api, nil
}

func (c *cluster) store() (*apicache.Store, error) {
	r, err := c.use(remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return r.store, nil
}

func (c *cluster) etcd() (*etcdconn.Conn, error) {
	r, err := c.use(remoteerr.Etcd)
	if err != nil {
		return nil, err
	}
	return r.etcd, nil
}

// end stops the cluster for good. It returns the run that is stopping, or nil.
func (c *cluster) end(why error) *run {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.ended != nil {
		return nil
	}
	c.ended = subject(c.key, remoteerr.APIServer).Blame(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, why))
	delete(p.clusters, c.key)
	delete(p.dormant, c.key)
	p.secrets.set(c, nil)
	r := c.run.Swap(nil)
	if r != nil {
		r.cancel(c.ended)
		p.hub.withdraw(r, c.ended)
	}
	return r
}

// releaseSecrets follows the end of a run. A cluster with an owner still wants
// to hear of its Secrets.
func (c *cluster) releaseSecrets() {
	c.pool.mu.RLock()
	defer c.pool.mu.RUnlock()
	if c.pool.clusters[c.key] != c {
		c.pool.secrets.set(c, nil)
	}
}
