package main

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// passInterval makes 100 passes a second.
	passInterval = 10 * time.Millisecond
	// tenthInterval is how often each cluster of the tenth is inspected.
	tenthInterval = 10 * time.Second
)

func (f *fleet) sampleCalm(ctx context.Context) error { return f.sample(ctx, "calm") }

// sampleSilent begins as the tenth goes silent. It leaves them so.
func (f *fleet) sampleSilent(ctx context.Context) error {
	if err := f.servers.apply(Silence, len(f.tenth())); err != nil {
		return err
	}
	err := f.sample(ctx, "silent")
	f.figures.setFlag("silent noticed", f.checkTenthIsDown() == nil)
	return err
}

// sample inspects random clusters outside the tenth for a window. A pass is timed
// from when it was due, and one that fails takes for ever. The tenth gets the
// same calls whether it is silent or not.
func (f *fleet) sample(ctx context.Context, name string) error {
	tenth, healthy := f.tenth(), f.keys[len(f.tenth()):]
	m, err := f.startMeter(name)
	if err != nil {
		return err
	}
	stop := func() {}
	if len(tenth) > 0 {
		stop = background(ctx, func(ctx context.Context) {
			steadily(ctx, math.MaxInt, tenthInterval/time.Duration(len(tenth)), func(i int, _ time.Time) {
				_ = f.pass(ctx, tenth[i%len(tenth)]) // It may be meant to fail.
			})
		})
	}
	var firstFailure sync.Once
	times := make([]float64, max(f.window/passInterval, 1))
	steadily(ctx, len(times), passInterval, func(i int, due time.Time) {
		err := f.pass(ctx, healthy[rand.IntN(len(healthy))]) //nolint:gosec // No secret.
		times[i] = time.Since(due).Seconds()
		if err != nil {
			times[i] = math.Inf(1)
			firstFailure.Do(func() { progress("the first pass to fail: " + err.Error()) })
		}
	})
	stop()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	m.stopClock()
	f.figures.noteLatency(name, times)
	return m.record(float64(len(times)))
}

func (f figures) noteLatency(name string, times []float64) {
	f[name+" passes"], f[name+" p50"], f[name+" p99"], f[name+" failures"] = float64(len(times)), median(times), quantile(times, 0.99), 0
	for _, seconds := range times {
		if math.IsInf(seconds, 1) {
			f[name+" failures"]++
		}
	}
}

// steadily starts n calls at even intervals, whether or not earlier ones have
// returned, and waits for them. It starts no more once ctx has ended.
func steadily(ctx context.Context, n int, interval time.Duration, call func(i int, due time.Time)) {
	var calls sync.WaitGroup
	defer calls.Wait()
	began := time.Now()
	for i := range n {
		due := began.Add(time.Duration(i) * interval)
		if !pause(ctx, time.Until(due)) {
			return
		}
		calls.Go(func() { call(i, due) })
	}
}
