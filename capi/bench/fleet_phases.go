package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// useAll uses all keys at once, each until it works, and counts the failures.
func (f *fleet) useAll(ctx context.Context, keys []types.NamespacedName) (failures float64, err error) {
	var failed atomic.Int64
	err = each(keys, len(keys), func(key types.NamespacedName) error {
		return await(ctx, "cluster "+key.Name, func() error {
			err := f.use(ctx, key)
			if err != nil {
				failed.Add(1)
				pause(ctx, 500*time.Millisecond) // A thousand tight loops would starve the dials.
			}
			return err
		})
	})
	return float64(failed.Load()), err
}

func (f *fleet) noteDials(phase string) {
	f.figures[phase+" dials"], f.figures[phase+" peak"], f.figures[phase+" burst"] = f.dials.take()
}

func (f *fleet) connect(ctx context.Context) (err error) {
	before := held(ctx)
	f.dials.take()
	start := time.Now()
	if f.figures["connect failures"], err = f.useAll(ctx, f.all); err != nil {
		return err
	}
	f.figures["connect"] = time.Since(start).Seconds()
	f.noteDials("connect")
	cost := held(ctx).per(before, len(f.all))
	f.figures["bytes"], f.figures["goroutines"] = cost.bytes, cost.goroutines
	sockets, err := f.sockets()
	f.figures["sockets"] = float64(sockets.Open) / float64(len(f.all))
	return err
}

// rest measures the fleet with no calls.
func (f *fleet) rest(ctx context.Context) error {
	// Recent traffic stands in for a probe, so the first seconds are too quiet.
	pause(ctx, 5*time.Second)
	before, err1 := f.requests()
	start, cpu := time.Now(), cpuSeconds()
	pause(ctx, f.idle)
	clusterMinutes := float64(len(f.all)) * time.Since(start).Minutes()
	f.figures["idle cpu"] = (cpuSeconds() - cpu) / clusterMinutes
	after, err2 := f.requests()
	f.figures["idle requests"] = 0
	for kind, n := range after {
		if rate := float64(n-before[kind]) / clusterMinutes; rate > 0 {
			f.idleRequests[kind] = rate
			f.figures["idle requests"] += rate
		}
	}
	return errors.Join(err1, err2, ctx.Err())
}

// sample inspects random healthy clusters at a steady rate, whether or not
// earlier passes have returned, for a window and then until done.
func (f *fleet) sample(ctx context.Context, name string, done func() bool) error {
	var (
		mu       sync.Mutex
		passes   sync.WaitGroup
		times    []float64
		failures []error
	)
	tick := time.NewTicker(10 * time.Millisecond)
	defer tick.Stop()
	start := time.Now()
	for ctx.Err() == nil && (time.Since(start) < f.window || time.Since(start) < patience && !done()) {
		<-tick.C
		passes.Go(func() {
			start := time.Now()
			err := f.pass(ctx, f.healthy[rand.IntN(len(f.healthy))]) //nolint:gosec // No secret.
			seconds := time.Since(start).Seconds()
			mu.Lock()
			defer mu.Unlock()
			times = append(times, seconds)
			if err != nil {
				failures = append(failures, err)
			}
		})
	}
	passes.Wait()
	f.figures[name+" p50"], f.figures[name+" p99"] = median(times), quantile(times, 0.99)
	if len(failures) > 0 {
		return fmt.Errorf("%d of %d passes on healthy clusters failed; the first: %w", len(failures), len(times), failures[0])
	}
	if !done() {
		return errors.New("the pool has not noticed all the silent clusters")
	}
	return ctx.Err()
}

// admit times the first use of one more healthy cluster.
func (f *fleet) admit(ctx context.Context) (float64, error) {
	defer f.pool.Forget(f.newcomer)
	times, err := timed(1, func() error { return f.use(ctx, f.newcomer) })
	return median(times), err
}

// pester inspects each cluster of the tenth about a second after its last pass, as a
// controller would, until it is stopped.
func (f *fleet) pester(ctx context.Context) (stop func()) {
	return background(ctx, func(ctx context.Context) {
		var wg sync.WaitGroup
		for _, key := range f.silent {
			wg.Go(func() {
				for ok := true; ok; ok = pause(ctx, rand.N(2*time.Second)) { //nolint:gosec // No secret.
					_ = f.pass(ctx, key) // It may be meant to fail.
				}
			})
		}
		wg.Wait()
	})
}

// silence samples the healthy clusters with none silent, while a tenth go
// silent under calls, and while that tenth is dialled from nothing.
func (f *fleet) silence(ctx context.Context) error {
	always := func() bool { return true }
	seconds, admitted := f.admit(ctx)
	f.figures["calm newcomer"] = seconds
	stop := f.pester(ctx) // The same calls are made whether that tenth is silent or not.
	if err := errors.Join(admitted, f.sample(ctx, "calm", always), f.setAll(Fault{Freeze: true}, false)); err != nil {
		stop()
		return err
	}
	noticed := 0
	err := f.sample(ctx, "frozen", func() bool {
		for noticed < len(f.silent) && !f.pool.Status(f.silent[noticed]).State.Up() {
			noticed++
		}
		return noticed == len(f.silent)
	})
	stop()
	if err != nil {
		return err
	}

	// First dials compete with healthy clusters for slots, which retries do not.
	f.forgetSilent()
	f.dials.take()
	stop = f.pester(ctx)
	defer stop()
	var wg sync.WaitGroup
	wg.Go(func() {
		pause(ctx, 100*time.Millisecond) // It queues behind the silent ones.
		seconds, admitted = f.admit(ctx)
	})
	err = f.sample(ctx, "dialled", always)
	wg.Wait()
	f.figures["dialled newcomer"] = seconds
	f.noteDials("dialled")
	return errors.Join(err, admitted)
}

func (f *fleet) forgetSilent() {
	for _, key := range f.silent {
		f.pool.Forget(key)
	}
}

// reconnect cuts every connection. It makes no call until the sockets are back,
// so the pace is the pool's own.
func (f *fleet) reconnect(ctx context.Context) (err error) {
	f.forgetSilent() // This skips their back-off.
	if err := f.setAll(Fault{Cut: true}, false); err != nil {
		return err
	}
	if _, err := f.useAll(ctx, f.silent); err != nil {
		return err
	}
	pause(ctx, 2*time.Second) // The pool is slower to redial a connection that died young.

	f.dials.take()
	start := time.Now()
	if err := f.setAll(Fault{Cut: true}, true); err != nil {
		return err
	}
	if err := await(ctx, "the sockets to come back", func() error {
		sockets, err := f.sockets()
		if want := socketsPerCluster * len(f.all); err == nil && sockets.Open < want {
			return fmt.Errorf("%d of %d are open", sockets.Open, want)
		}
		return err
	}); err != nil {
		return err
	}
	f.figures["reconnect sockets"] = time.Since(start).Seconds()
	if f.figures["reconnect failures"], err = f.useAll(ctx, f.all); err != nil {
		return err
	}
	f.figures["reconnect"] = time.Since(start).Seconds()
	f.noteDials("reconnect")
	return nil
}
