package etcdpool_test

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The default rate limit.
const defaultQPS, defaultBurst = 20, 30

func rateLimited(o *etcdpool.Options) { o.QPS = 0 }

func isShed(err error) bool {
	overload, ok := errors.AsType[*remoteerr.OverloadError](err)
	return ok && overload.RetryAfter > 0 && overload.Name != "" && !errors.Is(err, remoteerr.ErrConnection)
}

// callWithin is call with a deadline, unless that is 0.
func (b *bubble) callWithin(deadline time.Duration) error {
	if deadline == 0 {
		return b.call()
	}
	ctx, cancel := context.WithTimeout(b.t.Context(), deadline)
	defer cancel()
	return b.callTo(ctx, b.Key)
}

func TestOverloadIsShedAtOnceAndTheLimitIsServed(t *testing.T) {
	for name, tc := range map[string]struct{ deadline, latency time.Duration }{
		"no deadline":                      {0, 50 * time.Millisecond},
		"a deadline":                       {time.Second, 50 * time.Millisecond},
		"a deadline that is hardly enough": {time.Second, 600 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				const seconds = 15
				registry := prometheus.NewPedanticRegistry()
				b := newBubble(t, rateLimited, func(o *etcdpool.Options) { o.Metrics = registry })
				b.connect(distant(tc.latency))

				var served, shed atomic.Int32
				var callers sync.WaitGroup
				defer callers.Wait()
				for range seconds * 5 * defaultQPS {
					callers.Go(func() {
						switch took, err := timed(func() error { return b.callWithin(tc.deadline) }); {
						case err == nil:
							served.Add(1)
						case isShed(err):
							shed.Add(1)
							if took > 0 || errors.Is(err, context.DeadlineExceeded) != (tc.deadline != 0) {
								t.Errorf("shed after %v: %v", took, err)
							}
						case tc.latency < tc.deadline/2: // Otherwise the first few are sent before the latency is known.
							t.Errorf("neither served nor shed: %v", err)
						}
					})
					time.Sleep(time.Second / (5 * defaultQPS))
				}
				if got := served.Load(); got < seconds*defaultQPS*9/10 || got > seconds*defaultQPS+defaultBurst {
					t.Errorf("served %d calls in %d s", got, seconds)
				}
				_, queued := scrape(registry, "etcdpool_queued_calls{")
				wantEqual(t, "the queue shows", queued > 0 || tc.latency > tc.deadline/2 && tc.deadline != 0, true)
				callers.Wait()

				took, err := timed(b.call)
				testutil.NoError(t, err)
				wantEqual(t, "the next call is prompt", took <= tc.latency+time.Second/defaultQPS, true)
				_, counted := scrape(registry, "etcdpool_shed_calls_total{")
				wantEqual(t, "shed calls", int32(counted), shed.Load())
				wantEqual(t, "some are shed", counted > 0, true)
				wantEqual(t, "state", b.status().State, etcdpool.StateConnected)
			})
		})
	}
}

func TestMaxQueueWaitDecidesHowMuchOfABurstIsServed(t *testing.T) {
	const burst = 800
	for name, tc := range map[string]struct {
		limit, deadline time.Duration
		served          int32
	}{
		"the default":                  {0, 0, defaultBurst + 30*defaultQPS},
		"the default, long deadlines":  {0, time.Minute, burst},
		"a short one":                  {time.Second, 0, defaultBurst + defaultQPS},
		"a short one, long deadlines":  {time.Second, time.Minute, defaultBurst + defaultQPS},
		"a long one":                   {time.Minute, 0, burst},
		"none":                         {-1, 0, burst},
		"none, and deadlines of 21 s":  {-1, 21 * time.Second, defaultBurst + 20*defaultQPS},
		"the longest that can be said": {1<<63 - 1, 0, burst},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t, rateLimited, func(o *etcdpool.Options) { o.MaxQueueWait = tc.limit })
				b.connect(distant(time.Millisecond))
				var served atomic.Int32
				var callers sync.WaitGroup
				for range burst {
					callers.Go(func() {
						if err := b.callWithin(tc.deadline); err == nil {
							served.Add(1)
						} else if !isShed(err) {
							t.Error(err)
						}
					})
				}
				callers.Wait()
				wantEqual(t, "served", served.Load(), tc.served)
			})
		})
	}
}

func TestSlowCallsOfThePastShedNoBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t, rateLimited)
		b.connect(forCallers(distant(4 * time.Second)))
		for range 25 {
			testutil.NoError(t, b.call())
		}
		b.handle("token", distant(time.Millisecond))
		time.Sleep(10 * time.Second)
		var callers sync.WaitGroup
		for range 100 {
			callers.Go(func() {
				if err := b.callWithin(5 * time.Second); err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
	})
}

func TestAQueueEmptiesAtOnceWhenWaitingIsNoUse(t *testing.T) {
	for name, tc := range map[string]struct {
		happen func(*bubble, context.CancelFunc)
		is     error
	}{
		"the callers give up":      {func(_ *bubble, cancel context.CancelFunc) { cancel() }, context.Canceled},
		"the cluster is forgotten": {func(b *bubble, _ context.CancelFunc) { b.pool.Forget(b.Key) }, remoteerr.ErrConnection},
		"the cluster goes down":    {func(b *bubble, _ context.CancelFunc) { b.handle("token", answering(http.StatusBadGateway)) }, remoteerr.ErrConnection},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t, rateLimited)
				b.connect(clusterWithUID("one"))
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				var failed atomic.Int32
				for range 500 {
					go func() {
						if errors.Is(b.callTo(ctx, b.Key), tc.is) {
							failed.Add(1)
						}
					}()
				}
				synctest.Wait()
				tc.happen(b, cancel)
				b.settle()
				wantEqual(t, "failed calls", failed.Load(), 500-defaultBurst)

				// They have left no debt.
				b.handle("mended", clusterWithUID("one"))
				b.publish(b.secret("mended"))
				synctest.Wait()
				took, err := timed(b.call)
				testutil.NoError(t, err)
				wantEqual(t, "the next call's wait", took, 0)
			})
		})
	}
}

func TestThePoolsOwnRequestsGoAheadOfAFullQueue(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	f := newCacheFixture(t, members(1), func(o *etcdpool.Options) { o.QPS, o.Burst, o.MaxQueueWait, o.Metrics = 4, 1, -1, registry })
	clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
	ctx, cancel := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer cancel()
	for range 600 { // That is far more than any wait of the pool's.
		callers.Go(func() { _ = clientset.CoreV1().RESTClient().Get().AbsPath("/version").Do(ctx) })
	}
	testutil.EventuallyEqual(t, "a long queue", func() bool { _, n := scrape(registry, "etcdpool_queued_calls{"); return n > 400 }, true)

	testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
	testutil.NoError(t, f.cached().List(t.Context(), &corev1.ServiceAccountList{}))
}
