package etcdadmin_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// behindAService returns a pool that knows one address, which leads to any of the members.
func behindAService(t *testing.T, e *testutil.Etcd) (*testutil.Balancer, *etcdpool.Pool) {
	t.Helper()
	var backends []string
	for _, m := range e.Members() {
		backends = append(backends, m.Relay.Addr())
	}
	service := testutil.NewTestBalancer(t, backends...)
	route := etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: service.Addr(), Node: "service"}}, Discover: true}
	return service, newPool(t, testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM)), route)
}

func TestAllMembersBehindOneServiceAreAskedAndCanBeChanged(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	service, pool := behindAService(t, e)
	wantNodes := func(members ...*testutil.Member) {
		t.Helper()
		want := []string{"service"}
		for _, m := range members {
			want = append(want, m.Relay.Addr())
		}
		slices.Sort(want)
		if got := testutil.Must(pool.EtcdNodes(t.Context(), key)); !slices.Equal(got, want) {
			t.Fatalf("got the nodes %v, want %v", got, want)
		}
	}
	wantNodes(e.Members()...)
	admin := etcdadmin.New(pool, etcdadmin.WithNaming(func(member, node string) bool { return member == node }))
	for i, m := range awaitHealthy(t, admin, 3).Members {
		if m.Node != e.Member(i).Relay.Addr() {
			t.Errorf("member %s is reached through %s", m.Name, m.Node)
		}
	}
	wantUnsafe(t, etcdadmin.New(pool).RemoveNode(t.Context(), key, "machine-2"), "WithNaming")

	joining := testutil.Must(e.Prepare())
	id := testutil.Must(admin.AddLearner(t.Context(), key, joining.PeerURL()))
	testutil.NoError(t, joining.Start(t.Context()))
	testutil.Eventually(t, "the promotion", func() error { return admin.Promote(t.Context(), key, id) })
	testutil.Eventually(t, "the removal", func() error { return admin.RemoveNode(t.Context(), key, "cp-2") })
	wantNodes(e.Member(0), e.Member(2), joining)

	service.Close()
	awaitHealthy(t, admin, 3)
}

func TestADiscoveredMemberIsVerified(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		// impostor returns the address to which the third member's URL leads.
		impostor func(*testing.T, *testutil.Etcd) string
		reason   remoteerr.Reason
		says     string
	}{
		"another member": {func(_ *testing.T, e *testutil.Etcd) string { return e.Member(0).Relay.Addr() }, remoteerr.Unreachable, "answers as member"},
		"another cluster": {func(t *testing.T, e *testutil.Etcd) string {
			return testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA()}).Member(0).Relay.Addr()
		}, remoteerr.Unreachable, "answers as member"},
		"another CA": {func(t *testing.T, _ *testutil.Etcd) string {
			return testutil.NewTestEtcd(t, testutil.EtcdOptions{}).Member(0).Relay.Addr()
		}, remoteerr.Untrusted, "unknown authority"},
		"another host's certificate": {func(t *testing.T, e *testutil.Etcd) string {
			return testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA(), ServerNames: []string{"elsewhere"}}).Member(0).Relay.Addr()
		}, remoteerr.Untrusted, "127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
			e.Member(2).Relay.Retarget(tc.impostor(t, e))
			_, pool := behindAService(t, e)
			admin := etcdadmin.New(pool)
			testutil.Eventually(t, "the third member's cause", func() error {
				cause := awaitHealthy(t, admin, 2).Members[2].Cause
				if remoteerr.Classify(cause) != tc.reason || !strings.Contains(cause.Error(), tc.says) {
					return cause
				}
				return nil
			})
		})
	}
}

func TestDiscoveryFollowsAServiceThatIsPointedAtAnotherCluster(t *testing.T) {
	t.Parallel()
	old := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	next := testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: old.CA(), NodePrefix: "new"})
	service, pool := behindAService(t, old)
	admin := etcdadmin.New(pool)
	awaitHealthy(t, admin, 3)
	service.Force(next.Member(0).Relay.Addr())
	service.Cut()
	await(t, admin, next.Member(0).Relay.Addr()+"=Healthy quorum+0")
}

func TestDiscoveryGoesOnIfTheServiceLeadsToALearner(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
	learner := testutil.Must(e.Prepare())
	testutil.Must(e.Member(0).Admin().MemberAddAsLearner(t.Context(), []string{learner.PeerURL()}))
	testutil.NoError(t, learner.Start(t.Context()))
	service, pool := behindAService(t, e)
	service.Force(learner.Relay.Addr(), learner.Relay.Addr(), e.Member(0).Relay.Addr())
	awaitHealthy(t, etcdadmin.New(pool), 2)
}
