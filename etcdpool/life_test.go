package etcdpool_test

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestNewNamesTheBadOption(t *testing.T) {
	t.Parallel()
	route := func(r etcdpool.Route) option { return func(o *etcdpool.Options) { o.Profile.Route = r } }
	direct := func(addresses ...string) option {
		var d etcdpool.Direct
		for _, address := range addresses {
			d.Endpoints = append(d.Endpoints, etcdpool.Endpoint{Address: address})
		}
		return route(d)
	}
	for says, spoil := range map[string]option{
		"Credentials is nil":  func(o *etcdpool.Options) { o.Credentials = nil },
		"has no Reader":       func(o *etcdpool.Options) { o.Credentials = kubeconfig.Secrets{} },
		"DialTimeout is -1s":  func(o *etcdpool.Options) { o.DialTimeout = -time.Second },
		"invalid selector":    route(etcdpool.PortForward{Selector: "a in"}),
		"invalid port":        route(etcdpool.PortForward{Port: 70000}),
		"invalid namespace":   route(etcdpool.PortForward{Namespace: "a/b"}),
		"over TLS only":       direct("http://127.0.0.1:2379"),
		"is not host:port":    direct("127.0.0.1"),
		"holds a user name":   direct("root:secret@127.0.0.1:2379"),
		"2379\" is listed tw": direct("127.0.0.1:2379", "https://127.0.0.1:2379/"),
	} {
		o := etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore()}}
		spoil(&o)
		if _, err := etcdpool.New(o); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("want %q, got %v", says, err)
		}
	}
}

func TestTheAPINeedsNoEtcdSecret(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	wantEqual(t, "state before use", f.status().State, etcdpool.StateIdle)
	testutil.NoError(t, readAPI(t.Context(), f.live()))
	wantEqual(t, "Secrets read", f.secrets.Reads(), 1)
	if status := f.status(); status.LastSuccess.IsZero() || status.LastProbe.IsZero() || status.Err != nil || status.EtcdErr != nil || status.RefreshErr != nil {
		t.Errorf("unexpected status: %+v", status)
	}
}

func TestForgetAndCloseEndKeptClients(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*fixture){
		"Forget": func(f *fixture) { f.pool.Forget(f.Key) },
		"Close":  func(f *fixture) { f.pool.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			live, etcd := f.live(), f.etcd()
			events := etcd.Watch(t.Context(), "key")
			alive := testutil.Must(etcd.KeepAlive(t.Context(), testutil.Must(etcd.Grant(t.Context(), 60)).ID))
			end(f)
			end(f)

			last := <-events
			wantReason(t, last.Err(), remoteerr.Closed)
			for range alive { //nolint:revive // It must end.
			}
			testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
			wantEqual(t, "state", f.status().State, etcdpool.StateIdle)
			if _, err := f.pool.LiveClient(t.Context(), f.Key); name == "Close" {
				wantReason(t, err, remoteerr.Closed, "the pool was closed")
			} else {
				testutil.NoError(t, err)
			}
			wantReason(t, readAPI(t.Context(), live), remoteerr.Closed)
			wantEqual(t, "target", wantReason(t, readEtcd(t.Context(), etcd), remoteerr.Closed).Target, remoteerr.Etcd)
			last = <-etcd.Watch(t.Context(), "key")
			wantReason(t, last.Err(), remoteerr.Closed)
		})
	}
}

func TestCyclesOfUseLeaveNothingBehind(t *testing.T) {
	f := newFixture(t, members(1))
	goroutines := clientGoroutines()
	for i := range 200 {
		switch i % 4 {
		case 1:
			f.Relay().Refuse()
		case 2:
			f.Node(0).Member.Relay.Refuse()
		}
		_, err := f.pool.Etcd(t.Context(), f.Key)
		wantEqual(t, "connected", err == nil, i%4 == 0 || i%4 == 3)
		f.pool.Forget(f.Key)
		f.Relay().Heal()
		f.Node(0).Member.Relay.Heal()
	}
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
	testutil.EventuallyEqual(t, "tunnels", func() int { return f.Node(0).Kubelet.Tunnels().Open }, 0)
	testutil.Eventually(t, "goroutines to end", goroutines.Check)
}

func TestClientsThatAreNeverClosedHoldNothing(t *testing.T) {
	f := newFixture(t, members(1))
	use := func() {
		etcd := f.etcd()
		testutil.NoError(t, readAPI(t.Context(), f.live()))
		testutil.NoError(t, errOf(etcd.KeepAliveOnce(t.Context(), testutil.Must(etcd.Client().Grant(t.Context(), 60)).ID)))
	}
	use()
	testutil.EventuallyEqual(t, "the watch on pods", func() int { return f.API.Count(testutil.Request{User: f.User, Verb: "watch"}) }, 1)
	opened := f.settledSockets()
	goroutines := clientGoroutines()
	for range 200 {
		use()
	}
	testutil.Eventually(t, "goroutines to end", goroutines.Check)
	wantEqual(t, "connections", f.Relay().Accepted(), opened)
}

func TestAKeyNeedsAName(t *testing.T) {
	t.Parallel()
	pool := newPool(t, testutil.NewSecretStore(), libraryLogs.Logger(0))
	if _, err := pool.Etcd(t.Context(), types.NamespacedName{Namespace: "default"}); err == nil || !strings.Contains(err.Error(), "has no name") {
		t.Errorf("got %v", err)
	}
}
