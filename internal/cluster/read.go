package cluster

import (
	"context"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func (c *Cluster) readProfile(ctx context.Context, job state.ReadProfile) {
	profile, err := c.owner.ReadProfile(ctx)
	if err != nil {
		c.finish(job.ID, state.ProfileRead{ID: job.ID, Err: err})
		return
	}
	c.meter.Refreshed(job.Trigger)
	c.setProfile(profile)
	c.finish(job.ID, state.ProfileRead{ID: job.ID, Profile: profile.Profile})
}

func (c *Cluster) setProfile(profile *Profile) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The members of a former direct route stay until the pods have been listed.
	if _, pods := profile.Route.(state.PodRoute); pods && len(profile.Fallback) == 0 && c.profile != nil {
		profile.DirectDial = c.profile.DirectDial
	}
	c.profile = profile
}

// latestProfile may be called by any job that follows a profile's read.
func (c *Cluster) latestProfile() *Profile {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.profile
}

func (c *Cluster) loadKubeconfig(ctx context.Context, job state.LoadKubeconfig) {
	c.finish(job.ID, state.KubeconfigLoaded{Loaded: load(ctx, c, job.Load, kubeconfig.Loader.API)})
}

func (c *Cluster) loadEtcd(ctx context.Context, job state.LoadEtcd) {
	result := state.EtcdLoaded{Loaded: load(ctx, c, job.Load, kubeconfig.Loader.Etcd)}
	if result.Err == nil {
		result.RenewAt = result.Credentials.RenewAt()
	}
	c.finish(job.ID, result)
}

func load[T kubeconfig.API | kubeconfig.Etcd](
	ctx context.Context, c *Cluster, job state.Load[T], read func(kubeconfig.Loader, context.Context, *T) (*T, error),
) state.Loaded[T] {
	loader := c.latestProfile().Loader
	loader.Live = job.Live
	credentials, err := read(loader, ctx, job.Previous)
	return state.Loaded[T]{ID: job.ID, Credentials: credentials, Err: err, TimedOut: err != nil && expired(ctx)}
}
