package etcdpool_test

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// crowdSize is as many clusters for each of two slots as 2,500 are for each of 64.
const crowdSize = 80

// crowded has the default timings, and limits that suit crowdSize.
func crowded(o *etcdpool.Options) {
	o.ConcurrentDials, o.RefreshQPS, o.Breaker = 2, 2, breaker.Options{}
}

func crowdKeys() (keys []types.NamespacedName) {
	for i := range crowdSize {
		keys = append(keys, types.NamespacedName{Namespace: "crowd", Name: strconv.Itoa(i)})
	}
	return keys
}

// gather has the pool connect to a crowd of clusters that answer alike.
func (b *bubble) gather(handler http.HandlerFunc) {
	b.handle("crowd", handler)
	for _, key := range crowdKeys() {
		b.secrets.Set(b.secretOf(key, "crowd"))
		testutil.NoError(b.t, b.pool.Connect(key))
	}
}

// repeat calls f every so often until the test ends.
func repeat(t *testing.T, every time.Duration, f func(n int)) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for n := 0; t.Context().Err() == nil; n++ {
			f(n)
			task.Pause(t.Context(), every, nil)
		}
	})
}

var crowds = map[string]func(*bubble){
	"silent from the start": func(b *bubble) { b.gather(neverAnswering) },
	"going silent": func(b *bubble) {
		b.gather(clusterWithUID("one"))
		b.settle()
		b.handle("crowd", neverAnswering)
	},
	"going silent while callers wait": func(b *bubble) {
		b.gather(clusterWithUID("one"))
		b.settle()
		b.handle("crowd", neverAnswering)
		for _, key := range crowdKeys() {
			repeat(b.t, time.Second, func(int) { _ = b.callTo(b.t.Context(), key) })
		}
	},
	"unknown": func(b *bubble) {
		for _, key := range crowdKeys() {
			testutil.NoError(b.t, b.pool.Connect(key))
		}
	},
	"unknown and forgotten": func(b *bubble) {
		for _, key := range crowdKeys() {
			testutil.NoError(b.t, b.pool.Connect(key))
		}
		b.settle()
		for _, key := range crowdKeys() {
			b.pool.Forget(key)
		}
	},
	"churning": func(b *bubble) {
		b.handle("other", distant(200*time.Millisecond))
		b.gather(distant(200 * time.Millisecond))
		for _, key := range crowdKeys() {
			secrets := []*corev1.Secret{b.secretOf(key, "other"), b.secretOf(key, "crowd")}
			repeat(b.t, time.Second, func(n int) { b.publish(secrets[n%2]) })
		}
	},
}

func TestACrowdDoesNotDelayAHealthyCluster(t *testing.T) {
	for name, arrive := range crowds {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t, crowded)
				b.connect(clusterWithUID("one"))
				arrive(b)
				for n, token := 0, "token"; n < 5; n++ {
					time.Sleep(5 * time.Second)
					// Its token is revoked, and only a re-read finds the next. That takes a turn, two reads and two dials.
					b.handle(token, answering(http.StatusUnauthorized))
					token = "token-" + strconv.Itoa(n)
					b.handle(token, clusterWithUID("one"))
					b.secrets.Set(b.secret(token))
					if took, err := timed(b.call); err != nil || took >= 2*time.Second {
						t.Fatalf("the call after revocation %d took %v: %v", n, took, err)
					}

					newcomer := types.NamespacedName{Namespace: "default", Name: token}
					b.secrets.Set(b.secretOf(newcomer, token))
					if took, err := timed(func() error { return b.callTo(t.Context(), newcomer) }); err != nil || took >= 2*time.Second {
						t.Fatalf("the first call to newcomer %d took %v: %v", n, took, err)
					}
					b.pool.Forget(newcomer)
				}
			})
		})
	}
}

func TestAClusterThatHasWorkedIsNotStuckBehindNewOnesThatCallersWaitFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t, crowded)
		b.connect(clusterWithUID("one"))
		b.gather(neverAnswering)
		for _, key := range crowdKeys() {
			repeat(t, time.Second, func(int) { _ = b.callTo(t.Context(), key) })
		}
		time.Sleep(time.Second)
		b.handle("next", clusterWithUID("one"))
		b.publish(b.secret("next"))
		time.Sleep(time.Second)
		wantEqual(t, "the new token is tried", b.requestsWith("next") > 0, true)
	})
}

func TestACallerGetsARestlessClusterAheadOfThoseThatWentSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t, crowded)
		b.connect(clusterWithUID("one"))
		crowds["going silent"](b)
		repeat(t, 100*time.Millisecond, func(int) { b.pool.Refresh(b.Key) })
		time.Sleep(14 * time.Second) // Their probes have failed, and their dials are queued.
		b.handle("token", nil)
		b.handle("next", clusterWithUID("one"))
		b.publish(b.secret("next"))
		if took, err := timed(b.call); err != nil || took >= 2*time.Second {
			t.Fatalf("after %v: %v", took, err)
		}
	})
}

func TestAClusterThatACallerWaitsForGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		registry := prometheus.NewPedanticRegistry()
		b := newBubble(t, crowded, func(o *etcdpool.Options) { o.Metrics = registry })
		b.handle("token", clusterWithUID("one"))
		b.secrets.Set(b.secret("token"))
		// Two silent ones fill the slots. The cluster comes next, and then the crowd.
		b.handle("crowd", neverAnswering)
		for _, key := range []types.NamespacedName{{Name: "first"}, {Name: "second"}, b.Key} {
			if key != b.Key {
				b.secrets.Set(b.secretOf(key, "crowd"))
			}
			testutil.NoError(t, b.pool.Connect(key))
			synctest.Wait()
		}
		b.gather(neverAnswering)
		_, queued := scrape(registry, "etcdpool_queued_jobs{", "limit=ConcurrentDials,")
		wantEqual(t, "the queue shows", queued > crowdSize/2, true)
		took, err := timed(b.call)
		testutil.NoError(t, err)
		wantEqual(t, "it waits for one slot", took <= 250*time.Millisecond, true)
	})
}

func TestTheManagementClusterGetsNoStampede(t *testing.T) {
	for name, tc := range map[string]struct {
		readTakes time.Duration
		// atMost is for 15 s: two slots for 1.5 s each, for both kinds of work; or
		// each cluster's first read, and RefreshQPS with its burst.
		atMost int32
	}{
		"it is silent":         {time.Hour, 2 * 2 * 11},
		"it has no such thing": {0, crowdSize + 2*15 + 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				var reads atomic.Int32
				b := newBubble(t, crowded, func(o *etcdpool.Options) {
					o.Credentials = kubeconfig.SourceFunc(func(ctx context.Context, _ kubeconfig.Request) (map[string][]byte, error) {
						reads.Add(1)
						task.Pause(ctx, tc.readTakes, nil)
						return nil, cmp.Or(ctx.Err(), kubeconfig.ErrNotFound)
					})
				})
				b.gather(neverAnswering)
				time.Sleep(15 * time.Second)
				if got := reads.Load(); got > tc.atMost || got < tc.atMost/4 {
					t.Errorf("got %d reads, want up to %d", got, tc.atMost)
				}
			})
		})
	}
}
