package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func three(t *testing.T, options ...etcdadmin.Option) (*testutil.Etcd, *etcdadmin.Admin) {
	t.Helper()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	admin := etcdadmin.New(direct(t, e.CA(), e.Members()...), options...)
	await(t, admin, allHealthy)
	return e, admin
}

func TestHealthyClusterIsDescribedInOneRoundTripWithoutWriting(t *testing.T) {
	e, admin := three(t)
	leader, err := e.Leader(t.Context())
	testutil.NoError(t, err)
	before := await(t, admin, allHealthy)

	const roundTrip = 800 * time.Millisecond
	for _, m := range e.Members() {
		m.Relay.Delay(roundTrip / 2)
	}
	began := time.Now()
	r, err := admin.Inspect(t.Context(), key)
	testutil.NoError(t, err)
	if took := time.Since(began); took >= 2*roundTrip {
		t.Errorf("took %v, with a round trip of %v", took, roundTrip)
	}
	if summary(r) != allHealthy || !r.Linearizable || r.Leader != leader.ID() || r.ClusterID == 0 {
		t.Errorf("got %+v", r)
	}
	for i, m := range r.Members {
		want := e.Member(i)
		if m.ID != want.ID() || m.Name != want.Name || m.Cause != nil || !m.Answered || m.Version == "" || m.Latency < roundTrip ||
			m.DBSizeInUse == 0 || m.DBSize < m.DBSizeInUse || m.RaftIndex == 0 ||
			!slices.Equal(m.PeerURLs, []string{want.PeerURL()}) || !slices.Equal(m.ClientURLs, []string{want.Relay.URL()}) {
			t.Errorf("got %+v", m)
		}
		if m.ID == r.Leader && m.RaftIndex != before.Members[i].RaftIndex {
			t.Errorf("the log grew from %d to %d", before.Members[i].RaftIndex, m.RaftIndex)
		}
	}
}

func TestStoppedMembersAreUnhealthyUntilNobodyCanList(t *testing.T) {
	t.Parallel()
	e, admin := three(t)

	e.Member(0).Stop()
	const oneDown = "cp-1=Unhealthy cp-2=Healthy cp-3=Healthy quorum+0"
	wantReason(t, await(t, admin, oneDown).Members[0].Cause, remoteerr.Refused)
	await(t, etcdadmin.New(direct(t, e.CA(), e.Members()...)), oneDown)

	e.Member(1).Stop()
	began := time.Now()
	r, err := admin.Inspect(t.Context(), key)
	testutil.NoError(t, err)
	if took := time.Since(began); took > 5*time.Second || r.Quorum || r.Linearizable || !r.Members[2].Answered {
		t.Errorf("without a quorum, got after %v: %+v", took, r)
	}
	await(t, admin, "cp-1=Unhealthy cp-2=Unhealthy cp-3=Unhealthy")

	e.Member(2).Stop()
	testutil.Eventually(t, "all members refuse", func() error {
		r, err = admin.Inspect(t.Context(), key)
		if summary(r) != "cp-1=Unhealthy cp-2=Unhealthy cp-3=Unhealthy" {
			return errors.New(summary(r))
		}
		return nil
	})
	wantReason(t, err, remoteerr.Refused)
}

func TestSilentMemberIsWaitedForOnce(t *testing.T) {
	t.Parallel()
	const grace = 700 * time.Millisecond
	for name, leads := range map[string]bool{"leader": true, "follower": false} {
		t.Run(name, func(t *testing.T) {
			e, admin := three(t, etcdadmin.WithGrace(grace))
			leader := e.Member(1)
			if leads {
				leader = e.Member(0)
			}
			testutil.NoError(t, e.MoveLeader(t.Context(), leader))
			for range 2 { // A member that has recovered is waited for again.
				await(t, admin, allHealthy)
				e.Member(0).Relay.Freeze()
				for pass := range 3 {
					began := time.Now()
					r, err := admin.Inspect(t.Context(), key)
					testutil.NoError(t, err)
					if took := time.Since(began); (took >= grace) != (pass == 0) || took > 4*time.Second {
						t.Errorf("pass %d took %v", pass, took)
					}
					if got := summary(r); got != "cp-1=Unknown cp-2=Healthy cp-3=Healthy quorum+0" {
						t.Fatalf("pass %d: got %s", pass, got)
					}
					wantReason(t, r.Members[0].Cause, remoteerr.Timeout)
				}
				e.Member(0).Relay.Heal()
			}
		})
	}
}

func TestMemberThatNeverStartedIsListed(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
	voter, learner := e.Member(0), testutil.Must(e.Prepare())
	added, err := voter.Admin().MemberAddAsLearner(t.Context(), []string{learner.PeerURL()})
	testutil.NoError(t, err)
	admin := etcdadmin.New(direct(t, e.CA(), voter, learner))

	r := await(t, admin, "cp-1=Healthy =Unhealthy quorum+0 MemberNeverStarted() NodeWithoutMember(cp-2)")
	if m := r.Members[1]; m.ID != added.Member.ID || !m.Learner || len(m.PeerURLs) != 1 {
		t.Errorf("got %+v", m)
	}
}

func TestRunningLearnerIsHealthyAndNoVoter(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
	voter, learner := e.Member(0), testutil.Must(e.Prepare())
	_, err := voter.Admin().MemberAddAsLearner(t.Context(), []string{learner.PeerURL()})
	testutil.NoError(t, err)
	testutil.NoError(t, learner.Start(t.Context()))
	admin := etcdadmin.New(direct(t, e.CA(), voter, &testutil.Member{Node: "a-first", Relay: learner.Relay}))
	if r := await(t, admin, "cp-1=Healthy a-first=Healthy quorum+0"); !r.Members[1].Learner || !r.Linearizable {
		t.Errorf("got %+v", r)
	}

	// A learner gives its status and no list.
	voter.Stop()
	r, err := admin.Inspect(t.Context(), key)
	if !errors.Is(err, remoteerr.ErrConnection) || len(r.Members) != 2 || !r.Members[0].Answered {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestMemberOfAnotherClusterIsFound(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	other := testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA()})
	admin := etcdadmin.New(direct(t, e.CA(), other.Member(0), e.Member(1), e.Member(2)))
	r := await(t, admin, "cp-1=Unhealthy cp-2=Healthy cp-3=Healthy quorum+0 ClusterIDMismatch(cp-1)")
	if r.Members[0].ID != e.Member(0).ID() {
		t.Errorf("got %+v", r.Members[0])
	}
}

func TestOnlyCorruptionMakesAnAlarmedMemberUnhealthy(t *testing.T) {
	t.Parallel()
	e, admin := three(t)
	const removed = 1
	for id, alarm := range map[uint64]pb.AlarmType{e.Member(0).ID(): pb.AlarmType_NOSPACE, e.Member(1).ID(): pb.AlarmType_CORRUPT, removed: pb.AlarmType_NOSPACE} {
		_, err := pb.NewMaintenanceClient(e.Member(2).Admin().ActiveConnection()).Alarm(t.Context(),
			&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: id, Alarm: alarm})
		testutil.NoError(t, err)
	}
	r := await(t, admin, "cp-1=Healthy cp-2=Unhealthy cp-3=Healthy quorum+0")
	if got := fmt.Sprint(r.Members[0].Alarms, r.Members[1].Alarms, r.Members[2].Alarms); got != "[NOSPACE] [CORRUPT] []" {
		t.Errorf("got %s", got)
	}
	if len(r.Alarms) != 3 || r.Alarms[0] != (etcdadmin.Alarm{MemberID: removed, Type: etcdadmin.AlarmNoSpace}) {
		t.Errorf("got %v", r.Alarms)
	}
}

func TestMembersArePlacedByIDAndOnlyThenByName(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, NameSuffix: "-0a1b2c3d"})
	on := func(t *testing.T, node string) *etcdpool.Pool {
		return direct(t, e.CA(), &testutil.Member{Node: node, Relay: e.Member(0).Relay}, e.Member(1), e.Member(2))
	}
	known := etcdadmin.New(on(t, "odd"))
	await(t, known, "odd=Healthy cp-2=Healthy cp-3=Healthy quorum+1")
	e.Member(0).Stop()
	const rest = " cp-2=Healthy cp-3=Healthy quorum+0"
	await(t, known, "odd=Unhealthy"+rest)

	for _, tc := range []struct {
		node   string
		rule   func(member, node string) bool
		placed bool
	}{
		{node: "cp-1", placed: true},
		{node: "cp-1-0a1b2c3d", placed: true},
		{node: "cp"},
		{node: "cp-10"},
		{node: "cp-1-0"},
		{node: "cp", rule: strings.HasPrefix, placed: true},
	} {
		t.Run(tc.node, func(t *testing.T) {
			want := "=Unknown" + rest + " MemberWithoutNode() NodeWithoutMember(" + tc.node + ")"
			if tc.placed {
				want = tc.node + "=Unhealthy" + rest
			}
			await(t, etcdadmin.New(on(t, tc.node), etcdadmin.WithNaming(tc.rule)), want)
		})
	}
}

func TestMissingCredentialsAndCancellationAreErrors(t *testing.T) {
	t.Parallel()
	route := etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: testutil.ClosedAddr(t)}}}
	admin := etcdadmin.New(newPool(t, testutil.NewSecretStore(), route))
	_, err := admin.Inspect(t.Context(), key)
	wantReason(t, err, remoteerr.CredentialsMissing)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	admin = etcdadmin.New(direct(t, e.CA(), e.Members()...))
	await(t, admin, "cp-1=Healthy quorum+0")
	if _, err := admin.Inspect(ctx, key); !errors.Is(err, context.Canceled) || errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("got %v, want the cancellation", err)
	}
}

func TestThroughTunnels(t *testing.T) {
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Key: key, Etcd: testutil.EtcdOptions{Members: 3, NodePrefix: "cp"}})
	secrets := testutil.NewSecretStore(c.Secrets()...)
	admin := etcdadmin.New(newPool(t, secrets, etcdpool.PortForward{Selector: c.Selector()}))
	await(t, admin, allHealthy)

	t.Log("a warm pass makes no connection and no request")
	cost := func() [2]int {
		return [2]int{c.Relay().Accepted(), c.API.Count(testutil.Request{User: c.User, Resource: "pods/portforward"})}
	}
	before := cost()
	for range 5 {
		await(t, admin, allHealthy)
	}
	if after := cost(); after != before {
		t.Errorf("connections and tunnels went from %v to %v", before, after)
	}

	t.Log("etcd down behind a live kubelet")
	c.Node(0).Member.Stop()
	wantReason(t, await(t, admin, "cp-1=Unhealthy cp-2=Healthy cp-3=Healthy quorum+0").Members[0].Cause, remoteerr.Refused)
	testutil.NoError(t, c.Node(0).Member.Start(t.Context()))
	await(t, admin, allHealthy)

	t.Log("dead kubelets hide members, and not the quorum")
	c.Node(0).Kubelet.Stop()
	c.Node(1).Kubelet.Stop()
	if r := await(t, admin, "cp-1=Unknown cp-2=Unknown cp-3=Healthy quorum+0"); !r.Linearizable || r.Leader == 0 {
		t.Errorf("got %+v", r)
	}

	t.Log("no pods is not an empty cluster")
	_, err := etcdadmin.New(newPool(t, secrets, etcdpool.PortForward{Selector: "no=pods"})).Inspect(t.Context(), key)
	wantReason(t, err, remoteerr.Unreachable)

	t.Log("an API server that refuses says nothing about etcd")
	c.Relay().Refuse()
	c.Relay().Cut()
	r, err := admin.Inspect(t.Context(), key)
	if !errors.Is(err, remoteerr.ErrConnection) || summary(r) != "cp-1=Unknown cp-2=Unknown cp-3=Unknown" {
		t.Errorf("got %s, %v", summary(r), err)
	}
}

func BenchmarkWarmInspect(b *testing.B) {
	e := testutil.NewTestEtcd(b, testutil.EtcdOptions{Members: 3})
	admin := etcdadmin.New(direct(b, e.CA(), e.Members()...))
	testutil.Must(admin.Inspect(b.Context(), key))
	b.ReportAllocs() // These include the servers'.
	for b.Loop() {
		testutil.Must(admin.Inspect(b.Context(), key))
	}
}

// With one slot the members connect one after another, so the last one is late through no fault of its own.
func TestAMemberIsNotLateWhileThePoolHoldsUpItsDial(t *testing.T) {
	t.Parallel()
	const ms = time.Millisecond
	for name, takes := range map[string]struct{ grace, greeting, status, read time.Duration }{ // A dial keeps its slot for 1.5 s.
		"the last dial ends after the grace period":    {grace: 700 * ms, greeting: 1200 * ms},
		"it ends too late for the status to come back": {grace: 700 * ms, greeting: 1000 * ms, status: 500 * ms},
		"it ends too late for the linearizable read":   {grace: 1200 * ms, greeting: 1000 * ms, read: 500 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
			delay := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				switch r := request.(type) {
				case *pb.MemberListRequest:
					if r.GetLinearizable() {
						time.Sleep(takes.read)
					}
				case *pb.RangeRequest:
					time.Sleep(takes.greeting)
				case *pb.StatusRequest:
					time.Sleep(takes.status)
				}
				return invoke(ctx, method, request, reply, conn, options...)
			}
			pool := testutil.Must(etcdpool.New(etcdpool.Options{
				Credentials:     kubeconfig.Secrets{Reader: testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM))},
				Profile:         etcdpool.Profile{Route: routeTo(e.Member(0), e.Member(1), e.Member(2))},
				EtcdDialOptions: []grpc.DialOption{grpc.WithUnaryInterceptor(delay)},
				ConcurrentDials: 1,
			}))
			defer pool.Close()
			report, err := etcdadmin.New(pool, etcdadmin.WithGrace(takes.grace)).Inspect(t.Context(), key)
			if err != nil || summary(report) != allHealthy {
				t.Errorf("got %s, and the error %v", summary(report), err)
			}
		})
	}
}

func TestAnOldSlowDialDoesNotExcuseASilentMember(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	pool := direct(t, e.CA(), e.Members()...)
	admin := etcdadmin.New(pool)
	e.Member(1).Relay.DelaySetup(5 * time.Second)
	for _, m := range e.Members() {
		testutil.Must(pool.EtcdMember(t.Context(), key, m.Node))
	}
	e.Member(2).Relay.Freeze()
	e.Member(2).Relay.Cut()
	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
	defer cancel()
	report, err := admin.Inspect(ctx, key)
	if err != nil || summary(report) != "cp-1=Healthy cp-2=Healthy cp-3=Unknown quorum+0" {
		t.Errorf("got %s, and the error %v", summary(report), err)
	}
}
