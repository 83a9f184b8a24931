package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// refresher reads one cluster's profile and Secrets, and offers the credentials
// to its connections. All reasons to read share one loop, and so one read.
type refresher struct {
	run  *run
	loop *task.Loop

	// Credentials are read only for what has been asked for.
	wantAPI, wantEtcd atomic.Bool
	noAPI             atomic.Bool // the layout has no kubeconfig
	api               material[kubeconfig.API]
	etcd              material[kubeconfig.Etcd]

	mu        sync.Mutex
	live      bool          // set for good by the first live read: a cache may be behind it
	why       trigger       // of the next read; empty if it is only due
	booked    time.Time     // when the read that a failure asked for is due; zero if none
	lastAsked time.Time     // by a failure
	allowance *rate.Limiter // of this cluster

	// The loop's own.
	failures int
	retry    *time.Timer // of a read that failed
	due      time.Time   // of the periodic read
}

func (f *refresher) init(r *run) {
	f.run = r
	f.loop = task.NewLoop(r.ctx, f.step)
	f.retry = time.AfterFunc(task.Never, func() { f.soon() })
	f.allowance = rate.NewLimiter(rate.Every(r.options.Breaker.Backoff(1)), 2)
	f.due = time.Now().Add(task.Jitter(r.options.RefreshInterval))
}

// want has a target's credentials read, now and from now on.
func (f *refresher) want(target remoteerr.Target) {
	wanted := &f.wantAPI
	if target == remoteerr.Etcd {
		wanted = &f.wantEtcd
	}
	if !wanted.Load() && !wanted.Swap(true) {
		f.mu.Lock()
		f.why = cmp.Or(f.why, byFirstUse)
		f.mu.Unlock()
		f.loop.Within(0)
	}
}

// now asks for a live read at once, because something has changed.
func (f *refresher) now(why trigger) {
	f.mu.Lock()
	f.live, f.why = true, why
	f.mu.Unlock()
	f.loop.Within(0)
}

// soon asks for a live read as soon as the limits allow, because something has
// failed. The channel is closed when it is done.
func (f *refresher) soon() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now := time.Now(); f.booked.IsZero() && f.run.ctx.Err() == nil {
		again := now.Sub(f.lastAsked) < 2*f.run.options.Breaker.Backoff(64)
		f.booked = now.Add(max(f.allowance.Reserve().Delay(), f.run.cluster.pool.rereads.reserve(again)))
		f.live, f.lastAsked, f.why = true, f.booked, cmp.Or(f.why, byFailure)
	}
	return f.loop.Within(time.Until(f.booked))
}

func (f *refresher) wait() {
	f.loop.Wait()
	task.Discard(f.retry)
}

func (f *refresher) step(ctx context.Context) time.Duration {
	options := f.run.options
	f.retry.Reset(task.Never)
	f.mu.Lock()
	periodic := !time.Now().Before(f.due)
	f.live, f.booked = f.live || periodic, time.Time{}
	live, why := f.live, cmp.Or(f.why, bySchedule)
	f.why = ""
	f.mu.Unlock()
	if periodic {
		f.due = time.Now().Add(task.Jitter(options.RefreshInterval))
	}
	next := time.Until(f.due)

	defer f.run.cluster.pool.settings.Slots.Take(ctx, why != bySchedule && (why != byFailure || f.failures == 0))()
	ctx, cancel := context.WithTimeout(ctx, options.DialTimeout)
	defer cancel()
	defer f.run.observe()
	profile, failure := f.profile(ctx)
	if failure != nil {
		f.refuse(failure)
		f.failures++
		if gated(failure) {
			return min(next, options.Breaker.Backoff(f.failures)) // No Secret is read.
		}
	} else {
		f.run.countRefresh(why)
		if failure = f.read(ctx, profile, live); failure != nil {
			f.failures++
		}
	}
	if failure != nil {
		f.retry.Reset(options.Breaker.Backoff(f.failures))
	} else {
		f.failures = 0
	}
	if etcd := f.etcd.newest.Load(); etcd != nil && etcd.RenewAt().After(time.Now()) {
		next = min(next, time.Until(etcd.RenewAt()))
	} else if etcd != nil && !etcd.RenewAt().IsZero() && failure == nil {
		next = min(next, options.Breaker.Backoff(1))
	}
	return next
}

// refuse acts on an error from ProfileFor.
func (f *refresher) refuse(failure *keeper.Error) {
	r := f.run
	if failure.Reason == remoteerr.Closed {
		r.cluster.end(failure.Err)
		return
	}
	if f.wantAPI.Load() {
		f.api.fail(failure, gated(failure), r.api.Withdraw)
	}
	if f.wantEtcd.Load() {
		forEtcd := *failure
		forEtcd.Target = remoteerr.Etcd
		f.etcd.fail(&forEtcd, gated(failure), r.etcd.Withdraw)
	}
}

// usesAPI reports whether the cluster's state is that of its API server.
func (f *refresher) usesAPI() bool { return f.wantAPI.Load() && !f.noAPI.Load() }

// orphaned reports whether the Secret that the cluster cannot do without is gone.
func (f *refresher) orphaned() bool {
	if f.usesAPI() {
		return f.api.gone.Load()
	}
	return f.etcd.gone.Load()
}

// gated reports whether the cluster is not to be dialled, through no fault.
func gated(failure *keeper.Error) bool {
	return failure.Reason == remoteerr.NotReady || failure.Reason == remoteerr.NotManaged
}

// read returns a failure that is worth another try, or nil.
func (f *refresher) read(ctx context.Context, profile Profile, live bool) (failure *keeper.Error) {
	r, key := f.run, f.run.cluster.key
	loader := kubeconfig.Loader{
		Source: r.options.Credentials, Cluster: key, Live: live,
		Layout: profile.layout(key), Policy: profile.Policy, Certificate: profile.Certificate,
	}
	r.cluster.pool.secrets.set(r.cluster, loader.Layout.Secrets()) // before the read, so that no change is missed
	r.apiDial.Store(&profile.Dial)
	f.noAPI.Store(reflect.ValueOf(loader.Layout.Kubeconfig).IsZero())

	wantEtcd := f.wantEtcd.Load()
	if wantEtcd && profile.NoEtcd {
		wantEtcd = false
		r.stopDiscovery()
		f.etcd.fail(r.etcd.Errorf(remoteerr.NotManaged, "its profile says that it has no etcd"), true, r.etcd.Withdraw)
		r.etcd.SetEndpoints(nil)
	}
	if wantEtcd {
		profile.route().follow(r)
	}
	if r.tunnelled.Store(r.discovery != nil); r.discovery != nil {
		f.wantAPI.Store(true)
	}

	if f.wantAPI.Load() {
		failure = f.api.load(ctx, r.api.Subject, confirmed(loader, kubeconfig.Loader.API), r.api.Withdraw, func(api *kubeconfig.API) {
			r.api.Offer(apiconn.Credentials{Kubeconfig: api, Server: profile.server()})
		})
	}
	if r.discovery != nil && f.api.newest.Load() == nil {
		// Tunnels must not outlive the kubeconfig that opened them.
		if refusal := r.api.Refusal(); refusal != nil {
			r.etcd.Withdraw(refusal)
		}
	} else if wantEtcd {
		if etcdFailure := f.etcd.load(ctx, r.etcd.Subject, confirmed(loader, kubeconfig.Loader.Etcd), r.etcd.Withdraw, r.etcd.Offer); failure == nil {
			failure = etcdFailure
		}
	}
	return failure
}

func (f *refresher) profile(ctx context.Context) (Profile, *keeper.Error) {
	r := f.run
	if r.options.ProfileFor == nil {
		return r.options.Profile, nil
	}
	profile, err := r.options.ProfileFor(ctx, r.cluster.key)
	if err == nil {
		if err = profile.validate(); err != nil {
			return profile, r.api.Errorf(remoteerr.CredentialsInvalid, "the profile from ProfileFor: %w", err)
		}
		return profile, nil
	}
	if !errors.Is(err, remoteerr.ErrConnection) {
		// Not %w: the management cluster's NotFound must not pass for the remote one's.
		err = remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsMissing, fmt.Errorf("ProfileFor: %s", err.Error()))
	}
	return profile, r.api.Blame(err)
}
