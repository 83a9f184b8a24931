package etcdpool_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var stuckCluster = types.NamespacedName{Namespace: "fleet", Name: "stuck"}

// newStuckPool returns a pool with two clusters. That of stuckCluster has a hook
// that ignores its context until release. It must be called in a bubble.
func newStuckPool(t *testing.T) (pool *etcdpool.Pool, release func()) {
	hook := newStall(t)
	pool = newPool(t, testutil.NewSecretStore(), logr.Discard(), func(o *etcdpool.Options) {
		o.ProfileFor = func(_ context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
			if key == stuckCluster {
				hook.enter()
			}
			return etcdpool.Profile{}, nil
		}
	})
	testutil.NoError(t, errors.Join(pool.Connect(types.NamespacedName{Namespace: "fleet", Name: "sound"}), pool.Connect(stuckCluster)))
	hook.await("the hook")
	return pool, hook.release
}

func TestShutdownNamesTheClusterThatAHookHoldsUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		pool, release := newStuckPool(t)
		began := time.Now()
		err := shutDown(t, pool)
		wantEqual(t, "the wait", time.Since(began), time.Minute)
		if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), stuckCluster.String()) {
			t.Fatalf("want the context's error and the cluster's name, got: %v", err)
		}
		wantReason(t, errOf(pool.LiveClient(t.Context(), stuckCluster)), remoteerr.Closed)

		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		wantEqual(t, "a second call wraps its own context's error", errors.Is(pool.Shutdown(cancelled), context.Canceled), true)

		release()
		testutil.NoError(t, shutDown(t, pool))
		testutil.NoError(t, pool.Shutdown(cancelled))
	})
}

func TestSubscriptionsAreClosedWhenShutdownReturns(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		pool, _ := newStuckPool(t)
		var subscriptions []<-chan etcdpool.Event
		for range 100 {
			subscriptions = append(subscriptions, pool.Subscribe(t.Context()))
		}
		synctest.Wait()
		wantEqual(t, "Shutdown gives up", pool.Shutdown(expired()) != nil, true)
		for _, events := range append(subscriptions, pool.Subscribe(t.Context())) {
			select {
			case _, open := <-events:
				wantEqual(t, "an event came after Shutdown", open, false)
			default:
				t.Fatal("a subscription is still open")
			}
		}
	})
}

func TestAllWhoEndAClusterAtOnceWaitForIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		pool, release := newStuckPool(t)
		var returned atomic.Int32
		forget := func() { pool.Forget(stuckCluster) }
		for _, end := range []func(){forget, forget, func() { _ = pool.Shutdown(t.Context()) }} {
			go func() {
				end()
				returned.Add(1)
			}()
			synctest.Wait()
		}
		wantEqual(t, "calls that have returned before the hook", returned.Load(), 0)
		release()
		synctest.Wait()
		wantEqual(t, "calls that have returned after it", returned.Load(), 3)
	})
}
