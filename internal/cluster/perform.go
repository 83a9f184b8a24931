package cluster

import (
	"context"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// job is a read, a dial, a probe or a watch on pods that is under way. A dial's
// job lasts as long as the connection that it opens.
type job struct {
	span
	ticket *admission.Ticket // nil if the job needs no admission
	conn   *Connection       // set once a dial has opened its connection
	// urgentFor is the link of an urgent dial, or 0. admitted measures from when that dial got its slot, and is nil before.
	urgentFor state.ID
	admitted  *task.Stopwatch
	// othersTook is the longest time of the dials to members that have succeeded since this job began.
	othersTook time.Duration
}

// perform carries out one of the machine's actions, without blocking. If the action has an immediate result, perform
// returns that result as an event. c.mu must be held.
func (c *Cluster) perform(action state.Action) state.Event {
	switch a := action.(type) {
	case state.AwaitAdmission:
		c.startWhenAdmitted(a.ID, c.settings.Rereads.Join(c.rank(a.Urgent)), func(context.Context) { c.finish(a.ID, state.Admitted{ID: a.ID}) })
	case state.ReadProfile:
		c.startRead(a.ID, a.Urgent, func(ctx context.Context) { c.readProfile(ctx, a) })
	case state.LoadKubeconfig:
		c.startRead(a.ID, a.Urgent, func(ctx context.Context) { c.loadKubeconfig(ctx, a) })
	case state.LoadEtcd:
		c.startRead(a.ID, a.Urgent, func(ctx context.Context) { c.loadEtcd(ctx, a) })
	case state.WatchPods:
		c.start(a.ID, func(ctx context.Context) { c.owner.WatchPods(ctx, a) })
	case state.Dial:
		c.startDial(a)
	case state.Probe:
		conn := c.jobs[a.Connection].conn
		c.start(a.ID, func(ctx context.Context) { c.probe(ctx, a, conn) })
	case state.Cancel:
		c.cancel(a.ID, a.Cause)

	case state.Serve:
		c.circuit(a.Link).latest, c.circuit(a.Link).servesSince = c.jobs[a.Connection].conn, time.Now()
		c.circuit(a.Link).lastCheck.Touch()
	case state.SwapToken:
		c.jobs[a.Connection].conn.API.TakeToken(c.jobs[a.From].conn.API)
	case state.Drain:
		c.jobs[a.ID].conn.drain()

	case state.Trip:
		c.circuit(a.Link).Trip(a.Cause)
		return c.circuit(a.Link).tripped(a.Link)
	case state.ResetBreaker:
		c.circuit(a.Link).Reset()
	case state.CountSuccess:
		c.circuit(a.Link).countSuccess()

	case state.Answer:
		c.waiters[a.Waiter] <- a.Verdict // The channel is buffered, so this does not block.
		delete(c.waiters, a.Waiter)
	case state.CloseTunnels:
		c.renew(&c.tunnels, a.Cause)
	case state.EndAPIHistory:
		c.mapper.Reset()
	case state.EndEtcdHistory:
		c.renew(&c.etcdHistory, a.Cause)
	case state.End:
		c.stop(a)
	}
	return nil
}

// start runs a job on a goroutine of its own. c.mu must be held.
func (c *Cluster) start(id state.ID, run func(context.Context)) {
	j := &job{span: newSpan(c.life.ctx)}
	c.jobs[id] = j
	c.running.Go(func() { run(j.ctx) })
}

// finish ends a job and gives the machine its result.
func (c *Cluster) finish(id state.ID, result state.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cancel(id, nil)
	c.step(result)
}

// cancel ends a job, unless it has already ended. cause may be nil. c.mu must be held.
func (c *Cluster) cancel(id state.ID, cause *rules.Error) {
	j := c.jobs[id]
	if j == nil {
		return
	}
	delete(c.jobs, id)
	if cause == nil {
		j.end(nil) // A nil *rules.Error is not a nil error.
	} else {
		j.end(cause)
	}
	if j.conn != nil {
		j.conn.retire()
	}
}

// renew ends a span and begins the next. c.mu must be held.
func (c *Cluster) renew(s *span, cause error) {
	s.end(cause)
	*s = newSpan(c.life.ctx)
}

func (c *Cluster) readProfile(ctx context.Context, job state.ReadProfile) {
	profile, _, err := read(ctx, c, c.owner.ReadProfile)
	if err != nil {
		c.finish(job.ID, state.ProfileRead{ID: job.ID, Err: err})
		return
	}
	c.meter.Refreshed(job.Trigger)
	c.watchFiles(ctx, profile.Files) // This comes before the files are read, so that no change is missed.
	c.setProfile(profile)
	c.finish(job.ID, state.ProfileRead{ID: job.ID, Profile: profile.Profile})
}

func (c *Cluster) setProfile(profile *Profile) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// When a profile changes from a direct route to a route through pods, the direct route's members stay until the
	// pods have been listed. The new profile has no dialer for those members, so keep the old dialer.
	if _, pods := profile.Route.(state.PodRoute); pods && len(profile.Fallback) == 0 && c.profile != nil {
		profile.DirectDial = c.profile.DirectDial
	}
	c.profile = profile
}

// latestProfile returns the profile that was read last. Any job that starts after a profile was read may call it.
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
	ctx context.Context, c *Cluster, job state.Load[T], from func(kubeconfig.Loader, context.Context, *T) (*T, error),
) state.Loaded[T] {
	loader := c.latestProfile().Loader
	loader.Live = job.Live
	credentials, timedOut, err := read(ctx, c, func(ctx context.Context) (*T, error) { return from(loader, ctx, job.Previous) })
	return state.Loaded[T]{ID: job.ID, Credentials: credentials, Err: err, TimedOut: timedOut}
}

// read runs the user's hooks with a limit of DialTimeout, and once more if they failed during lost time. The limit is
// in real time and not on the cluster's clock. A hook may pass its context's deadline on, and a limit on the cluster's
// clock sets no deadline.
func read[T any](life context.Context, c *Cluster, hooks func(context.Context) (T, error)) (result T, timedOut bool, err error) {
	result, err = twiceIfLate(life, c.Clock(), func() (T, error) {
		ctx, cancel := context.WithTimeout(life, c.settings.DialTimeout)
		defer cancel()
		result, err := hooks(ctx)
		timedOut = err != nil && expired(ctx)
		return result, err
	})
	return result, timedOut, err
}

// twiceIfLate runs try, and runs it once more if it failed while this process lost time (was stopped, or waited for a
// CPU). The server may have given up waiting for this process, so such a failure says nothing about the server.
func twiceIfLate[T any](life context.Context, clock *task.Clock, try func() (T, error)) (T, error) {
	since := clock.Start()
	result, err := try()
	if err != nil && life.Err() == nil && since.Lost() >= rules.ExcusingLoss {
		return try()
	}
	return result, err
}
