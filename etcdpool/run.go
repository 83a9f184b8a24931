package etcdpool

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// run is the live part of a cluster: its credentials, its connections and all
// that works for them. Its context's end stops everything.
type run struct {
	cluster *cluster
	options *Options
	ctx     context.Context
	cancel  context.CancelCauseFunc
	stopped chan struct{}

	api       *apiconn.Conn
	etcd      *etcdconn.Conn
	store     *apicache.Store
	refresher refresher
	tally     tally
	observer  observer
	discovery *discovery // the refresh loop owns it

	used     atomic.Bool // since the idle loop last looked
	idleness idleness

	// From the latest profile.
	apiDial, directDial atomic.Pointer[dialFunc]
	tunnelled           atomic.Bool
}

func newRun(c *cluster) *run {
	p := c.pool
	r := &run{cluster: c, options: &p.options, stopped: make(chan struct{})}
	r.ctx, r.cancel = context.WithCancelCause(p.ctx)
	r.refresher.init(r)
	r.api = apiconn.New(r.ctx, apiconn.Config{
		Settings:      p.settings,
		Hooks:         keeper.Hooks{Reread: r.refresher.soon, OnChange: func() { r.etcd.Notify() }, Meter: r.meter(remoteerr.APIServer)},
		Cluster:       c.key.String(),
		CallTimeout:   r.options.APITimeout,
		QPS:           r.options.QPS,
		Burst:         r.options.Burst,
		UserAgent:     r.options.UserAgent,
		Dialer:        func() dialFunc { return *r.apiDial.Load() },
		WrapTransport: r.options.WrapTransport,
		OnRestore:     c.mapper.Reset,
		OnLink:        r.onAPILink,
	})
	r.etcd = etcdconn.New(r.ctx, etcdconn.Config{
		Settings:    p.settings,
		Hooks:       keeper.Hooks{Reread: r.refresher.soon, OnChange: r.observe, Meter: r.meter(remoteerr.Etcd)},
		Cluster:     c.key.String(),
		CallTimeout: r.options.EtcdTimeout,
		DialOptions: r.options.EtcdDialOptions,
		Dial:        r.dialMember,
		Gate:        r.api.Refusal,
		AwaitAPI:    func(ctx context.Context) { _, _ = r.api.Ready(ctx) }, // The dial meets the same error.
	})
	r.store = c.cache.NewStore(r.ctx, r.api, c.mapper)
	idle := task.NewLoop(r.ctx, r.checkIdle)
	idle.Within(r.options.IdleTimeout / idleChecks)

	p.runs.Add(1)
	context.AfterFunc(r.ctx, func() {
		defer p.runs.Done()
		defer close(r.stopped)
		r.refresher.wait()
		idle.Wait()
		c.releaseSecrets()
		r.stopDiscovery()
		r.etcd.Wait()
		r.api.Wait()
		r.store.Wait()
	})
	return r
}

func (r *run) onAPILink(change apiconn.Change) {
	if change.Replaced {
		r.cluster.mapper.Reset()
		if r.tunnelled.Load() {
			r.etcd.Replaced()
		}
	}
	r.observer.linked(change)
}
