package main

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

// patience bounds every wait for a condition.
const patience = 3 * time.Minute

// await calls check until it returns nil, ever less often.
func await(ctx context.Context, what string, check func() error) error {
	for start := time.Now(); ; {
		err := check()
		if err == nil {
			return nil
		}
		waited := time.Since(start)
		if waited > patience || !pause(ctx, time.Millisecond+waited/50) {
			return fmt.Errorf("waited %v for %s: %w", waited.Round(time.Second), what, err)
		}
	}
}

// pause reports false if ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// each runs do on all items, at most limit at once, and returns the first error.
func each[T any](items []T, limit int, do func(T) error) error {
	var group errgroup.Group
	group.SetLimit(limit)
	for _, item := range items {
		group.Go(func() error { return do(item) })
	}
	return group.Wait()
}

// timed returns the seconds that each of n calls took.
func timed(n int, call func() error) ([]float64, error) {
	seconds := make([]float64, n)
	for i := range seconds {
		start := time.Now()
		if err := call(); err != nil {
			return nil, err
		}
		seconds[i] = time.Since(start).Seconds()
	}
	return seconds, nil
}

// perCall returns the wall-clock seconds per call, for calls too quick to time
// singly: the median of five rounds, in each of which goroutines share n calls.
func perCall(n, goroutines int, call func() error) (float64, error) {
	share := max(n/goroutines, 1)
	rounds, err := timed(5, func() error {
		return each(make([]struct{}, goroutines), goroutines, func(struct{}) error {
			for range share {
				if err := call(); err != nil {
					return err
				}
			}
			return nil
		})
	})
	return median(rounds) / float64(share*goroutines), err
}

// quantile returns the nearest-rank quantile, or NaN of no samples.
func quantile(samples []float64, q float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	rank := int(math.Ceil(q * float64(len(samples))))
	return slices.Sorted(slices.Values(samples))[max(rank, 1)-1]
}

func median(samples []float64) float64 { return quantile(samples, 0.5) }

// mostWithin returns the most of the sorted times that any one window holds.
func mostWithin(times []time.Time, window time.Duration) float64 {
	most, oldest := 0, 0
	for i, at := range times {
		for at.Sub(times[oldest]) > window {
			oldest++
		}
		most = max(most, i-oldest+1)
	}
	return float64(most)
}

// cpuSeconds is this process's user and system time, without its children's.
func cpuSeconds() float64 {
	var usage syscall.Rusage
	if syscall.Getrusage(syscall.RUSAGE_SELF, &usage) != nil {
		return math.NaN()
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

func allocated() float64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.TotalAlloc)
}

// footprint is what the process holds: live heap plus stacks, and goroutines.
type footprint struct{ bytes, goroutines float64 }

// held collects several times, since that is what empties a sync.Pool and
// shrinks stacks, as it would in a process that runs for long.
func held(ctx context.Context) footprint {
	for range 4 {
		pause(ctx, 100*time.Millisecond)
		runtime.GC()
	}
	goroutines := runtime.NumGoroutine()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return footprint{float64(stats.HeapAlloc + stats.StackInuse), float64(goroutines)}
}

// per returns the growth since before, for each of n things.
func (f footprint) per(before footprint, n int) footprint {
	return footprint{(f.bytes - before.bytes) / float64(n), (f.goroutines - before.goroutines) / float64(n)}
}

// background runs work until the returned function, which waits for it, is called.
func background(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() { work(ctx) })
	return func() {
		cancel()
		wg.Wait()
	}
}
