package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"weak"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdclient"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/pods"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// handle is what callers' clients hold on to. It has no socket or goroutine:
// those belong to its active cluster, which ends if it is evicted and starts
// again on the next use.
type handle struct {
	pool   *Pool
	key    types.NamespacedName
	active atomic.Pointer[activeCluster] // nil while there is none; written under the pool's lock

	mapper             *mapper.Mapper
	cache              *apicache.Cache
	client, liveClient func() (client.Client, error)
	clientset          func() (*kubernetes.Clientset, error)

	// Under the pool's lock.
	owned      bool  // set by Pool.Connect
	ended      error // why the handle has ended for good, or nil
	secrets    []types.NamespacedName
	hasCleanup bool
}

func newHandle(p *Pool, key types.NamespacedName) *handle {
	h := &handle{pool: p, key: key}
	config, httpClient := apiclient.Configure(apiclient.Resolver(h.api), p.options.UserAgent)
	h.mapper = mapper.New(config, httpClient)
	h.cache = apicache.New(&p.caching.Options, h.store)
	newClient := func(cache *client.CacheOptions) func() (client.Client, error) {
		return sync.OnceValues(func() (client.Client, error) {
			options := client.Options{HTTPClient: httpClient, Scheme: p.options.Scheme, Cache: cache}
			return apiclient.NewObjectClient(key.String(), config, options, h.mapper, p.api.Budget)
		})
	}
	h.liveClient = newClient(nil)
	h.client = newClient(&client.CacheOptions{Reader: h.cache, DisableFor: p.caching.uncached, Unstructured: true})
	h.clientset = sync.OnceValues(func() (*kubernetes.Clientset, error) {
		return kubernetes.NewForConfigAndClient(config, httpClient)
	})
	return h
}

// useActive is the fast path of use. It returns nil if the handle has no live active cluster.
func (h *handle) useActive(target remoteerr.Target) *activeCluster {
	a := h.active.Load()
	if a == nil {
		return nil
	}
	alive := a.cluster.Use(target)
	if !alive {
		return nil
	}
	return a
}

// use returns the active cluster, starting one if need be, and keeps it from
// being evicted for a while.
func (h *handle) use(target remoteerr.Target) (*activeCluster, error) {
	for {
		if a := h.useActive(target); a != nil {
			return a, nil
		}
		h.pool.mu.Lock()
		err := h.start(target)
		h.pool.mu.Unlock()
		if err != nil {
			return nil, err
		}
	}
}

func (h *handle) api() (*apiclient.Client, error) {
	a, err := h.use(remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return a.api, nil
}

func (h *handle) store() (*apicache.Store, error) {
	a, err := h.use(remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return a.store, nil
}

func (h *handle) etcd() (*etcdclient.Client, error) {
	a, err := h.use(remoteerr.Etcd)
	if err != nil {
		return nil, err
	}
	return a.etcd, nil
}

// The pool's lock must be held for all of handle's methods below.

// start makes sure that there is an active cluster, unless the handle has ended.
func (h *handle) start(target remoteerr.Target) error {
	p := h.pool
	if h.key.Name == "" {
		return fmt.Errorf("etcdpool: the cluster key %q has no name", h.key)
	}
	h.dropIfEnded()
	if cause := cmp.Or(h.ended, context.Cause(p.ctx)); cause != nil {
		return rules.Scope{Cluster: h.key.String(), Target: target}.Retarget(cause)
	}
	p.handles[h.key] = h
	delete(p.dormant, h.key)
	if h.active.Load() == nil {
		h.active.Store(newActiveCluster(h))
	}
	return nil
}

// refresh has the Secrets read again. A cluster whose Secrets are gone is evicted even if Pool.Connect was called for
// it, which leaves an owned handle with no active cluster. The Secrets may be back now, so refresh connects such a
// handle again.
func (h *handle) refresh(trigger state.Trigger) {
	h.dropIfEnded()
	if a := h.active.Load(); a != nil {
		a.cluster.Send(state.RefreshRequested{Trigger: trigger})
	} else if h.owned {
		_ = h.connect() // It fails only if the handle has ended.
	}
}

// connect starts a connection to the API server, and keeps the cluster connected until the handle ends.
func (h *handle) connect() error {
	if err := h.start(remoteerr.APIServer); err != nil {
		return err
	}
	a := h.active.Load()
	if !h.owned {
		h.owned = true
		a.cluster.Hold()
	}
	alive := a.cluster.Use(remoteerr.APIServer)
	if !alive {
		return h.connect() // The cluster was evicted after start returned, so start another.
	}
	return nil
}

// dropIfEnded lets go of the active cluster if the cluster's machine has ended it. If the cluster was forgotten, the
// handle ends too. If it was only evicted, the handle can start another active cluster later.
func (h *handle) dropIfEnded() {
	a := h.active.Load()
	if a == nil {
		return
	}
	switch a.cluster.Ending() {
	case state.Forgotten:
		h.end(context.Cause(a.cluster.Context()))
	case state.Idle, state.Orphaned:
		h.active.Store(nil)
		if !h.owned {
			h.makeDormant()
		}
	}
}

// end stops the cluster for good. cause is a connection error.
func (h *handle) end(cause error) {
	if h.ended != nil {
		return
	}
	ended := rules.Scope{Cluster: h.key.String(), Target: remoteerr.APIServer}.Retarget(cause)
	h.ended = ended
	h.leavePool()
	a := h.active.Swap(nil)
	if a != nil {
		a.cluster.Forget(ended)
	}
	h.cache.Forget()
}

func (h *handle) leavePool() {
	delete(h.pool.handles, h.key)
	delete(h.pool.dormant, h.key)
	h.pool.readers.set(h, nil)
}

// makeDormant has the pool keep only a weak pointer to the handle. The handle then lasts only while a caller holds one
// of its clients, and Forget can still find the handle to close those clients.
func (h *handle) makeDormant() {
	p := h.pool
	h.leavePool()
	p.dormant[h.key] = weak.Make(h)
	if h.hasCleanup {
		return
	}
	h.hasCleanup = true
	runtime.AddCleanup(h, func(key types.NamespacedName) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.dormant[key].Value() == nil {
			delete(p.dormant, key)
		}
	}, h.key)
}

// activeCluster is a cluster's driver and all that is built on it. It is the
// driver's [cluster.Owner].
type activeCluster struct {
	cluster *cluster.Cluster
	handle  *handle
	api     *apiclient.Client
	etcd    *etcdclient.Client
	store   *apicache.Store
	stopped context.Context // ends when the driver and the store have stopped
}

// newActiveCluster needs the pool's lock.
func newActiveCluster(h *handle) *activeCluster {
	p := h.pool
	stopped, markStopped := context.WithCancel(context.Background())
	a := &activeCluster{handle: h, stopped: stopped}
	a.cluster = cluster.New(p.settings, h.key, a, h.mapper)
	a.api, a.etcd = apiclient.New(a.cluster, &p.api), etcdclient.New(a.cluster, &p.etcd)
	a.store = h.cache.NewStore(a.cluster, a.api, h.mapper)
	if h.owned {
		a.cluster.Hold()
	}

	p.running[h.key] = append(p.running[h.key], a)
	context.AfterFunc(a.cluster.Context(), func() {
		p.mu.Lock()
		h.dropIfEnded()
		p.mu.Unlock()
		a.cluster.Wait()
		a.store.Wait()

		p.mu.Lock()
		defer p.mu.Unlock()
		p.running[h.key] = slices.DeleteFunc(p.running[h.key], func(other *activeCluster) bool { return other == a })
		if len(p.running[h.key]) == 0 {
			delete(p.running, h.key)
		}
		markStopped()
	})
	return a
}

// WatchPods implements [cluster.Owner].
func (a *activeCluster) WatchPods(ctx context.Context, job state.WatchPods) {
	pods.Watch(ctx, a.cluster, a.api, job, a.handle.pool.options.Limits.Members)
}

// ReadProfile implements [cluster.Owner].
func (a *activeCluster) ReadProfile(ctx context.Context) (*cluster.Profile, error) {
	p, key := a.handle.pool, a.handle.key
	profile, err := a.chooseProfile(ctx)
	if err != nil {
		return nil, err
	}
	layout, err := task.Guard("Profile.Layout", func() (kubeconfig.Layout, error) { return profile.layout(key), nil })
	if err != nil {
		return nil, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, err)
	}
	p.watchSecrets(a, layout.Secrets()) // before they are read, so that no change is missed

	read := &cluster.Profile{
		Profile: state.Profile{NoAPI: profile.RESTConfig == nil && reflect.ValueOf(layout.Kubeconfig).IsZero(), Server: profile.server()},
		Loader: kubeconfig.Loader{
			Source: p.options.Credentials, Cluster: key, Layout: layout, RESTConfig: profile.RESTConfig, Policy: profile.Policy, Certificate: profile.Certificate,
		},
		Files: profile.files(), APIDial: profile.Dial,
	}
	if !profile.NoEtcd {
		profile.route().resolve(read)
	}
	return read, nil
}

func (a *activeCluster) chooseProfile(ctx context.Context) (Profile, error) {
	options := &a.handle.pool.options
	if options.ProfileFor == nil {
		return options.Profile, nil
	}
	profile, err := task.Guard("it", func() (Profile, error) { return options.ProfileFor(ctx, a.handle.key) })
	if errors.Is(err, remoteerr.ErrConnection) {
		return profile, err
	}
	if err != nil {
		// The error is not wrapped with %w: a caller must not mistake a NotFound from the management cluster for one
		// from the remote cluster.
		return profile, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, fmt.Errorf("ProfileFor: %s", err.Error()))
	}
	if err := profile.validate(); err != nil {
		return profile, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, fmt.Errorf("the profile from ProfileFor: %w", err))
	}
	return profile, nil
}
