package etcdpool_test

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// withFallback gives a fixture a new pool whose route falls back on the members'
// own addresses. It returns the count of the sockets that are opened to those.
func (f *fixture) withFallback(named bool, options ...option) *atomic.Int32 {
	var dials atomic.Int32
	fallback := &etcdpool.Direct{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	for _, n := range f.Nodes() {
		endpoint := etcdpool.Endpoint{Address: n.Member.Relay.Addr()}
		if named {
			endpoint.Node = n.Name
		}
		fallback.Endpoints = append(fallback.Endpoints, endpoint)
	}
	f.pool.Close()
	f.pool = newPool(f.t, f.secrets, logr.Discard(), append(options, func(o *etcdpool.Options) {
		o.Profile.Route = etcdpool.PortForward{Selector: f.Selector(), Fallback: fallback}
	})...)
	return &dials
}

func TestAFallbackServesAMemberToWhichNoTunnelOpens(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		fault     func(*fixture)
		fallbacks int32
	}{
		"all is well":            {fault: func(*fixture) {}},
		"the kubelet is dead":    {func(f *fixture) { f.Node(0).Kubelet.Stop() }, 1},
		"the kubelet is silent":  {func(f *fixture) { f.Node(0).Kubelet.Relay.Freeze() }, 1},
		"the API server is down": {(*fixture).cutOff, 1},
		"the kubeconfig is gone": {func(f *fixture) { f.secrets.Delete(f.KubeconfigSecret()) }, 1},
		"the pods may not be listed": {func(f *fixture) {
			k := f.Kubeconfig()
			k.Client = testutil.Must(f.API.CA.Client("powerless"))
			f.secrets.Set(f.kubeconfig(k))
		}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			dials := f.withFallback(true)
			tc.fault(f)
			testutil.NoError(t, readEtcd(t.Context(), f.member(0)))
			wantEqual(t, "sockets to the fallback", dials.Load(), tc.fallbacks)
		})
	}
}

func TestAFallbackThatFailsTooGivesBothCauses(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	f.withFallback(true, noTrials)
	f.Node(0).Kubelet.Stop()
	f.Node(0).Member.Stop()
	err := errOf(f.pool.EtcdMember(t.Context(), f.Key, f.Node(0).Name))
	wantEqual(t, "target", wantReason(t, err, remoteerr.Refused, "by the fallback route", "by tunnel (TunnelFailed)").Target, remoteerr.Etcd)
}

func TestThePodsTakeOverFromAFallbackWhenTheAPIServerIsBack(t *testing.T) {
	t.Parallel()
	for name, named := range map[string]bool{"endpoints with nodes": true, "bare addresses": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			f.withFallback(named)
			f.cutOff()
			etcd := f.etcd()
			events := etcd.Watch(t.Context(), "key")
			testutil.Must(etcd.Put(t.Context(), "key", "before"))
			receive(t, events)

			f.Relay().Heal()
			testutil.EventuallyEqual(t, "the pod's tunnel alone serves", func() bool {
				nodes := testutil.Must(f.pool.EtcdNodes(t.Context(), f.Key))
				return slices.Equal(nodes, []string{f.Node(0).Name}) && f.Node(0).Kubelet.Tunnels().WebSocket == 1 && f.Node(0).Member.Relay.Open() == 1
			}, true)
			revision := f.write(1)
			wantEqual(t, "revision on the watch", receive(t, events).Events[0].Kv.ModRevision, revision)
		})
	}
}

func TestAnInvalidFallbackIsRefused(t *testing.T) {
	t.Parallel()
	route := etcdpool.PortForward{Fallback: &etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: "http://cp-1:2379"}}}}
	_, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore()}, Profile: etcdpool.Profile{Route: route}})
	if err == nil || !strings.Contains(err.Error(), "fallback: endpoint 0") {
		t.Errorf("got %v, want the endpoint to be named", err)
	}
}
