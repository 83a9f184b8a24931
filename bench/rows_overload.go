package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	// overloadFactor is how many times the rate limit a crowd asks for.
	overloadFactor = 5
	// overloadLasts is long enough for calls with no deadline to fill the 30 s
	// queue, which takes 8 s.
	overloadLasts = 12 * time.Second
	// burstLasts is left out of the count. The burst itself is gone in 0.4 s.
	burstLasts = 2 * time.Second
	// latencyNoise is how much slower than with no load a call may be, and still
	// count as the same.
	latencyNoise = 1.05
)

// overloads are the kinds of crowd.
var overloads = []struct {
	name, callers string
	deadline      time.Duration // or zero
}{
	{"overload 1s", "1 s deadlines", time.Second},
	{"overload none", "no deadlines", 0},
}

// overload measures each kind of crowd on one cluster, after a baseline of its own.
func (t *trial) overload(ctx context.Context) error {
	p, ok := t.subject.(*pooled)
	if !ok {
		return nil
	}
	config, err1 := p.restConfig(ctx, t.key)
	live, err2 := p.liveClient(ctx, t.key)
	etcd, err3 := p.pool.Etcd(ctx, t.key)
	if err := errors.Join(err1, err2, err3, t.rig.set(Fault{Index: t.endpoint.Index, RTT: 50 * time.Millisecond})); err != nil {
		return err
	}
	calls := overloaded{
		qps: float64(config.QPS),
		api: func(ctx context.Context) error {
			return live.Get(ctx, types.NamespacedName{Name: t.rig.Nodes[0]}, &corev1.Node{})
		},
		etcd: func(ctx context.Context) error {
			_, err := etcd.Get(ctx, "key")
			return err
		},
	}
	return t.profiler.around("overload", func() error {
		for _, kind := range overloads {
			measured, err := calls.measure(ctx, kind.deadline)
			if err != nil {
				return fmt.Errorf("%s: %w", kind.callers, err)
			}
			for name, value := range measured {
				t.figures[kind.name+" "+name] = value
			}
		}
		return nil
	})
}

// overloaded is a cluster's rate limit, and a call to each of its servers.
type overloaded struct {
	qps       float64
	api, etcd func(context.Context) error
}

func (o overloaded) measure(ctx context.Context, deadline time.Duration) (figures, error) {
	callAPI, callEtcd := func() error { return o.api(ctx) }, func() error { return o.etcd(ctx) }
	// The bucket fills during the etcd calls, so these API calls do not wait for it.
	calmEtcd, err1 := timed(60, callEtcd)
	calmAPI, err2 := timed(11, callAPI)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}

	var busyEtcd []float64
	var beside errgroup.Group
	beside.Go(func() error {
		for start := time.Now(); time.Since(start) < overloadLasts; {
			times, err := timed(1, callEtcd)
			if err != nil {
				return fmt.Errorf("calling etcd under load: %w", err)
			}
			busyEtcd = append(busyEtcd, times...)
		}
		return nil
	})
	var c crowd
	err1 = c.run(ctx, o, deadline)
	after, err2 := timed(1, callAPI)
	if err := errors.Join(err1, err2, beside.Wait()); err != nil {
		return nil, err
	}
	allowed := o.qps * (overloadLasts - burstLasts).Seconds()
	return figures{
		"offered": float64(c.offered.Load()) / allowed, "served": float64(c.served.Load()) / allowed,
		"shed": float64(c.shed.Load()), "late": float64(c.late.Load()),
		"etcd": median(busyEtcd), "etcd p99": quantile(busyEtcd, 0.99),
		"calm etcd": median(calmEtcd), "calm etcd p99": quantile(calmEtcd, 0.99),
		"after": after[0], "calm api": median(calmAPI), "token": 1 / o.qps,
	}, nil
}

// crowd counts calls that are made at a steady rate, whether or not earlier ones
// have returned.
type crowd struct {
	offered, served atomic.Int64 // between the burst and the end of the load
	shed, late      atomic.Int64
}

// run returns when all its calls have. Those that still wait at the end are
// cancelled, as when a controller stops, since their queue would take 30 s more.
func (c *crowd) run(ctx context.Context, o overloaded, deadline time.Duration) error {
	present, leave := context.WithCancel(ctx)
	defer leave()
	start := time.Now()
	countInWindow := func(counter *atomic.Int64) {
		if since := time.Since(start); since >= burstLasts && since < overloadLasts {
			counter.Add(1)
		}
	}
	var calls sync.WaitGroup
	var unexpected atomic.Pointer[error]
	interval := time.Duration(float64(time.Second) / (overloadFactor * o.qps))
	for due := interval; due <= overloadLasts && pause(ctx, due-time.Since(start)); due += interval {
		calls.Go(func() {
			countInWindow(&c.offered)
			err := callWithin(present, deadline, o.api)
			switch _, shed := errors.AsType[*remoteerr.OverloadError](err); {
			case err == nil:
				countInWindow(&c.served)
			case shed:
				c.shed.Add(1)
			case errors.Is(err, context.DeadlineExceeded):
				c.late.Add(1)
			case !errors.Is(err, context.Canceled):
				unexpected.CompareAndSwap(nil, &err)
			}
		})
	}
	leave()
	calls.Wait()
	if err := unexpected.Load(); err != nil {
		return fmt.Errorf("calling the API server under load: %w", *err)
	}
	return ctx.Err()
}

// callWithin sets no deadline if it is given zero.
func callWithin(ctx context.Context, deadline time.Duration, call func(context.Context) error) error {
	if deadline == 0 {
		return call(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	return call(ctx)
}
