package main

import (
	"context"
	"fmt"
	"time"
)

// probeInterval is the default, in the pool and in Cluster API.
const probeInterval = 10 * time.Second

// rest measures a fleet with no calls, for each cluster and minute.
func (f *fleet) rest(ctx context.Context, name string, lasts time.Duration) error {
	pause(ctx, probeInterval) // A call puts off the next probe.
	m, err := f.startMeter(name)
	if err != nil {
		return err
	}
	if !pause(ctx, lasts) {
		return ctx.Err()
	}
	m.stopClock()
	return m.record(float64(len(f.keys)) * time.Since(m.began).Minutes())
}

// detect silences a tenth of the clusters, and times how long the pool takes to
// report each as down with no call to help it. Then it brings them back.
func (f *fleet) detect(ctx context.Context) error {
	stopNoting := f.noteDown(ctx)
	defer stopNoting()
	began := time.Now()
	if err := f.servers.apply(Silence, len(f.tenth())); err != nil {
		return err
	}
	if err := await(ctx, "the silence to be noticed", f.checkTenthIsDown); err != nil {
		return err
	}
	pause(ctx, settle) // The last event arrives.
	down := stopNoting()
	var times []float64
	for _, key := range f.tenth() {
		at, announced := down.clusters[key]
		if !announced {
			return fmt.Errorf("cluster %s is down, and no event has said so", key.Name)
		}
		times = append(times, at.Sub(began).Seconds())
	}
	f.figures["detect median"], f.figures["detect worst"] = median(times), quantile(times, 1)

	if err := f.servers.apply(Recover, len(f.tenth())); err != nil {
		return err
	}
	_, err := untilAllWork(ctx, f.tenth(), f.use)
	return err
}

func (f *fleet) checkTenthIsDown() error {
	for _, key := range f.tenth() {
		if f.pool.Status(key).State.Up() {
			return fmt.Errorf("cluster %s is still up", key.Name)
		}
	}
	return nil
}
