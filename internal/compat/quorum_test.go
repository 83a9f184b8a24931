//go:build etcdproc

package compat

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// greyFaults leave a member's client port open, and keep it from acknowledging writes.
var greyFaults = map[string]func(*etcdproc.Member){
	"its log's disk stalls": func(m *etcdproc.Member) { m.StallDisk(etcdproc.LogFiles) },
	"it is isolated":        (*etcdproc.Member).Isolate,
	"nobody hears it":       (*etcdproc.Member).Mute,
}

func TestNoChangeCountsOnAFollowerThatHalfWorks(t *testing.T) {
	t.Parallel()
	for name, strike := range greyFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
			leader, sound, sick := s.Member(0), s.Member(1), s.Member(2)
			s.settle(sick)
			strike(sick) // Nothing is written after this, so only the change itself can find a dead disk.

			wantA[*etcdadmin.UnsafeError](t, s.admin.Remove(ctx, key, sound.ID()))
			s.wantVoters(leader, 3)
			r := s.inspect()
			if m := entryOf(r, sick); m.Health == etcdadmin.Healthy || !m.Answered || r.FaultTolerance != 0 || !r.Linearizable {
				t.Errorf("got %+v", r)
			}
			if verdict := r.MayRemove(sound.ID(), etcdadmin.WithAssumedHealthy(sick.ID())); verdict.Allowed {
				t.Errorf("it can be vouched for: %+v", verdict)
			}
			wantA[*etcdadmin.UnsafeError](t, s.admin.MoveLeader(ctx, key, sick.ID()))

			testutil.NoError(t, reconcile(t, func() error { return s.admin.RemoveNode(ctx, key, sick.Node) }))
			s.wantVoters(leader, 2)
		})
	}
}

func TestNoChangeCountsOnAMemberWhoseDatabaseAloneHasStalled(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
	s.raise(pb.AlarmType_NOSPACE, s.Member(0)) // No write can show the fault.
	s.settle(s.Members()...)
	s.Member(2).StallDisk(etcdproc.DatabaseFile)
	voters, version := 3, entryOf(s.inspect(), s.Member(2)).Version
	if err := s.admin.Remove(ctx, key, s.Member(1).ID()); strings.HasPrefix(version, "3.4.") {
		testutil.NoError(t, err) // It has no need of the file for a change of membership.
		voters = 2
	} else {
		wantA[*etcdadmin.UnsafeError](t, err)
	}
	testutil.NoError(t, s.admin.Disarm(ctx, key, etcdadmin.Alarm{MemberID: s.Member(0).ID(), Type: etcdadmin.AlarmNoSpace}))
	s.wantVoters(s.Member(0), voters)
}

func TestAStalledFollowerIsUnknownAndThenUnhealthy(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{})
	stalled := s.Member(2)
	s.settle(stalled)
	stalled.StallDisk(etcdproc.LogFiles)
	s.fill("key", 100, 10)
	s.admin = etcdadmin.New(s.pool, etcdadmin.WithGrace(300*time.Millisecond))
	if m := entryOf(s.inspect(), stalled); m.Health != etcdadmin.Unknown || m.Leader != s.Member(0).ID() {
		t.Fatalf("got %+v", m)
	}
	s.await("it is Unhealthy", func(r etcdadmin.Report) bool { return entryOf(r, stalled).Health == etcdadmin.Unhealthy })
	stalled.Heal()
	s.awaitHealthy(3)
}

func TestAFollowerOnASlowLinkCountsOnceItHasCaughtUp(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
	leader, sound, slow := s.Member(0), s.Member(1), s.Member(2)
	slow.Throttle(100 << 10)
	s.fill("key", 150, 40<<10)

	wantA[*etcdadmin.UnsafeError](t, s.admin.Remove(ctx, key, sound.ID()))
	s.wantVoters(leader, 3)
	slow.Heal()
	s.awaitHealthy(3)
	testutil.NoError(t, s.admin.Remove(ctx, key, sound.ID()))
	s.wantVoters(leader, 2)
}

func TestALearnerThatHalfWorksIsNotPromoted(t *testing.T) {
	t.Parallel()
	for name, strike := range greyFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 1})
			s.fill("key", 6000, 10) // etcd itself promotes a learner that has 90% of the log.
			voter, learner := s.Member(0), s.Prepare("")
			s.AddLearner(learner, voter)
			s.routeTo(voter, learner)
			s.awaitHealthy(2)
			strike(learner)

			wantA[*etcdadmin.NotYetError](t, s.admin.Promote(ctx, key, learner.ID()))
			s.wantVoters(voter, 1)
			if m := entryOf(s.inspect(), learner); m.Health == etcdadmin.Healthy {
				t.Errorf("got %+v", m)
			}
			learner.Heal()
			testutil.NoError(t, reconcile(t, func() error { return s.admin.Promote(ctx, key, learner.ID()) }))
			s.wantVoters(voter, 2)
		})
	}
}

func TestALearnerThatCatchesUpByASnapshotIsPromotedOnAnIdleCluster(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Members: 1, Flags: []string{"--snapshot-count=100"}})
	voter, learner := s.Member(0), s.Prepare("")
	s.AddLearner(learner, voter)
	s.routeTo(voter, learner)
	learner.Isolate()
	s.fill("key", 6000, 10) // etcd keeps 5,000 entries for those that lag.
	learner.Heal()
	testutil.NoError(t, reconcile(t, func() error { return s.admin.Promote(t.Context(), key, learner.ID()) }))
	s.wantVoters(voter, 2)
}

func TestNoCallTakesTheWordOfOneSideOfASplit(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{})
	lone, other := s.Member(0), s.Member(1)
	lone.ForceNewCluster()
	s.MoveLeader(other)
	testutil.Must(other.Admin.Put(ctx, "key", "only the majority has this"))

	check := func() {
		t.Helper()
		r := s.await("all answer", func(r etcdadmin.Report) bool { return entryOf(r, lone).Answered })
		split := slices.ContainsFunc(r.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterSplit })
		if !split || r.Linearizable || r.Quorum || r.QuorumIsLost() || count(r, etcdadmin.Unknown) != 3 {
			t.Errorf("got %+v", r)
		}
		_, err := s.admin.Snapshot(ctx, key, io.Discard)
		wantA[*etcdadmin.UnsafeError](t, err, "split", "FromMember")
		wantA[*etcdadmin.UnsafeError](t, s.admin.Remove(ctx, key, other.ID()), "split")
		wantA[*etcdadmin.UnsafeError](t, s.admin.RemoveNode(ctx, key, other.Node), "split")
		for _, m := range []*etcdproc.Member{lone, other} {
			if result, _ := s.snapshot(etcdadmin.FromMember(m.ID())); result.Linearizable || result.Member.ID != m.ID() {
				t.Errorf("from %s: got %+v", m.Name, result)
			}
		}
	}
	check()

	t.Log("a pool that has heard the lone side first takes the others for removed")
	s.routeTo(s.Members()...)
	for _, m := range slices.Backward(s.Members()) {
		client := testutil.Must(s.pool.EtcdMember(ctx, key, m.Node))
		testutil.Must(client.Status(ctx, m.Node))
		testutil.Must(client.MemberList(ctx))
	}
	check()

	lone.Kill()
	s.awaitHealthy(2)
	testutil.NoError(t, reconcile(t, func() error { return s.admin.Remove(ctx, key, lone.ID()) }))
	s.wantVoters(other, 2)
}

func TestAMachineAtADeadMembersAddressJoinsOnlyAfterItsRemoval(t *testing.T) {
	t.Parallel()
	for name, fails := range map[string]func(*etcdproc.Member){"it refuses": (*etcdproc.Member).Kill, "it is silent": (*etcdproc.Member).PowerOff} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
			dead := s.Member(2)
			fails(dead)
			_, err := s.admin.AddLearner(ctx, key, dead.PeerURL())
			wantA[*etcdadmin.UnsafeError](t, err, "remove it first")

			testutil.NoError(t, s.admin.RemoveNode(ctx, key, dead.Node))
			heir := s.Inherit(dead.Node, dead)
			s.routeTo(s.Members()...)
			s.join(heir)
			s.wantVoters(s.Member(0), 3)
		})
	}
}

func TestADeadLearnerIsInTheWayOfAnother(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 1})
	dead := s.Prepare("")
	s.AddLearner(dead, s.Member(0))
	dead.Kill()
	s.routeTo(s.Members()...)
	for _, url := range []string{dead.PeerURL(), s.Prepare("").PeerURL()} {
		_, err := s.admin.AddLearner(ctx, key, url)
		wantA[*etcdadmin.UnsafeError](t, err, "remove it first")
	}
}

func TestMayAddSaysWhatEtcdDoesBesideADeadVoter(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 5})
	// With this etcd shows that its peers have been connected for long enough.
	next := s.Prepare("")
	testutil.NoError(t, reconcile(t, func() error {
		id, err := s.admin.AddLearner(ctx, key, next.PeerURL())
		if err == nil {
			err = s.admin.Remove(ctx, key, id)
		}
		return err
	}))
	s.Member(4).Kill()
	verdict := s.awaitHealthy(4).MayAdd()
	_, err := s.admin.AddLearner(ctx, key, next.PeerURL())
	if verdict.Allowed {
		testutil.NoError(t, err)
		return
	}
	wantA[*etcdadmin.UnsafeError](t, err, "remove it first")
	if _, err := s.Member(0).Admin.MemberAddAsLearner(ctx, []string{next.PeerURL()}); !errors.Is(err, rpctypes.ErrUnhealthy) {
		t.Errorf("MayAdd refuses, and etcd says %v", err)
	}
	testutil.NoError(t, s.admin.Remove(ctx, key, s.Member(4).ID()))
	testutil.Must(s.admin.AddLearner(ctx, key, next.PeerURL()))
}

func TestThereIsNoQuorumFromTheMomentThatOneOfTwoFails(t *testing.T) {
	t.Parallel()
	// The long timeout keeps the survivor from noticing.
	s := newSite(t, etcdproc.Options{Members: 2, Election: 3 * time.Second})
	s.routeTo(s.Member(0))
	s.awaitHealthy(1)
	s.Member(1).Kill()
	if r := s.inspect(); r.Quorum || r.Linearizable || r.Members[0].Health == etcdadmin.Healthy {
		t.Errorf("got %+v", r)
	}
	if result, _ := s.snapshot(); result.Linearizable {
		t.Errorf("got %+v", result)
	}
}

func TestAMemberThatHasStartedAgainIsNotUnhealthy(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{})
	m := s.Member(2)
	m.Kill()
	// By its third failure the pool waits for seconds before it dials again.
	s.await("the pool has backed off", func(etcdadmin.Report) bool { return s.pool.Status(key).Members[2].Failures >= 3 })
	m.Start()
	m.AwaitReady()
	time.Sleep(100 * time.Millisecond) // A refusal counts for that long.
	if got := entryOf(s.inspect(), m); got.Health == etcdadmin.Unhealthy {
		t.Errorf("got %+v", got)
	}
}

func TestAClusterGrowsAgainAfterOneMemberIsRestored(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
	survivor, lost := s.Member(0), s.Members()[1:]
	s.put("key", "value")
	before := s.inspect().ClusterID
	events := testutil.Must(s.pool.Etcd(ctx, key)).Watch(ctx, "key")
	for _, m := range lost {
		m.Kill()
	}
	_, data := s.snapshot()
	s.Restore(data, survivor)

	r := s.await("the restored member answers", func(r etcdadmin.Report) bool { return r.ClusterID != before })
	replaced := slices.ContainsFunc(r.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterReplaced })
	if !replaced || r.Linearizable || r.MayAdd().Allowed {
		t.Errorf("got %+v", r)
	}
	_, err := s.admin.AddLearner(ctx, key, lost[0].PeerURL())
	wantA[*etcdadmin.UnsafeError](t, err, "restored", "AcceptEtcd")
	_, err = s.admin.Snapshot(ctx, key, io.Discard)
	wantA[*etcdadmin.UnsafeError](t, err, "restored", "AcceptEtcd")
	_, err = s.pool.Etcd(ctx, key)
	wantA[error](t, err, "restored", "AcceptEtcd")

	wantA[error](t, s.pool.AcceptEtcd(key, r.ClusterID+1), "no member has answered")
	testutil.NoError(t, s.pool.AcceptEtcd(key, r.ClusterID))
	bounded, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	select {
	case response := <-events:
		if len(response.Events) > 0 {
			t.Errorf("the watch on the former etcd got %+v", response)
		}
	case <-bounded.Done():
		t.Error("the watch on the former etcd goes on")
	}

	t.Log("the lost members come back with their old data, and outnumber it")
	for _, m := range lost {
		m.Start()
	}
	s.await("they answer", func(etcdadmin.Report) bool {
		return !slices.ContainsFunc(s.pool.Status(key).Members, func(m etcdpool.MemberStatus) bool { return !m.State.Up() })
	})
	if m := entryOf(s.inspect(), survivor); m.Health != etcdadmin.Healthy {
		t.Errorf("the accepted member is %+v", m)
	}
	for _, m := range lost {
		m.Kill()
	}
	for _, m := range lost {
		s.join(s.Inherit(m.Node, m))
	}
	s.wantVoters(survivor, 3)
	if got := testutil.Must(testutil.Must(s.pool.Etcd(ctx, key)).Get(ctx, "key")); len(got.Kvs) != 1 {
		t.Errorf("got %v", got)
	}
}
