package etcdpool_test

import (
	"context"
	"io"
	"slices"
	"testing"

	"github.com/go-logr/logr"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// stack is a fixture on a stacked control plane.
type stack struct {
	cacheFixture
	*testutil.ControlPlane
	etcd *testutil.Etcd
}

// The cases take turns on one control plane, which is mended after each.
func TestOnAStackedControlPlane(t *testing.T) {
	t.Parallel()
	plane := testutil.NewTestControlPlane(t, testutil.EtcdOptions{Members: 3, NodePrefix: "stacked"})
	for _, tc := range []struct {
		name string
		run  func(*testing.T, stack)
	}{
		{"the pool leaves a server whose etcd has died", leavesAServerWithNoEtcd},
		{"a crashed member stays Unhealthy although tunnels land on its server", keepsAMembersVerdict},
		{"an election and a NOSPACE alarm are no outage", survivesAnElectionAndAnAlarm},
		{"a lost quorum is named, and a fallback route saves a snapshot", namesALostQuorum},
		{"a rolling restart is no outage", survivesARollingRestart},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f := newCacheFixture(t, testutil.ClusterOptions{Plane: plane}, watchful)
			t.Cleanup(func() {
				f.pool.Close()
				testutil.NoError(t, plane.Mend(context.Background()))
			})
			tc.run(t, stack{f, plane, plane.Etcd})
		})
	}
}

// connectTo has the pool's API connection made to one server.
func (s stack) connectTo(server int) {
	s.Balancer.Force(s.Servers[server].Addr())
	s.live()
	s.Balancer.Force()
}

func (s stack) inspect() etcdadmin.Report {
	s.t.Helper()
	report, err := etcdadmin.New(s.pool).Inspect(s.t.Context(), s.Key)
	testutil.NoError(s.t, err)
	return report
}

func (s stack) healthOf(i int) etcdadmin.Health {
	s.t.Helper()
	all := s.inspect().Members
	return all[slices.IndexFunc(all, func(m etcdadmin.Member) bool { return m.ID == s.etcd.Member(i).ID() })].Health
}

func leavesAServerWithNoEtcd(t *testing.T, s stack) {
	s.connectTo(2)
	cached := s.resumable()
	testutil.NoError(t, s.etcd.MoveLeader(t.Context(), s.etcd.Member(0)))

	s.neverDown(func() {
		// The balancer has not noticed, and gives the next connection to the same server.
		s.Balancer.Force(s.Servers[2].Addr(), s.Servers[1].Addr())
		s.etcd.Member(2).Stop()
		s.create("new")
		s.awaitCached(cached, "new")
		testutil.NoError(t, readAPI(t.Context(), s.live()))
	})
	wantEqual(t, "lists", s.Count(testutil.Request{User: s.User, Verb: "list", Resource: "serviceaccounts"}), 1)
}

func keepsAMembersVerdict(t *testing.T, s stack) {
	s.connectTo(0)
	s.allMembers()
	testutil.NoError(t, s.etcd.MoveLeader(t.Context(), s.etcd.Member(0)))
	s.etcd.Member(2).Stop()
	testutil.EventuallyEqual(t, "the member's health", func() etcdadmin.Health { return s.healthOf(2) }, etcdadmin.Unhealthy)

	// The first two attempts at a tunnel stall on that server, and so does a trial between them.
	dead, live := s.Servers[2].Addr(), s.Servers[0].Addr()
	s.Balancer.Force(dead, dead, dead, live, live, live, live, live)
	failures := s.status().Members[2].Failures
	testutil.EventuallyEqual(t, "further dials", func() bool {
		wantEqual(t, "the member's health", s.healthOf(2), etcdadmin.Unhealthy)
		return s.status().Members[2].Failures > failures+1
	}, true)
}

func survivesAnElectionAndAnAlarm(t *testing.T, s stack) {
	s.connectTo(0)
	testutil.NoError(t, s.etcd.MoveLeader(t.Context(), s.etcd.Member(2)))
	s.neverDown(func() {
		s.etcd.Member(2).Stop()
		testutil.Must(s.etcd.Leader(t.Context()))
	})

	alarm := func(action pb.AlarmRequest_AlarmAction) {
		member := s.etcd.Member(0)
		testutil.Eventually(t, "the alarm changes", func() error {
			return errOf(pb.NewMaintenanceClient(member.Admin().ActiveConnection()).Alarm(t.Context(),
				&pb.AlarmRequest{Action: action, MemberID: member.ID(), Alarm: pb.AlarmType_NOSPACE}))
		})
	}
	s.neverDown(func() { alarm(pb.AlarmRequest_ACTIVATE) })
	s.neverDown(s.Relay().Cut)
	alarm(pb.AlarmRequest_DEACTIVATE)
}

func namesALostQuorum(t *testing.T, s stack) {
	s.connectTo(0)
	s.allMembers()
	cached := s.cached()
	testutil.NoError(t, cached.List(t.Context(), &corev1.ServiceAccountList{}))
	s.Balancer.Force(s.Servers[0].Addr(), s.Servers[1].Addr(), s.Servers[2].Addr())
	s.etcd.Member(1).Stop()
	s.etcd.Member(2).Stop()

	// While the balancer still passes connections on, a new pool hears it from the servers.
	fresh := newPool(t, s.secrets, logr.Discard(), noTrials)
	wantReason(t, errOf(fresh.Etcd(t.Context(), s.Key)), remoteerr.StorageUnavailable, "quorum")
	fresh.Close()

	// The old pool is down too, and goes on with the tunnel that it holds.
	s.awaitState(etcdpool.StateDown)
	wantReason(t, cached.List(t.Context(), &corev1.ServiceAccountList{}), remoteerr.StorageUnavailable)
	wantEqual(t, "quorum", s.inspect().Quorum, false)

	s.Balancer.Force()
	testutil.EventuallyEqual(t, "ready servers", s.Balancer.Ready, 0)
	s.withFallback(true)
	wantReason(t, errOf(s.pool.LiveClient(t.Context(), s.Key)), remoteerr.Unreachable, "no ready server")
	wantEqual(t, "quorum", s.inspect().Quorum, false)
	wantEqual(t, "a stopped member's health", s.healthOf(1), etcdadmin.Unhealthy)
	saved, err := etcdadmin.New(s.pool).Snapshot(t.Context(), s.Key, io.Discard)
	testutil.NoError(t, err)
	wantEqual(t, "the snapshot is linearizable", saved.Linearizable, false)
}

func survivesARollingRestart(t *testing.T, s stack) {
	s.connectTo(0)
	cached, m := s.cached(), s.watch()
	s.neverDown(func() {
		for _, server := range s.Servers {
			testutil.NoError(t, server.Restart(t.Context()))
			testutil.EventuallyEqual(t, "ready servers", s.Balancer.Ready, len(s.Servers))
			s.create("after-" + server.Addr()[len("127.0.0.1:"):])
			s.converge(server, cached, m)
		}
	})
}
