package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/discovery"
	"github.com/goetcdpool/go-etcdpool/internal/etcdclient"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// activeCluster is a cluster's driver and all that is built on it. It is the
// driver's [cluster.Owner].
type activeCluster struct {
	*cluster.Cluster
	handle  *handle
	api     *apiclient.Client
	etcd    *etcdclient.Client
	store   *apicache.Store
	stopped context.Context // ends when nothing of it is left
}

// newActiveCluster needs the pool's lock.
func newActiveCluster(h *handle) *activeCluster {
	p := h.pool
	stopped, markStopped := context.WithCancel(context.Background())
	a := &activeCluster{handle: h, stopped: stopped}
	a.Cluster = cluster.New(p.settings, h.key, a, h.mapper)
	a.api, a.etcd = apiclient.New(a.Cluster), etcdclient.New(a.Cluster)
	a.store = h.cache.NewStore(a.api, h.mapper)
	if h.owned {
		a.Hold()
	}

	p.running[h.key] = append(p.running[h.key], a)
	context.AfterFunc(a.Context(), func() {
		p.mu.Lock()
		h.dropIfEnded()
		p.mu.Unlock()
		a.Wait()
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
	discovery.Watch(ctx, a.api, job)
}

// ReadProfile implements [cluster.Owner].
func (a *activeCluster) ReadProfile(ctx context.Context) (*cluster.Profile, error) {
	p, key := a.handle.pool, a.handle.key
	profile, err := a.chooseProfile(ctx)
	if err != nil {
		return nil, err
	}
	layout := profile.layout(key)
	p.watchSecrets(a, layout.Secrets()) // before they are read, so that no change is missed

	read := &cluster.Profile{
		Profile: state.Profile{NoAPI: reflect.ValueOf(layout.Kubeconfig).IsZero(), Server: profile.server()},
		Loader:  kubeconfig.Loader{Source: p.options.Credentials, Cluster: key, Layout: layout, Policy: profile.Policy, Certificate: profile.Certificate},
		APIDial: profile.Dial,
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
	profile, err := options.ProfileFor(ctx, a.handle.key)
	if errors.Is(err, remoteerr.ErrConnection) {
		return profile, err
	}
	if err != nil {
		// Not %w: the management cluster's NotFound must not pass for the remote one's.
		return profile, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, fmt.Errorf("ProfileFor: %s", err.Error()))
	}
	if err := profile.validate(); err != nil {
		return profile, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, fmt.Errorf("the profile from ProfileFor: %w", err))
	}
	return profile, nil
}
