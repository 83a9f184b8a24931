package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	// fleetPatience bounds a wait for a whole fleet.
	fleetPatience = 10 * time.Minute
	// retryAfter keeps thousands of callers that fail from starving the dials.
	retryAfter = 500 * time.Millisecond
)

// untilAllWork makes a call for all keys at once, each until it works, and counts the failures.
func untilAllWork(ctx context.Context, keys []types.NamespacedName, call func(context.Context, types.NamespacedName) error) (float64, error) {
	var failures atomic.Int64
	began := time.Now()
	err := each(keys, len(keys), func(key types.NamespacedName) error {
		for {
			err := call(ctx, key)
			if err == nil {
				return nil
			}
			if failures.Add(1) == 1 {
				progress("the first call to be repeated: " + err.Error())
			}
			if waited := time.Since(began); waited > fleetPatience || !pause(ctx, retryAfter) {
				return fmt.Errorf("waited %v for cluster %s: %w", waited.Round(time.Second), key.Name, err)
			}
		}
	})
	return float64(failures.Load()), err
}

func (f *fleet) connect(ctx context.Context) error {
	return f.connectAfter(ctx, "connect", func() error { return nil })
}

func (f *fleet) reconnectAfter(name string, action Action) func(context.Context) error {
	return func(ctx context.Context) error {
		return f.connectAfter(ctx, name, func() error { return f.servers.apply(action, len(f.keys)) })
	}
}

// connectAfter measures from an event until each cluster has had a linearizable
// pass, and its Node informer has a new watch.
func (f *fleet) connectAfter(ctx context.Context, name string, event func() error) error {
	stopNoting := f.noteDown(ctx)
	defer stopNoting()
	m, err := f.startMeter(name)
	if err != nil {
		return err
	}
	if err := event(); err != nil {
		return err
	}
	var wrong atomic.Int64
	f.figures[name+" failures"], err = untilAllWork(ctx, f.keys, func(ctx context.Context, key types.NamespacedName) error {
		err := f.use(ctx, key)
		if err != nil && !errors.Is(err, remoteerr.ErrConnection) && wrong.Add(1) == 1 {
			progress("the first failure that is no connection error: " + err.Error())
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := await(ctx, "the informers' watches", func() error { return f.checkWatches(m.before) }); err != nil {
		return err
	}
	m.stopClock()

	pause(ctx, settle) // Late dials and requests count too.
	if err := m.record(float64(len(f.keys))); err != nil {
		return err
	}
	down := stopNoting()
	f.figures[name+" wrong"] = float64(wrong.Load())
	f.figures[name+" down"], f.figures[name+" member down"] = float64(len(down.clusters)), float64(len(down.members))
	return ctx.Err()
}

// checkWatches fails unless each cluster has been asked for a watch on its Nodes
// since before. A cached read does not show that.
func (f *fleet) checkWatches(before Tally) error {
	now, err := f.servers.tally()
	if err != nil {
		return err
	}
	if watches := now.Requests["watch nodes"] - before.Requests["watch nodes"]; watches < len(f.keys) {
		return fmt.Errorf("there are %d for %d clusters", watches, len(f.keys))
	}
	for i := range min(len(now.Clusters), len(f.keys)) {
		if now.Clusters[i].NodeWatches == before.Clusters[i].NodeWatches {
			return fmt.Errorf("cluster %s has none", f.keys[i].Name)
		}
	}
	return nil
}

// downs has the time at which each cluster, or a member of it, first went down.
type downs struct {
	clusters, members map[types.NamespacedName]time.Time
}

// noteDown follows the pool's events until stop is called, which may be repeated.
func (f *fleet) noteDown(ctx context.Context) (stop func() downs) {
	seen := downs{map[types.NamespacedName]time.Time{}, map[types.NamespacedName]time.Time{}}
	byType := map[etcdpool.EventType]map[types.NamespacedName]time.Time{
		etcdpool.EventDisconnected: seen.clusters, etcdpool.EventMemberDown: seen.members,
	}
	ctx, cancel := context.WithCancel(ctx)
	events := f.pool.Subscribe(ctx)
	wait := background(ctx, func(context.Context) {
		for e := range events {
			if times := byType[e.Type]; times != nil && times[e.Cluster].IsZero() {
				times[e.Cluster] = time.Now()
			}
		}
	})
	return func() downs {
		cancel()
		wait()
		return seen
	}
}
