package etcdpool_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// churn has two controllers fight over the kubeconfig, with the tokens a and b.
func (b *bubble) churn(every time.Duration) {
	secrets := []*corev1.Secret{b.secret("a"), b.secret("b")}
	repeat(b.t, every, func(n int) { b.publish(secrets[n%2]) })
	synctest.Wait()
}

func TestChurnPreventsNoConnection(t *testing.T) {
	for name, before := range map[string]func(*bubble){
		"the first": func(*bubble) {},
		"the one after a revocation": func(b *bubble) {
			b.connect(clusterWithUID("one"))
			b.handle("token", nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t)
				before(b)
				b.handle("a", distant(time.Second))
				b.handle("b", distant(time.Second))
				b.churn(100 * time.Millisecond)
				testutil.NoError(t, b.call())
			})
		})
	}
}

func TestChurnHidesNoOutage(t *testing.T) {
	for _, every := range []time.Duration{100 * time.Millisecond, 3 * time.Second, 8 * time.Second} {
		t.Run(every.String(), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t)
				b.handle("a", clusterWithUID("one"))
				b.handle("b", clusterWithUID("one"))
				b.churn(every)
				testutil.NoError(t, b.call())
				b.handle("a", neverAnswering)
				b.handle("b", neverAnswering)
				// A probe fails within 16 s. Each of two dials may then take 10 s, and a re-read 1 s.
				time.Sleep(37 * time.Second)
				wantEqual(t, "state", b.status().State, etcdpool.StateDown)
			})
		})
	}
}

func TestListsAndTunnelsFinishUnderChurn(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(1))
	f.createLarge(6)
	var secrets []*corev1.Secret
	for range 2 {
		k := f.Kubeconfig()
		k.Client = testutil.Must(f.API.CA.Client(f.User, testutil.MastersGroup))
		secrets = append(secrets, f.kubeconfig(k))
	}
	f.Relay().Delay(25 * time.Millisecond)
	f.Relay().Throttle(slowLink)
	repeat(t, 500*time.Millisecond, func(n int) { f.publish(secrets[n%2]) })

	cached := f.cached()
	testutil.Eventually(t, "a cached read", func() error { return cached.List(t.Context(), &corev1.ServiceAccountList{}) })
	wantEqual(t, "lists", f.lists(), 1)
	testutil.Eventually(t, "an etcd call", func() error { return errOf(f.pool.Etcd(t.Context(), f.Key)) })
	wantEqual(t, "the connection was replaced", f.Relay().Accepted() > 2, true)
}

func TestASilentSignerDoesNotDelayANewKubeconfig(t *testing.T) {
	t.Parallel()
	signing := newStall(t)
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.DialTimeout, o.ConcurrentDials = time.Hour, 1
		o.Profile.Certificate.Signer = func(ctx context.Context, _ kubeconfig.SigningRequest) ([]byte, error) {
			signing.enter()
			<-ctx.Done()
			return nil, ctx.Err()
		}
	})
	live := f.live()
	go func() { _, _ = f.pool.Etcd(t.Context(), f.Key) }()
	signing.await("the signer")
	old := f.Relay()
	testutil.Must(f.MoveEndpoint())
	f.publish(f.KubeconfigSecret())
	old.Refuse()
	old.Cut()
	testutil.Eventually(t, "a call at the new address", func() error { return readAPI(t.Context(), live) })
}
