package etcdpool_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func (f *fixture) pod(i int) types.NamespacedName {
	return types.NamespacedName{Namespace: "kube-system", Name: f.Node(i).Pod}
}

func TestTunnelsLastAndAreRedialled(t *testing.T) {
	cluster := members(2)
	cluster.APIServer = testutil.NewTestAPIServer(t, testutil.APIServerOptions{})
	f := newFixture(t, cluster, impatient, func(o *etcdpool.Options) { o.Profile = etcdpool.Kubeadm() })
	f.Node(1).Kubelet.RefuseWebSocket(true)
	clients := f.allMembers()
	served := func(i int) int { n := f.Node(i).Kubelet.Tunnels(); return n.WebSocket + n.SPDY }
	read := func() {
		t.Helper()
		testutil.NoError(t, errors.Join(readEtcd(t.Context(), clients[0]), readEtcd(t.Context(), clients[1])))
	}
	wantEqual(t, "tunnels by WebSocket", f.Node(0).Kubelet.Tunnels().WebSocket, 1)
	wantEqual(t, "tunnels by SPDY", f.Node(1).Kubelet.Tunnels().SPDY, 1)

	time.Sleep(3 * short) // the time that passes is what is tested
	read()
	wantEqual(t, "tunnels", served(0)+served(1), 2)

	testutil.NoError(t, f.API.Restart(t.Context()))
	f.awaitMemberState(0, etcdpool.StateConnected)
	f.awaitMemberState(1, etcdpool.StateConnected)
	read()
	// A server that has just started may be slow, and then attempts run side by side.
	wantEqual(t, "both were redialled", served(0) > 1 && served(1) > 1, true)
	testutil.EventuallyEqual(t, "open tunnels", func() int { return f.Node(0).Kubelet.Tunnels().Open + f.Node(1).Kubelet.Tunnels().Open }, 2)
}

func TestOnlyTheDialerOrProxyKnowsTheWay(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"dialer", "proxy"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			closed := testutil.ClosedAddr(t)
			var f *fixture
			f = newFixture(t, members(1), func(o *etcdpool.Options) {
				if way == "dialer" {
					o.Profile.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
						return new(net.Dialer).DialContext(ctx, network, f.Relay().Addr())
					}
				}
			})
			k := f.Kubeconfig()
			k.Server = "https://" + closed
			if way == "proxy" {
				proxy := testutil.NewTestProxy(t)
				proxy.Route(closed, f.Relay().Addr())
				k.ProxyURL = proxy.URL()
			}
			f.secrets.Set(f.kubeconfig(k))
			testutil.NoError(t, errors.Join(readAPI(t.Context(), f.live()), readEtcd(t.Context(), f.etcd())))
			wantEqual(t, "connections", f.Relay().Accepted(), 2)
		})
	}
}

func TestDialPod(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	dial := func(pod types.NamespacedName, port int) (net.Conn, error) {
		conn, err := f.pool.DialPod(t.Context(), f.Key, pod, port)
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
		}
		return conn, err
	}
	buffer := make([]byte, 1)

	config := testutil.Must(f.Etcd.CA().ClientTLS())
	config.ServerName = "localhost"
	testutil.NoError(t, tls.Client(testutil.Must(dial(f.pod(0), testutil.EtcdPort)), config).HandshakeContext(t.Context()))

	wantReason(t, errOf(testutil.Must(dial(f.pod(0), 1)).Read(buffer)), remoteerr.Refused, "connection refused")
	wantReason(t, errOf(dial(types.NamespacedName{Namespace: "kube-system", Name: "absent"}, 1)), remoteerr.TunnelFailed, `"absent" not found`)
	if _, err := dial(f.pod(0), 0); err == nil || errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("a bad port is the caller's mistake, and got %v", err)
	}

	held := testutil.Must(dial(f.pod(0), testutil.EtcdPort))
	f.pool.Forget(f.Key)
	wantReason(t, errOf(held.Read(buffer)), remoteerr.Closed)
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
}

func TestCancellationEndsAWaitAtEveryStage(t *testing.T) {
	t.Parallel()
	for name, stall := range map[string]func(*fixture) *testutil.Relay{
		"API server": (*fixture).Relay,
		"upgrade":    func(f *fixture) *testutil.Relay { return f.Node(0).Kubelet.Relay },
		"inner TLS":  func(f *fixture) *testutil.Relay { return f.Node(0).Member.Relay },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1), func(o *etcdpool.Options) { o.DialTimeout = time.Hour })
			relay := stall(f)
			relay.Freeze()
			ctx, cancel := context.WithCancel(t.Context())
			result := make(chan error)
			go func() { result <- errOf(f.pool.Etcd(ctx, f.Key)) }()
			testutil.EventuallyEqual(t, "the stalled dial", func() bool { return relay.Accepted() > 0 }, true)
			cancel()
			wantEqual(t, "error", <-result, context.Canceled)

			// The dial is the pool's, and goes on.
			relay.Heal()
			testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
			wantEqual(t, "tunnels", f.Node(0).Member.Relay.Accepted(), 1)
		})
	}
}

// On a stacked control plane, the machine of a removed member is switched off next, and its API server with it.
func TestTunnelsLeaveTheServerOfARemovedMember(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	f.live()
	doomed := testutil.NewTestRelay(t, f.API.Addr())
	f.Relay().Retarget(doomed.Addr())
	f.allMembers()
	f.Relay().Retarget(f.API.Addr())

	admin := etcdadmin.New(f.pool)
	// etcd refuses until the members have been connected for some seconds.
	testutil.Eventually(t, "the member is removed", func() error { return admin.Remove(t.Context(), f.Key, f.Node(2).Member.ID()) })
	testutil.EventuallyEqual(t, "tunnels through that server", doomed.Open, 0)
	doomed.Freeze()
	report, err := admin.Inspect(t.Context(), f.Key)
	testutil.NoError(t, err)
	wantEqual(t, "members", len(report.Members), 2)
	for _, member := range report.Members {
		wantEqual(t, member.Name, member.Health, etcdadmin.Healthy)
	}
}
