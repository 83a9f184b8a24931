package etcdpool_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestABalancerThatAlternatesWithADeadServerLocksNothingOut(t *testing.T) {
	t.Parallel()
	for name, dead := range map[string]func(*fixture) string{
		"it hangs up": func(f *fixture) string { return testutil.ClosedAddr(f.t) },
		"it is silent": func(f *fixture) string {
			relay := testutil.NewTestRelay(f.t, f.API.Addr())
			relay.Freeze()
			return relay.Addr()
		},
		"it has lost the cluster": func(f *fixture) string {
			front := testutil.Must(f.API.NewFront(f.API.CA))
			f.t.Cleanup(front.Close)
			front.Intercept(answers(502, "text/plain", "no backend"))
			return front.Addr()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// With noTrials, only the first try of each can succeed.
			f := newFixture(t, members(1), noTrials)
			f.Relay().Retarget(testutil.NewTestBalancer(t, f.API.Addr(), dead(f)).Addr())
			f.live()
			testutil.NoError(t, readEtcd(t.Context(), f.etcd()))

			k := f.Kubeconfig()
			k.Client = testutil.Must(f.API.CA.Client(f.User, testutil.MastersGroup))
			f.publish(f.kubeconfig(k))
			testutil.EventuallyEqual(t, "the new certificate is in use", func() bool {
				return bytes.Equal(testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).CertData, k.Client.CertPEM)
			}, true)
		})
	}
}

func TestABalancerWithNoServerIsNamedAsTheLikelyCause(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), noTrials)
	balancer := testutil.NewTestBalancer(t)
	k := f.Kubeconfig()
	k.Server = balancer.URL()
	f.secrets.Set(f.kubeconfig(k))
	wantReason(t, errOf(f.pool.LiveClient(t.Context(), f.Key)), remoteerr.Unreachable, "no ready server", "quorum")
	wantEqual(t, "sockets tried", balancer.Accepted(), 3)
}

func TestAnIdleClusterCostsOneRequestForEachProbe(t *testing.T) {
	t.Parallel()
	const interval = 200 * time.Millisecond
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.ProbeInterval, o.ProbeTimeout = interval, time.Hour })
	f.live()
	testutil.EventuallyEqual(t, "probes", func() bool { return f.API.Count(testutil.Request{User: f.User}) > 5 }, true)
	for _, request := range f.API.Requests(testutil.Request{User: f.User}) {
		wantEqual(t, "request", request.URI, probePath)
	}
	wantEqual(t, "sockets", f.Relay().Accepted(), 1)
}
