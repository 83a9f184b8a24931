package etcdpool_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func eachEtcdAuth(t *testing.T, test func(t *testing.T, secure func(*testutil.Etcd))) {
	t.Run("open", func(t *testing.T) {
		t.Parallel()
		test(t, func(*testutil.Etcd) {})
	})
	t.Run("with authentication", func(t *testing.T) {
		t.Parallel()
		test(t, func(e *testutil.Etcd) { enableEtcdAuth(t, e) })
	})
}

func TestDialsProbesAndTrialsAskForNoStatus(t *testing.T) {
	t.Parallel()
	eachEtcdAuth(t, func(t *testing.T, secure func(*testutil.Etcd)) {
		e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
		secure(e)
		var tap etcdTap
		h := newHostedEtcd(t, e, e.Endpoints(), tap.install, func(o *etcdpool.Options) {
			o.ProbeInterval, o.RefreshInterval = 100*time.Millisecond, time.Second
		})
		etcd, relay := h.anyVoter(), e.Member(0).Relay
		wantEqual(t, "the member's ID", h.pool.Status(h.key).Members[0].ID, e.Member(0).ID())
		testutil.EventuallyEqual(t, "two trials", func() bool { return relay.Accepted() > 2 }, true)
		relay.Cut()
		testutil.Eventually(t, "a redial", func() error { return readEtcd(t.Context(), etcd) })
		answered := h.pool.Status(h.key).Members[0].LastSuccess
		testutil.EventuallyEqual(t, "a probe", func() bool { return h.pool.Status(h.key).Members[0].LastSuccess.After(answered) }, true)

		wantEqual(t, "status requests", tap.count("Status"), 0)
		wantEqual(t, "the state", h.pool.Status(h.key).State, etcdpool.StateConnected)
	})
}

func TestAMemberIsDialledInFourRoundTrips(t *testing.T) {
	t.Parallel()
	eachEtcdAuth(t, func(t *testing.T, secure func(*testutil.Etcd)) {
		e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
		secure(e)
		const roundTrip = time.Second // TCP, TLS, gRPC's settings and the first read each take one.
		e.Member(0).Relay.Delay(roundTrip / 2)
		h, began := newHostedEtcd(t, e, e.Endpoints()), time.Now()
		h.anyVoter()
		if took := time.Since(began); took >= 5*roundTrip {
			t.Errorf("took %v, with a round trip of %v", took, roundTrip)
		}
	})
}

func TestALearnerIsKnownAtOnceAndServesOncePromoted(t *testing.T) {
	t.Parallel()
	eachEtcdAuth(t, func(t *testing.T, secure func(*testutil.Etcd)) {
		e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
		voter, learner := e.Member(0), testutil.Must(e.Prepare())
		testutil.Must(voter.Admin().MemberAddAsLearner(t.Context(), []string{learner.PeerURL()}))
		testutil.NoError(t, learner.Start(t.Context()))
		e.Admin().SetEndpoints(voter.Admin().Endpoints()...)
		secure(e)
		var tap etcdTap
		h := newHostedEtcd(t, e, []string{learner.Relay.Addr()}, tap.install, func(o *etcdpool.Options) { o.ProbeInterval = time.Hour })
		wantReason(t, errOf(h.pool.Etcd(t.Context(), h.key)), remoteerr.Unreachable, "it is a learner")

		testutil.Eventually(t, "the promotion", func() error { return errOf(voter.Admin().MemberPromote(t.Context(), learner.ID())) })
		testutil.Eventually(t, "the new voter serves", func() error { return errOf(h.pool.Etcd(t.Context(), h.key)) })
		testutil.NoError(t, errOf(h.anyVoter().Put(t.Context(), "key", "value")))
		wantEqual(t, "its ID", h.pool.Status(h.key).Members[0].ID, learner.ID())
		wantEqual(t, "status requests", tap.count("Status"), 0)
	})
}

func TestAnUnknownLeaderIsNotAMissingOne(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	h := newHostedEtcd(t, e, e.Endpoints())
	for _, m := range e.Members() {
		h.named(m)
	}
	// A stream waits half a second for a leader that is missing.
	const watches = 10
	etcd, began := h.anyVoter(), time.Now()
	for range watches {
		ctx, cancel := context.WithCancel(t.Context())
		testutil.NoError(t, receive(t, h.anyVoter().Watch(ctx, "key", clientv3.WithCreatedNotify())).Err())
		cancel()
	}
	if took := time.Since(began); took >= watches*time.Second/2 {
		t.Errorf("%d watches took %v to open", watches, took)
	}

	for _, leader := range e.Members()[1:] {
		testutil.NoError(t, e.MoveLeader(t.Context(), leader))
		testutil.Must(h.named(e.Member(0)).Status(t.Context(), ""))
		wantEqual(t, "who serves once a status has named the leader", testutil.Must(etcd.Get(t.Context(), "key")).Header.MemberId, leader.ID())
	}
}

func TestAMemberWithNoLeaderIsConnectedAndNamed(t *testing.T) {
	t.Parallel()
	eachEtcdAuth(t, func(t *testing.T, secure func(*testutil.Etcd)) {
		e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
		secure(e)
		left := e.Member(0)
		testutil.Must(left.Admin().Get(t.Context(), "key")) // It has applied all that came before.
		e.Member(1).Stop()
		testutil.EventuallyEqual(t, "its leader", func() uint64 {
			return testutil.Must(left.Admin().Status(t.Context(), left.Admin().Endpoints()[0])).Leader
		}, 0)

		h := newHostedEtcd(t, e, []string{left.Relay.Addr()})
		etcd := h.anyVoter()
		wantEqual(t, "its ID", h.pool.Status(h.key).Members[0].ID, left.ID())
		testutil.NoError(t, errOf(etcd.Get(t.Context(), "key", clientv3.WithSerializable())))
		err := errOf(etcd.Put(clientv3.WithRequireLeader(t.Context()), "key", "value"))
		wantEqual(t, "a write finds no leader", errors.Is(err, rpctypes.ErrNoLeader), true)
	})
}
