package etcdpool

import (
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
	live      bool          // the next read must bypass caches
	booked    time.Time     // when the read that a failure asked for is due; zero if none
	lastAsked time.Time     // by a failure
	allowance *rate.Limiter // of this cluster

	// The loop's own.
	failures int
	retry    *time.Timer // of a read that failed
	due      time.Time   // of the periodic read
}

// material is the latest that was read of one kind of credentials.
type material[T any] struct {
	newest atomic.Pointer[T]
	// unusable is why the latest read gave nothing, while older credentials stay.
	unusable atomic.Pointer[keeper.Error]
	gone     atomic.Bool // its Secret does not exist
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
		f.loop.Within(0)
	}
}

// now asks for a live read at once, because something has changed.
func (f *refresher) now() {
	f.mu.Lock()
	f.live = true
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
		f.live, f.lastAsked = true, f.booked
	}
	return f.loop.Within(time.Until(f.booked))
}

func (f *refresher) wait() {
	f.loop.Wait()
	f.retry.Stop()
}

func (f *refresher) step(ctx context.Context) time.Duration {
	options := f.run.options
	f.retry.Stop()
	f.mu.Lock()
	live := f.live || !time.Now().Before(f.due)
	f.live, f.booked = false, time.Time{}
	f.mu.Unlock()
	if live {
		f.due = time.Now().Add(task.Jitter(options.RefreshInterval))
	}

	ctx, cancel := context.WithTimeout(ctx, options.DialTimeout)
	defer cancel()
	failure := f.read(ctx, live)
	f.run.observe()

	next := time.Until(f.due)
	if failure == nil {
		f.failures = 0
		if etcd := f.etcd.newest.Load(); etcd != nil && !etcd.RenewAt().IsZero() {
			next = min(next, max(time.Until(etcd.RenewAt()), options.Breaker.Backoff(1)))
		}
		return next
	}
	f.failures++
	backoff := options.Breaker.Backoff(f.failures)
	if gated(failure) {
		return min(next, backoff) // No Secret is read.
	}
	f.retry.Reset(backoff)
	return next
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
func (f *refresher) read(ctx context.Context, live bool) *keeper.Error {
	r, key := f.run, f.run.cluster.key
	profile, failure := f.profile(ctx)
	if failure != nil {
		if failure.Reason == remoteerr.Closed {
			r.cluster.end(failure.Err)
			return nil
		}
		f.api.fail(failure, r.api.Withdraw)
		forEtcd := *failure
		forEtcd.Target = remoteerr.Etcd
		f.etcd.fail(&forEtcd, r.etcd.Withdraw)
		return failure
	}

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
		f.etcd.fail(r.etcd.Errorf(remoteerr.NotManaged, "its profile says that it has no etcd"), r.etcd.Withdraw)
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

// confirmed returns a read that takes no cache's word for a failure.
func confirmed[T any](loader kubeconfig.Loader, read func(kubeconfig.Loader, context.Context, *T) (*T, error)) func(context.Context, *T) (*T, error) {
	return func(ctx context.Context, previous *T) (*T, error) {
		credentials, err := read(loader, ctx, previous)
		if err == nil || loader.Live || ctx.Err() != nil || errors.Is(err, kubeconfig.ErrNotFound) {
			return credentials, err
		}
		loader.Live = true
		return read(loader, ctx, previous)
	}
}

// load reads the credentials and offers them. It returns a failure that is
// worth another try, or nil.
func (m *material[T]) load(ctx context.Context, subject keeper.Subject, read func(context.Context, *T) (*T, error), withdraw func(*keeper.Error), offer func(*T)) *keeper.Error {
	credentials, err := read(ctx, m.newest.Load())
	if m.gone.Store(errors.Is(err, kubeconfig.ErrNotFound)); err == nil {
		m.newest.Store(credentials)
		m.unusable.Store(nil)
		offer(credentials)
		return nil
	}
	failure := subject.Blame(err)
	if m.fail(failure, withdraw); gated(failure) {
		return nil // The layout has no such credentials.
	}
	return failure
}

// fail keeps the credentials in hand, unless they are known to be gone.
func (m *material[T]) fail(failure *keeper.Error, withdraw func(*keeper.Error)) {
	if m.newest.Load() != nil && !gated(failure) && !errors.Is(failure, kubeconfig.ErrNotFound) {
		m.unusable.Store(failure)
		return
	}
	m.newest.Store(nil)
	m.unusable.Store(nil)
	withdraw(failure)
}
