package etcdpool

import (
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// cluster is what callers' clients hold on to. It has no socket or goroutine:
// those belong to its run.
type cluster struct {
	pool *Pool
	key  types.NamespacedName
	run  atomic.Pointer[run]

	mapper     *apiconn.Mapper
	liveClient func() (client.Client, error)
	clientset  func() (*kubernetes.Clientset, error)

	mu    sync.Mutex // serialises starting and ending runs
	ended error
}

func newCluster(p *Pool, key types.NamespacedName) *cluster {
	c := &cluster{pool: p, key: key}
	config, httpClient := apiconn.Transport(c.api).Client(p.options.UserAgent)
	c.mapper = apiconn.NewMapper(config, httpClient)
	c.liveClient = sync.OnceValues(func() (client.Client, error) {
		return client.New(config, client.Options{HTTPClient: httpClient, Scheme: p.options.Scheme, Mapper: c.mapper})
	})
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

// use returns the cluster's run, starting it if need be.
func (c *cluster) use(target remoteerr.Target) (*run, error) {
	r := c.run.Load()
	if r == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.ended != nil {
			ended := subject(c.key, target).Blame(c.ended)
			ended.Target = target
			return nil, ended
		}
		if r = c.run.Load(); r == nil {
			r = newRun(c)
			c.run.Store(r)
		}
	}
	r.refresher.want(target)
	return r, nil
}

func (c *cluster) api() (*apiconn.Conn, error) {
	r, err := c.use(remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return r.api, nil
}

func (c *cluster) etcd() (*etcdconn.Conn, error) {
	r, err := c.use(remoteerr.Etcd)
	if err != nil {
		return nil, err
	}
	return r.etcd, nil
}

// end stops the cluster for good. The channel is closed when it has stopped.
func (c *cluster) end(cause error) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended == nil {
		c.ended = cause
	}
	r := c.run.Swap(nil)
	if r == nil {
		stopped := make(chan struct{})
		close(stopped)
		return stopped
	}
	r.cancel(cause)
	return r.stopped
}
