package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	cutInterval = 2 * time.Second
	// defaultDialTimeout is how long a silent cluster's dial lasts.
	defaultDialTimeout = 10 * time.Second
)

// note keeps the worst and the median of some times.
func (o *outage) note(name string, times []float64) {
	o.figures[name+" worst"], o.figures[name+" median"] = quantile(times, 1), median(times)
	o.figures["samples"] = float64(len(times))
}

// cutHealthy cuts the connections of two healthy clusters again and again, from
// the moment that the others go silent. One uses only its API server. The other
// holds three tunnels as well, so the cuts use up its share of urgent work.
func (o *outage) cutHealthy(ctx context.Context) error {
	plain, tunnelled := healthyKey("api"), healthyKey("etcd")
	if err := errors.Join(o.connectSilent(ctx), o.callAPI(ctx, plain), o.pass(ctx, tunnelled)); err != nil {
		return err
	}
	pause(ctx, cutInterval) // The pool is slower to redial a connection that died young.
	if up := o.countSilent(o.isUp); up < o.clusters {
		return fmt.Errorf("only %d are connected before the silence", up)
	}

	end := o.beginCounting()
	o.dropsSYN.Store(true)
	if err := o.set(Fault{Index: o.flaky.Index, Freeze: true}); err != nil {
		return err
	}
	var apiTimes, etcdTimes []float64
	for start := time.Now(); time.Since(start) < o.lasts; {
		cut := time.Now()
		if err := o.set(Fault{Index: o.steady.Index, Cut: true}); err != nil {
			return err
		}
		var api, etcd float64
		var calls errgroup.Group
		calls.Go(func() (err error) {
			api, err = untilGood(ctx, cut, plain, o.callAPI)
			return err
		})
		calls.Go(func() (err error) {
			etcd, err = untilGood(ctx, cut, tunnelled, o.callEtcd)
			return err
		})
		if err := calls.Wait(); err != nil {
			return err
		}
		apiTimes, etcdTimes = append(apiTimes, api), append(etcdTimes, etcd)
		pause(ctx, cutInterval-time.Since(cut))
	}
	end()
	o.note("api", apiTimes)
	o.note("etcd", etcdTimes)
	// The cuts must have met all that an outage sets off.
	o.figures.setFlag("covered", o.countSilent(wasDialled) == o.clusters && o.countSilent(wasRead) > 0 && o.countSilent(wasRetried) > 0)
	return ctx.Err()
}

func (o *outage) isUp(c *silentCluster) bool { return o.pool.Status(c.key).State.Up() }

// connectSilent connects the clusters that are yet to go silent.
func (o *outage) connectSilent(ctx context.Context) error {
	return each(o.silent, 64, func(c *silentCluster) error {
		if err := o.pool.Connect(c.key); err != nil {
			return err
		}
		return await(ctx, "cluster "+c.key.Name, func() error {
			_, err := o.restConfig(ctx, c.key)
			return err
		})
	})
}

func (o *outage) admitPastSilentTCP(ctx context.Context) error {
	o.dropsSYN.Store(true)
	return o.admitNewcomers(ctx)
}

func (o *outage) admitPastSilentTLS(ctx context.Context) error {
	if err := o.set(Fault{Index: o.flaky.Index, Freeze: true}); err != nil {
		return err
	}
	return o.admitNewcomers(ctx)
}

// admitNewcomers connects one healthy cluster after another, from when the silent
// ones are added until the last of their first dials has timed out.
func (o *outage) admitNewcomers(ctx context.Context) error {
	end := o.beginCounting()
	for _, c := range o.silent {
		if err := o.pool.Connect(c.key); err != nil {
			return err
		}
	}
	if o.awaited {
		defer background(ctx, o.awaitSilent)()
	}
	var apiTimes, etcdTimes []float64
	contended, start := 0, time.Now()
	for lastQueued := start; time.Since(lastQueued) < defaultDialTimeout; {
		if time.Since(start) > patience {
			return fmt.Errorf("only %d have been dialled after %v", o.countSilent(wasDialled), patience)
		}
		queued := o.countSilent(wasDialled) < o.clusters
		api, etcd, err := o.admit(ctx, healthyKey(strconv.Itoa(len(apiTimes))))
		if err != nil {
			return err
		}
		apiTimes, etcdTimes = append(apiTimes, api), append(etcdTimes, etcd)
		if queued {
			contended, lastQueued = contended+1, time.Now()
		}
		// A steady pace would fall into step with the slots, which come free in waves.
		pause(ctx, rand.N(250*time.Millisecond)) //nolint:gosec // No secret.
	}
	end()
	o.note("api", apiTimes)
	o.note("etcd", etcdTimes)
	o.figures["contended"] = float64(contended)
	// The first newcomer finds dials yet to begin even if the slots never fill.
	o.figures.setFlag("covered", contended > 1 && o.countSilent(o.isUp) == 0)
	return ctx.Err()
}

// awaitSilent has a caller wait for each silent cluster once, which ranks its
// work with the newcomers'.
func (o *outage) awaitSilent(ctx context.Context) {
	var wg sync.WaitGroup
	for _, c := range o.silent {
		wg.Go(func() { _ = o.callAPI(ctx, c.key) }) // It is meant to fail.
	}
	wg.Wait()
}
