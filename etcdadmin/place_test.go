package etcdadmin_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestTwoNodesMayLeadToOneMember(t *testing.T) {
	t.Parallel()
	const rest = " cp-2=Healthy cp-3=Healthy quorum+"
	for name, tc := range map[string]struct {
		// The node cp-1 fails as a tunnel does without its API server.
		failsAtOnce, failsLater bool
		stopped                 bool
		want                    string
	}{
		"both answer":                      {want: "cp-1=Healthy" + rest + "1"},
		"one has never answered":           {failsAtOnce: true, want: "address=Healthy" + rest + "1"},
		"one answers no longer":            {failsLater: true, want: "address=Healthy" + rest + "1"},
		"both refuse":                      {stopped: true, want: "cp-1=Unhealthy" + rest + "0"},
		"one refuses and the other failed": {failsAtOnce: true, stopped: true, want: "address=Unhealthy" + rest + "0"},
	} {
		t.Run(name, func(t *testing.T) {
			e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
			address, tunnel := e.Member(0).Relay.Addr(), testutil.NewTestRelay(t, e.Member(0).Relay.Addr())
			var outage atomic.Bool
			outage.Store(tc.failsAtOnce)
			route := etcdpool.Direct{
				Endpoints: []etcdpool.Endpoint{
					{Address: address}, {Address: tunnel.Addr(), Node: "cp-1"},
					{Address: e.Member(1).Relay.Addr(), Node: "cp-2"}, {Address: e.Member(2).Relay.Addr(), Node: "cp-3"},
				},
				Dial: func(ctx context.Context, network, to string) (net.Conn, error) {
					if to == tunnel.Addr() && outage.Load() {
						return nil, remoteerr.New(remoteerr.APIServer, remoteerr.Refused, errors.New("the API server is down"))
					}
					return new(net.Dialer).DialContext(ctx, network, to)
				},
			}
			if tc.stopped {
				e.Member(0).Stop()
				tunnel.Refuse()
			}
			admin := etcdadmin.New(newPool(t, testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM)), route))
			if tc.failsLater {
				await(t, admin, allHealthy)
				outage.Store(true)
				tunnel.Cut()
			}
			await(t, admin, strings.Replace(tc.want, "address", address, 1))
		})
	}
}

func TestAMemberOnManyNodesHasOneVoteOnTheCluster(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
	stray := testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA()}).Member(0)
	nodes := e.Members()
	for _, node := range []string{"x", "y", "z"} {
		nodes = append(nodes, &testutil.Member{Node: node, Relay: stray.Relay})
	}
	admin := etcdadmin.New(direct(t, e.CA(), nodes...))
	const want = "cp-1=Healthy cp-2=Healthy quorum+0 " +
		"ClusterIDMismatch(x) ClusterIDMismatch(y) ClusterIDMismatch(z) NodeWithoutMember(x) NodeWithoutMember(y) NodeWithoutMember(z)"
	await(t, admin, want)
	// The pool has heard all nodes by now, so its own vote decides who confirms the list.
	if r := await(t, admin, want); !r.Linearizable {
		t.Errorf("the pool sends its calls to the stray member: %+v", r)
	}
}
