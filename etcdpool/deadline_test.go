package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// callDeadline decides only how far a call gets before it must return. No check depends on it.
const callDeadline = 150 * time.Millisecond

func TestEveryCallEndsOnItsDeadlineAtEveryStageAndShutdownLeavesNothing(t *testing.T) {
	atEveryStage(t, func(t *testing.T, r *hangRig, waiting flight) {
		held, free := splitCalls(allMethodCalls(), r.stage.holds)
		ctx, cancel := context.WithTimeout(t.Context(), callDeadline)
		defer cancel()
		hurried := r.start(ctx, held)
		for few := range slices.Chunk(onePerMethod(free), 8) { // The front makes a handshake for each request that overlaps.
			r.start(t.Context(), few).want("though the stage does not block it", gotThrough)
		}
		hurried.want("with a deadline", timedOut)
		waiting.wantBlocked()
	})
}

func TestForgetEndsEveryCallAtEveryStage(t *testing.T) {
	atEveryStage(t, func(_ *testing.T, r *hangRig, waiting flight) {
		r.deleted.Store(true)
		r.pool.Forget(r.Key)
		r.wantReleased()
		waiting.without(poolWaits).want("after Forget", wasClosed)
	})
}

// atEveryStage runs a test while all the calls that a stage blocks wait there
// with no deadline. Then it shuts the pool down, with the stage still hanging.
// No limit of the pool's can pass, so a call that misses its cue never returns.
func atEveryStage(t *testing.T, test func(t *testing.T, r *hangRig, waiting flight)) {
	shared := testutil.NewTestCluster(t, members(1))
	for _, stage := range hangStages {
		t.Run(stage.String(), func(t *testing.T) {
			goroutines := clientGoroutines()
			r := newHangRig(t, shared, stage, func(o *etcdpool.Options) {
				noPoolTimeouts(o)
				o.EtcdTimeout = time.Hour
			})
			held, _ := splitCalls(allMethodCalls(), stage.holds)
			waiting := r.start(t.Context(), held)
			r.awaitHang(held)

			test(t, r, waiting)

			testutil.NoError(t, shutDown(t, r.pool))
			r.wantReleased()
			waiting.want("after Shutdown", wasClosed)
			testutil.Eventually(t, "the pool's goroutines end", goroutines.Check)
		})
	}
}

// unbounded are the calls that only their context ends, as contributing/waits.md lists them.
var unbounded = []string{
	"Pool.Subscribe", "Cache.Start", "Cache.WaitForCacheSync", "EtcdClient.Watch", "EtcdClient.KeepAlive", "EtcdClient.Defragment",
	"Clientset.Watch", "Clientset.GetLogs",
}

func TestACallWithNoDeadlineEndsByItselfAtEveryStage(t *testing.T) {
	shared := testutil.NewTestCluster(t, members(1))
	var stages sync.WaitGroup
	defer stages.Wait()
	// The rigs are made one by one, and wait all at once, whatever -parallel says.
	for _, stage := range hangStages {
		ready := make(chan struct{})
		stages.Go(func() {
			next := sync.OnceFunc(func() { close(ready) })
			defer next()
			t.Run(stage.String(), func(t *testing.T) {
				r := newHangRig(t, shared, stage, func(o *etcdpool.Options) {
					noPoolTimeouts(o) // A failed probe must not do the work of a call's own limit.
					o.DialTimeout, o.APITimeout, o.EtcdTimeout = short, short, short
				})
				bounded, _ := splitCalls(allMethodCalls(), func(call methodCall) bool {
					return stage.holds(call) && !slices.Contains(unbounded, call.method())
				})
				calls := r.start(t.Context(), bounded)
				next()
				calls.want("with no deadline", gaveUp)
				r.awaitHang(nil)
				testutil.NoError(t, shutDown(t, r.pool))
				r.wantReleased()
			})
		})
		<-ready
	}
}

func gotThrough(_ methodCall, err error) error {
	if errors.Is(err, remoteerr.ErrConnection) {
		return fmt.Errorf("want an answer, got: %w", err)
	}
	return nil
}

func timedOut(call methodCall, err error) error {
	switch {
	case errors.Is(err, errNoReason):
		return nil
	case !errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("want context.DeadlineExceeded, got: %w", err)
	case call.group&(firstReads|syncedReads) != 0 && hasReason(err, remoteerr.CacheNotSynced) == nil:
		return nil
	}
	return hasReason(err, remoteerr.Timeout)
}

func wasClosed(call methodCall, err error) error {
	// An etcd watch has a last response for the reason.
	if errors.Is(err, errNoReason) && call.method() != "EtcdClient.Watch" {
		return nil
	}
	return hasReason(err, remoteerr.Closed)
}

func gaveUp(call methodCall, err error) error {
	if err == nil && call.group == nodeLists {
		return nil // Once the pool has given up on the signer, it lists the nodes without it.
	}
	if failure, ok := remoteerr.Find(err); !ok || failure.Reason == remoteerr.Closed {
		return fmt.Errorf("want a connection error, got: %w", err)
	}
	return nil
}

func splitCalls(calls []methodCall, matches func(methodCall) bool) (matching, others []methodCall) {
	for _, call := range calls {
		if matches(call) {
			matching = append(matching, call)
		} else {
			others = append(others, call)
		}
	}
	return matching, others
}

// onePerMethod drops the variants of a method that wait for the same things as its first.
func onePerMethod(calls []methodCall) (kept []methodCall) {
	for _, call := range calls {
		if !slices.ContainsFunc(kept, func(other methodCall) bool { return other.method() == call.method() && other.group == call.group }) {
			kept = append(kept, call)
		}
	}
	return kept
}

// A flight is calls that were started together.
type flight struct {
	t     *testing.T
	calls []*startedCall
}

type startedCall struct {
	methodCall
	returned context.Context
	err      error // set before returned ends
}

func (r *hangRig) start(ctx context.Context, calls []methodCall) flight {
	f := flight{t: r.t}
	for _, call := range calls {
		returned, markReturned := context.WithCancel(context.Background())
		started := &startedCall{methodCall: call, returned: returned}
		f.calls = append(f.calls, started)
		go func() {
			defer markReturned()
			started.err = call.run(ctx, r)
		}()
	}
	return f
}

func (f flight) without(group callGroup) flight {
	f.calls = slices.DeleteFunc(slices.Clone(f.calls), func(call *startedCall) bool { return call.group == group })
	return f
}

// want gives the calls a minute to return, and ends the test with all that do not or that fail a check.
func (f flight) want(when string, check func(methodCall, error) error) {
	f.t.Helper()
	patience, cancel := context.WithTimeout(f.t.Context(), time.Minute)
	defer cancel()
	var failures []error
	for _, call := range f.calls {
		select {
		case <-call.returned.Done():
		case <-patience.Done():
		}
		if call.returned.Err() == nil {
			failures = append(failures, fmt.Errorf("%s, %s: it has not returned after a minute", call.name, when))
		} else if err := check(call.methodCall, call.err); err != nil {
			failures = append(failures, fmt.Errorf("%s, %s: %w", call.name, when, err))
		}
	}
	testutil.NoError(f.t, errors.Join(failures...))
}

func (f flight) wantBlocked() {
	f.t.Helper()
	var failures []error
	for _, call := range f.calls {
		if call.returned.Err() != nil {
			failures = append(failures, fmt.Errorf("%s: the stage should block it, and it returned: %w", call.name, call.err))
		}
	}
	testutil.NoError(f.t, errors.Join(failures...))
}

// awaitHang waits until the stage has been reached, by each of the calls that reach it separately.
func (r *hangRig) awaitHang(calls []methodCall) {
	r.t.Helper()
	separate, _ := splitCalls(calls, func(call methodCall) bool { return call.group&r.stage.each != 0 })
	want := max(1, len(separate))
	testutil.EventuallyEqual(r.t, "arrivals at the stage", func() int { return min(r.reached(), want) }, want)
}

func (r *hangRig) wantReleased() {
	r.t.Helper()
	if r.plugin != nil {
		wantEqual(r.t, "whether the plugin lives", r.plugin.alive(), false)
		r.plugin.awaitGone()
	}
	r.awaitNoSockets() // A relay takes a moment to notice.
}

func shutDown(t *testing.T, pool *etcdpool.Pool) error {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	return pool.Shutdown(ctx)
}
