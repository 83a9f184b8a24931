package etcdadmin_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestLeaderHandsOverAndGoesThroughAnotherMember(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	leaving := e.Member(0)
	for range 2 {
		testutil.NoError(t, admin.Remove(t.Context(), key, leaving.ID(), etcdadmin.WithPreferredSuccessors(e.Member(2).ID())))
	}
	p.wantSent(t, "move@cp-1 remove@cp-3")
	wantMembers(t, e.Member(1), 2)
	testutil.EventuallyEqual(t, "its connections close", leaving.Relay.Open, 0)
}

func TestLeaderIsFoundAgainABoundedNumberOfTimes(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	p.before = func(string) error { return e.MoveLeader(t.Context(), e.Member(1)) }
	for range 2 {
		testutil.NoError(t, admin.MoveLeader(t.Context(), key, e.Member(2).ID()))
	}
	p.wantSent(t, "move@cp-1 move@cp-2")
	if leader := testutil.Must(e.Leader(t.Context())); leader != e.Member(2) {
		t.Errorf("%s leads", leader.Name)
	}

	p.before = func(string) error { return rpctypes.ErrNotLeader }
	wantA[*etcdadmin.NotYetError](t, admin.MoveLeader(t.Context(), key, e.Member(0).ID()))
	if len(p.sent) < 2 || len(p.sent) > 6 {
		t.Errorf("sent %v", p.sent)
	}
}

func TestOnlyTheDeadMemberMayGo(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	dead := e.Member(2)
	dead.Stop()
	await(t, admin, "cp-1=Healthy cp-2=Healthy cp-3=Unhealthy quorum+0")
	for _, live := range e.Members()[:2] {
		wantA[*etcdadmin.UnsafeError](t, admin.Remove(t.Context(), key, live.ID(), etcdadmin.WithAssumedHealthy(dead.ID())))
	}
	wantA[*etcdadmin.UnsafeError](t, admin.MoveLeader(t.Context(), key, dead.ID()))
	_, err := admin.AddLearner(t.Context(), key, testutil.Must(e.Prepare()).PeerURL())
	wantA[*etcdadmin.UnsafeError](t, err)
	testutil.NoError(t, admin.Remove(t.Context(), key, dead.ID()))
	p.wantSent(t, "remove@cp-1")
	wantMembers(t, e.Member(0), 2)

	t.Log("without a quorum, absence from a list proves nothing")
	e.Member(1).Stop()
	if err := admin.Remove(t.Context(), key, dead.ID()); !isA[*etcdadmin.UnsafeError](err) && !isA[*etcdadmin.NotYetError](err) {
		t.Errorf("got %v", err)
	}
	t.Log("nor does having no list")
	e.Member(0).Stop()
	if err := admin.Remove(t.Context(), key, dead.ID()); !errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("got %v", err)
	}
}

func TestRemovalWhoseReplyIsLostCanBeRepeated(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	via, id := e.Member(0), e.Member(2).ID()
	p.before = func(string) error { via.Relay.DropReplies(); return nil }
	result := make(chan error, 1)
	go func() { result <- admin.Remove(t.Context(), key, id) }()
	testutil.EventuallyEqual(t, "the member stops", e.Member(2).Running, false)
	via.Relay.Cut()
	via.Relay.Heal()
	wantA[*etcdadmin.OutcomeUnknownError](t, <-result)

	awaitHealthy(t, admin, 2)
	testutil.NoError(t, admin.Remove(t.Context(), key, id))
	p.wantSent(t, "remove@cp-1")
}

func TestAnswersAreTypedAndNotRepeated(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	notYet, unknown := isA[*etcdadmin.NotYetError], isA[*etcdadmin.OutcomeUnknownError]
	for answer, fits := range map[error]func(error) bool{
		rpctypes.ErrUnhealthy:                  notYet,
		rpctypes.ErrMemberNotEnoughStarted:     notYet,
		rpctypes.ErrMemberLearnerNotReady:      notYet,
		rpctypes.ErrTimeout:                    unknown,
		rpctypes.ErrTimeoutDueToLeaderFail:     unknown,
		rpctypes.ErrTimeoutDueToConnectionLost: unknown,
		rpctypes.ErrStopped:                    unknown,
		context.Canceled:                       unknown,
		errors.New("something new"):            unknown,
		rpctypes.ErrPermissionDenied:           func(err error) bool { return !notYet(err) && !unknown(err) },
	} {
		p.before = func(string) error { return answer }
		if err := admin.Remove(t.Context(), key, e.Member(2).ID()); !fits(err) || !errors.Is(err, answer) {
			t.Errorf("%v became %T: %v", answer, err, err)
		}
		p.wantSent(t, "remove@cp-1")
	}
}

func TestConcurrentRemovalsLeaveOneVoter(t *testing.T) {
	t.Parallel()
	e, _, admin := tappedThree(t)
	var calls sync.WaitGroup
	results := make([]error, 3)
	for i, m := range e.Members() {
		calls.Go(func() { results[i] = admin.Remove(t.Context(), key, m.ID()) })
	}
	calls.Wait()
	refused := 0
	for i, err := range results {
		if err != nil {
			refused++
			wantA[*etcdadmin.UnsafeError](t, err)
			wantMembers(t, e.Member(i), 1)
		}
	}
	if refused != 1 {
		t.Errorf("got %v", results)
	}
}

func TestMixedClustersAreNotChanged(t *testing.T) {
	t.Parallel()
	e, _, _ := tappedThree(t)
	other := testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA(), NodePrefix: "other"}).Member(0)
	admin := etcdadmin.New(direct(t, e.CA(), append(e.Members(), other)...))
	await(t, admin, allHealthy+" ClusterIDMismatch(other-1) NodeWithoutMember(other-1)")

	_, err := admin.AddLearner(t.Context(), key, other.PeerURL())
	wantA[*etcdadmin.UnsafeError](t, err)
	for _, id := range []uint64{e.Member(2).ID(), other.ID()} {
		wantA[*etcdadmin.UnsafeError](t, admin.Remove(t.Context(), key, id))
		wantA[*etcdadmin.UnsafeError](t, admin.MoveLeader(t.Context(), key, id))
		wantA[*etcdadmin.UnsafeError](t, admin.Promote(t.Context(), key, id))
	}
	wantMembers(t, e.Member(0), 3)

	_, err = admin.Defragment(t.Context(), key)
	wantA[*etcdadmin.UnsafeError](t, err)
	wantA[*etcdadmin.UnsafeError](t, admin.Disarm(t.Context(), key, etcdadmin.Alarm{MemberID: e.Member(0).ID(), Type: etcdadmin.AlarmNoSpace}))

	t.Log("a snapshot needs most of the answers to be of one cluster")
	if taken, err := admin.Snapshot(t.Context(), key, io.Discard); err != nil || taken.Member.ID == other.ID() {
		t.Errorf("got %+v, %v", taken, err)
	}
	_, err = etcdadmin.New(direct(t, e.CA(), e.Member(0), other), etcdadmin.WithGrace(10*time.Second)).Snapshot(t.Context(), key, io.Discard)
	wantA[*etcdadmin.UnsafeError](t, err)
}

func TestStrayClusterDoesNotStandInForOneThatIsDown(t *testing.T) {
	t.Parallel()
	e, _, _ := tappedThree(t)
	other := testutil.NewTestEtcd(t, testutil.EtcdOptions{CA: e.CA(), NodePrefix: "other"}).Member(0)
	admin, id := etcdadmin.New(direct(t, e.CA(), append(e.Members(), other)...)), e.Member(2).ID()
	await(t, admin, allHealthy+" ClusterIDMismatch(other-1) NodeWithoutMember(other-1)")
	for _, m := range e.Members() {
		m.Stop()
	}
	if err := admin.Remove(t.Context(), key, id); err == nil {
		t.Error("the member passed for removed")
	}
	if taken, err := admin.Snapshot(t.Context(), key, io.Discard); err == nil {
		t.Errorf("got a snapshot of %s", taken.Member.Node)
	}
}

func TestDeadlineSpentOnReadingIsNotYet(t *testing.T) {
	t.Parallel()
	e, p, _ := tappedThree(t)
	e.Member(2).Relay.DropReplies()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	wantA[*etcdadmin.NotYetError](t, etcdadmin.New(p, etcdadmin.WithGrace(time.Minute)).Remove(ctx, key, e.Member(2).ID()))
	p.wantSent(t, "")
}

func TestChangeStopsIfTheClusterIsReplaced(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	id := e.Member(2).ID()
	p.before = func(string) error {
		testutil.NoError(t, e.Replace(t.Context(), nil))
		awaitHealthy(t, admin, 3)
		return nil
	}
	err := admin.Remove(t.Context(), key, id)
	wantA[*etcdadmin.UnsafeError](t, err)
	if !strings.Contains(err.Error(), "ID went from") {
		t.Errorf("got %v", err)
	}
	t.Log("a new call takes the new cluster as it is")
	p.before = nil
	testutil.NoError(t, admin.Remove(t.Context(), key, e.Member(2).ID()))
}

func TestLearnerThatNeverStartsIsFoundByURLAndRemoved(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	voter, first, second := e.Member(0), testutil.Must(e.Prepare()), testutil.Must(e.Prepare())
	admin, ctx := etcdadmin.New(direct(t, e.CA(), voter)), t.Context()

	id, err := admin.AddLearner(ctx, key, first.PeerURL())
	testutil.NoError(t, err)
	for url, want := range map[string]uint64{first.PeerURL(): id, " " + first.PeerURL(): id, voter.PeerURL(): voter.ID()} {
		if got, err := admin.AddLearner(ctx, key, url); err != nil || got != want {
			t.Errorf("%q: got %x, %v, want %x", url, got, err, want)
		}
	}
	_, err = admin.AddLearner(ctx, key, second.PeerURL())
	wantA[*etcdadmin.UnsafeError](t, err)
	wantA[*etcdadmin.NotYetError](t, admin.Promote(ctx, key, id))
	wantA[*etcdadmin.UnsafeError](t, admin.MoveLeader(ctx, key, id))
	wantA[*etcdadmin.UnsafeError](t, admin.Remove(ctx, key, voter.ID(), etcdadmin.WithOptionalHandover()))
	testutil.NoError(t, admin.Remove(ctx, key, id))

	t.Log("bad arguments change nothing")
	for _, url := range []string{"", "cp-2:2380", "https://127.0.0.1", "https://me:hunter2@127.0.0.1:1"} {
		if _, err := admin.AddLearner(ctx, key, url); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v", url, err)
		}
	}
	for i, err := range []error{admin.Remove(ctx, key, 0), admin.Promote(ctx, key, id), admin.MoveLeader(ctx, key, id)} {
		if err == nil {
			t.Errorf("call %d succeeded", i)
		}
	}
	wantMembers(t, voter, 1)
}

func TestEtcdsOwnGuardIsNotYet(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	testutil.NoError(t, e.MoveLeader(t.Context(), e.Member(0)))
	admin := etcdadmin.New(direct(t, e.CA(), e.Members()...))
	testutil.NoError(t, e.Member(1).Restart(t.Context()))
	await(t, admin, allHealthy)

	remove := func() error { return admin.Remove(t.Context(), key, e.Member(2).ID()) }
	err := remove()
	wantA[*etcdadmin.NotYetError](t, err)
	if !errors.Is(err, rpctypes.ErrUnhealthy) {
		t.Errorf("got %v", err)
	}
	testutil.Eventually(t, "the guard lifts", remove)
	wantMembers(t, e.Member(0), 2)
}

func TestDeadKubeletsDoNotBlockRepair(t *testing.T) {
	t.Parallel()
	c, p := tunnelledCluster(t, 3)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	admin, leader, other := etcdadmin.New(p), c.Node(0), c.Node(1)
	testutil.NoError(t, c.Etcd.MoveLeader(ctx, leader.Member))
	awaitHealthy(t, admin, 3)
	leader.Kubelet.Stop()
	other.Kubelet.Stop()
	if r := awaitHealthy(t, admin, 1); r.Members[0].Health != etcdadmin.Unknown || r.Members[1].Health != etcdadmin.Unknown {
		t.Fatalf("got %s", summary(r))
	}

	id, vouch, abrupt := leader.Member.ID(), etcdadmin.WithAssumedHealthy(other.Member.ID()), etcdadmin.WithOptionalHandover()
	wantA[*etcdadmin.NotYetError](t, admin.MoveLeader(ctx, key, c.Node(2).Member.ID()))
	wantA[*etcdadmin.UnsafeError](t, admin.Remove(ctx, key, id, abrupt))
	wantA[*etcdadmin.UnsafeError](t, admin.Remove(ctx, key, id, vouch))
	wantMembers(t, other.Member, 3)
	// The leader may stop before it has told the others that its removal stands.
	if err := admin.Remove(ctx, key, id, vouch, abrupt); err != nil {
		wantA[*etcdadmin.OutcomeUnknownError](t, err)
	}
	if r := awaitHealthy(t, admin, 1); len(r.Members) != 2 {
		t.Errorf("got %s", summary(r))
	}
}

func TestLearnerThatComesFirstIsPromotedThroughAVoter(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
	learner, ctx := testutil.Must(e.Prepare()), t.Context()
	admin := etcdadmin.New(newPool(t, testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM)), etcdpool.Direct{
		Endpoints: []etcdpool.Endpoint{{Address: learner.Relay.Addr(), Node: "a"}, {Address: e.Member(0).Relay.Addr(), Node: "b"}},
	}))
	id, err := admin.AddLearner(ctx, key, learner.PeerURL())
	testutil.NoError(t, err)
	testutil.NoError(t, learner.Start(ctx))
	testutil.Eventually(t, "the promotion", func() error {
		err = admin.Promote(ctx, key, id)
		if err != nil {
			wantA[*etcdadmin.NotYetError](t, err)
		}
		return err
	})
	if r := awaitHealthy(t, admin, 2); r.Members[1].Learner {
		t.Errorf("got %+v", r)
	}
}
