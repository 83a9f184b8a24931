package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	restartKey = "etcdpool/restart"
	// longestPause is a time in which Restart inspects at least once.
	longestPause = 1500 * time.Millisecond
)

// fleetOf is a cluster whose first member leads, and an operator of it.
type fleetOf struct {
	*testutil.Etcd
	t     *testing.T
	admin *etcdadmin.Admin
}

func newFleetOf(t *testing.T, members int) *fleetOf {
	f := &fleetOf{Etcd: testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: members, SkipReconfigCheck: true}), t: t}
	testutil.NoError(t, f.MoveLeader(t.Context(), f.Member(0)))
	f.replaceOperator()
	awaitHealthy(t, f.admin, members)
	return f
}

// replaceOperator leaves nothing of what the former operator knew.
func (f *fleetOf) replaceOperator() { f.admin = etcdadmin.New(direct(f.t, f.CA(), f.Members()...)) }

func (f *fleetOf) restart(i int, options ...etcdadmin.ChangeOption) error {
	return f.admin.Restart(f.t.Context(), key, f.Member(i).ID(), f.Member(i).Restart, options...)
}

// restartAfterAFalseStart has the way to a member refuse and be mended, and only later restarts the member.
func (f *fleetOf) restartAfterAFalseStart(i int, options ...etcdadmin.ChangeOption) {
	f.t.Helper()
	m := f.Member(i)
	var work sync.WaitGroup
	var stopped atomic.Bool
	err := f.admin.Restart(f.t.Context(), key, m.ID(), func(ctx context.Context) error {
		m.Relay.Refuse()
		m.Relay.Cut()
		testutil.EventuallyEqual(f.t, "the member is found down", func() bool {
			report, _ := f.admin.Inspect(ctx, key)
			return slices.ContainsFunc(report.Members, func(found etcdadmin.Member) bool {
				return found.ID == m.ID() && !found.Answered && found.Health == etcdadmin.Unhealthy
			})
		}, true)
		m.Relay.Heal()
		work.Go(func() {
			select {
			case <-ctx.Done():
			case <-time.After(longestPause):
				stopped.Store(true)
				testutil.NoError(f.t, m.Restart(f.t.Context()))
			}
		})
		return nil
	}, options...)
	work.Wait()
	if err != nil || !stopped.Load() {
		f.t.Errorf("got %v, and the member had stopped: %v", err, stopped.Load())
	}
}

// mustNotStop returns the error of a restart that has to be refused.
func (f *fleetOf) mustNotStop(i int, options ...etcdadmin.ChangeOption) error {
	return f.admin.Restart(f.t.Context(), key, f.Member(i).ID(), func(context.Context) error {
		f.t.Errorf("%s was told to stop", f.Member(i).Node)
		return errors.New("it must not")
	}, options...)
}

// abandon has an operator tell a member to stop, and die before the member has.
func (f *fleetOf) abandon(i int) {
	f.t.Helper()
	ctx, die := context.WithCancel(f.t.Context())
	defer die()
	err := f.admin.Restart(ctx, key, f.Member(i).ID(), func(context.Context) error { die(); return nil })
	if !isA[*etcdadmin.OutcomeUnknownError](err) || !errors.Is(err, context.Canceled) {
		f.t.Fatalf("got %v", err)
	}
	f.replaceOperator()
}

func (f *fleetOf) notes() int64 {
	return testutil.Must(f.Admin().Get(f.t.Context(), restartKey)).Count
}

func TestALeaderHandsOverBeforeItsRestart(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	calls := 0
	testutil.NoError(t, f.admin.Restart(t.Context(), key, f.Member(0).ID(), func(ctx context.Context) error {
		calls++
		if leader := testutil.Must(f.Leader(ctx)); leader != f.Member(2) || f.notes() != 1 {
			t.Errorf("%s leads, and there are %d notes", leader.Node, f.notes())
		}
		return f.Member(0).Restart(ctx)
	}, etcdadmin.WithPreferredSuccessors(f.Member(2).ID())))
	if calls != 1 || f.notes() != 0 {
		t.Errorf("the function was called %d times, and %d notes are left", calls, f.notes())
	}

	wantA[*etcdadmin.UnsafeError](t, func() error {
		f.Member(0).Stop()
		return f.mustNotStop(1, etcdadmin.WithAcceptedOutage())
	}())
	for id, restart := range map[uint64]func(context.Context) error{0: f.Member(1).Restart, 7: f.Member(1).Restart, f.Member(1).ID(): nil} {
		if err := f.admin.Restart(t.Context(), key, id, restart); err == nil || isA[*etcdadmin.UnsafeError](err) {
			t.Errorf("member %x: got %v, want a plain error", id, err)
		}
	}
}

func TestARestartSucceedsOnlyOnceTheMemberHasGoneAndComeBack(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	m := f.Member(1)

	// The way to the member falls silent, refuses and is mended, while the member runs on.
	var work sync.WaitGroup
	var stopped atomic.Bool
	testutil.NoError(t, f.admin.Restart(t.Context(), key, m.ID(), func(ctx context.Context) error {
		work.Go(func() {
			m.Relay.Freeze()
			m.Relay.Cut()
			await(t, f.admin, "cp-1=Healthy cp-2=Unknown cp-3=Healthy quorum+0")
			m.Relay.Refuse()
			m.Relay.Cut()
			await(t, f.admin, "cp-1=Healthy cp-2=Unhealthy cp-3=Healthy quorum+0")
			time.Sleep(longestPause)
			m.Relay.Heal()
			await(t, f.admin, allHealthy)
			select {
			case <-ctx.Done():
			case <-time.After(longestPause):
				stopped.Store(true)
				testutil.NoError(t, m.Restart(ctx))
			}
		})
		return nil
	}))
	work.Wait()
	if !stopped.Load() {
		t.Fatal("Restart succeeded while the member had not stopped")
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := f.admin.Restart(ctx, key, m.ID(), func(context.Context) error {
		m.Stop()
		time.AfterFunc(time.Second, cancel)
		return nil
	})
	if !isA[*etcdadmin.OutcomeUnknownError](err) || !strings.Contains(err.Error(), "the member is Unhealthy") {
		t.Errorf("with a member that stays down: got %v", err)
	}
}

func TestASuccessorDoesNotCountOnAMemberThatWasToldToStop(t *testing.T) {
	t.Parallel()
	ctx, f := t.Context(), newFleetOf(t, 3)
	fragment := func() {
		testutil.Must(f.Admin().Put(ctx, "large", strings.Repeat("x", 1<<20)))
		testutil.Must(f.Admin().Delete(ctx, "large"))
		testutil.Must(f.Admin().Compact(ctx, testutil.Must(f.Admin().Put(ctx, "small", "")).Header.GetRevision()))
	}
	fragment()
	f.abandon(1)

	wantHeldUp := func(err error) {
		t.Helper()
		if !isA[*etcdadmin.NotYetError](err) || !strings.Contains(err.Error(), "cp-2") || !strings.Contains(err.Error(), "was told to restart") {
			t.Errorf("got %v", err)
		}
	}
	wantHeldUp(f.mustNotStop(0))
	wantHeldUp(f.mustNotStop(2))
	wantHeldUp(f.admin.Remove(ctx, key, f.Member(2).ID()))
	testutil.Eventually(t, "a defragmentation is due", func() error {
		testutil.Must(f.Admin().Put(ctx, "small", "")) // etcd counts the free pages at a write.
		result, err := f.admin.Defragment(ctx, key, etcdadmin.WithThresholds(0, 0))
		if err == nil && result.Member == nil {
			return errors.New("none is")
		}
		wantHeldUp(err)
		return nil
	})
	// A member that seems to be down may be running, and voting.
	f.Member(2).Relay.Refuse()
	f.Member(2).Relay.Cut()
	await(t, f.admin, "cp-1=Healthy cp-2=Healthy cp-3=Unhealthy quorum+0")
	wantHeldUp(f.admin.Remove(ctx, key, f.Member(2).ID()))
	wantHeldUp(f.mustNotStop(2))
	f.Member(2).Relay.Heal()
	wantMembers(t, f.Member(0), 3)

	// The member restarts while no operator runs.
	testutil.NoError(t, f.Member(1).Restart(ctx))
	f.replaceOperator()
	awaitHealthy(t, f.admin, 3)
	testutil.NoError(t, f.restart(2))

	// A function that fails may have had its effect all the same. The member itself can be restarted again.
	errDenied := errors.New("may not delete pods")
	err := f.admin.Restart(ctx, key, f.Member(1).ID(), func(context.Context) error { return errDenied })
	if !errors.Is(err, errDenied) || isA[*etcdadmin.OutcomeUnknownError](err) {
		t.Errorf("got %v", err)
	}
	wantHeldUp(f.mustNotStop(2))
	if next, _ := awaitHealthy(t, f.admin, 3).NextToStop(f.Member(2).ID(), f.Member(1).ID()); next != f.Member(1).ID() {
		t.Errorf("member %x is next, and not the one that holds it up", next)
	}
	testutil.NoError(t, f.restart(1))

	f.abandon(1)
	lease := testutil.Must(f.Admin().Get(ctx, restartKey)).Kvs[0].Lease
	if ttl := testutil.Must(pb.NewLeaseClient(f.Admin().ActiveConnection()).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: lease})).TTL; ttl < 600 || ttl > 900 {
		t.Errorf("the note lasts %d s", ttl)
	}
	// The note of this release must hold in every later one.
	testutil.Must(f.Admin().Put(ctx, restartKey, fmt.Sprintf(`{"member":"%d","process":{"counter":%d,"at":"2026-01-01T00:00:00Z"},"later":1}`,
		f.Member(1).ID(), testutil.Must(f.Member(1).Admin().Grant(ctx, 1)).ID%(1<<48))))
	wantHeldUp(f.mustNotStop(2))
	testutil.Must(f.Admin().Put(ctx, restartKey, "the user's own"))
	wantUnsafe(t, f.mustNotStop(2), "something other than")
}

func TestOfTwoOperatorsOnlyOneStopsAMember(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	var told atomic.Int32
	var operators sync.WaitGroup
	for _, m := range f.Members()[1:] {
		admin := etcdadmin.New(direct(t, f.CA(), f.Members()...))
		awaitHealthy(t, admin, 3)
		operators.Go(func() {
			_ = admin.Restart(t.Context(), key, m.ID(), func(context.Context) error { told.Add(1); return errors.New("it will stop later") })
		})
	}
	operators.Wait()
	if told.Load() != 1 {
		t.Errorf("%d members were told to stop", told.Load())
	}
}

func TestFiveVotersAreRestartedOneAtATimeAndBrokenOnesFirst(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 5)
	f.Member(4).Stop()
	if verdict := awaitHealthy(t, f.admin, 4).MayStop(f.Member(1).ID()); !verdict.Allowed {
		t.Errorf("got %+v", verdict)
	}
	wantUnsafe(t, f.mustNotStop(1), "one voter is stopped at a time")

	f.Member(3).Stop()
	f.Member(2).Stop()
	await(t, f.admin, "cp-1=Unhealthy cp-2=Unhealthy cp-3=Unhealthy cp-4=Unhealthy cp-5=Unhealthy")
	wantUnsafe(t, f.mustNotStop(1), "no quorum")
	id, verdict := testutil.Must(f.admin.Inspect(t.Context(), key)).NextToStop(f.Member(1).ID(), f.Member(3).ID())
	if id != f.Member(3).ID() || !verdict.Allowed {
		t.Fatalf("got member %x and %+v", id, verdict)
	}
	testutil.NoError(t, f.restart(3))
	testutil.Must(f.Member(3).Admin().Put(t.Context(), "the quorum", "is back"))
}

func TestARestartThatMeansAnOutageMustBeAccepted(t *testing.T) {
	t.Parallel()
	for _, voters := range []int{1, 2} {
		f := newFleetOf(t, voters)
		wantUnsafe(t, f.mustNotStop(0), "outage")
		testutil.NoError(t, f.restart(0, etcdadmin.WithAcceptedOutage()))
		testutil.Must(f.Member(0).Admin().Put(t.Context(), "it", "serves"))
	}
}

func TestARestartDuringAnAlarmMustBeAccepted(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	testutil.Must(pb.NewMaintenanceClient(f.Admin().ActiveConnection()).Alarm(t.Context(),
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: f.Member(0).ID(), Alarm: pb.AlarmType_NOSPACE}))
	wantUnsafe(t, f.mustNotStop(1), "an alarm")
	testutil.NoError(t, f.restart(1, etcdadmin.WithAcceptedOutage()))
	f.restartAfterAFalseStart(1, etcdadmin.WithAcceptedOutage())
}

func TestALearnerThatWasToldToStopIsNotPromoted(t *testing.T) {
	t.Parallel()
	ctx, f := t.Context(), newFleetOf(t, 1)
	m := testutil.Must(f.Prepare())
	id := testutil.Must(f.admin.AddLearner(ctx, key, m.PeerURL()))
	testutil.NoError(t, m.Launch(ctx, testutil.Must(testutil.Must(f.admin.Inspect(ctx, key)).InitialCluster(id, m.Node))))
	f.admin = etcdadmin.New(direct(t, f.CA(), f.Member(0), m))
	awaitHealthy(t, f.admin, 2)
	f.abandon(1)
	awaitHealthy(t, f.admin, 2)
	if err := f.admin.Promote(ctx, key, id); !isA[*etcdadmin.NotYetError](err) || !strings.Contains(err.Error(), "was told to restart") || m.Votes() {
		t.Errorf("got %v", err)
	}
	f.restartAfterAFalseStart(1)
	m.Relay.Freeze()
	m.Relay.Cut()
	mendPath := func(context.Context) error { m.Relay.Heal(); m.Relay.Cut(); return nil }
	if err := f.admin.Restart(ctx, key, id, mendPath); !isA[*etcdadmin.OutcomeUnknownError](err) || !strings.Contains(err.Error(), "nothing shows") {
		t.Errorf("with only the path mended: got %v", err)
	}
	testutil.NoError(t, f.admin.Restart(ctx, key, id, m.Restart))
	if !m.Running() || f.notes() != 0 {
		t.Errorf("the learner runs: %v, and %d notes are left", m.Running(), f.notes())
	}
}

func TestARestartEndsWithItsPool(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	pool := direct(t, f.CA(), f.Members()...)
	admin := etcdadmin.New(pool)
	awaitHealthy(t, admin, 3)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := admin.Restart(ctx, key, f.Member(1).ID(), func(context.Context) error { pool.Close(); return nil })
	if !isA[*etcdadmin.OutcomeUnknownError](err) || ctx.Err() != nil {
		t.Errorf("got %v", err)
	}
}

func TestARestartHoldsTheTurnAndTheLock(t *testing.T) {
	t.Parallel()
	f := newFleetOf(t, 3)
	w := newWitness(t, f.Etcd, packed)
	restart := func() error {
		return w.admin.Restart(t.Context(), key, f.Member(1).ID(), func(ctx context.Context) error {
			w.note("function")
			brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			if err := w.admin.MoveLeader(brief, key, f.Member(2).ID()); err == nil || !strings.Contains(err.Error(), "another change") {
				t.Errorf("another change: got %v", err)
			}
			return f.Member(1).Restart(ctx)
		})
	}
	if notes, err := w.watch(faults{extend: etcdadmin.ErrLocked}, restart); notes != "inspect lock inspect extend release" || !isA[*etcdadmin.NotYetError](err) {
		t.Errorf("with the lock lost: got %q and %v", notes, err)
	}
	notes, err := w.watch(faults{}, restart)
	steps := strings.Fields(notes)
	if err != nil || slices.Index(steps, "extend") > slices.Index(steps, "function") || slices.Index(steps, "release") != len(steps)-1 {
		t.Errorf("got %q and %v", notes, err)
	}
}

// A slow link to the successor keeps the leader handing over for long enough that the writer meets it.
func TestNoWriteFailsWhileTheLeaderHandsOver(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, PeerRelays: true})
	testutil.NoError(t, e.MoveLeader(t.Context(), e.Member(0)))
	pool := direct(t, e.CA(), e.Members()...)
	admin, client := etcdadmin.New(pool), testutil.Must(pool.Etcd(t.Context(), key))
	awaitHealthy(t, admin, 3)
	e.Member(2).DelayPeers(50 * time.Millisecond)

	var moved atomic.Bool
	var writer sync.WaitGroup
	writer.Go(func() {
		for !moved.Load() {
			if _, err := client.Put(t.Context(), "key", "value"); err != nil {
				t.Error(err)
			}
		}
	})
	err := admin.MoveLeader(t.Context(), key, e.Member(2).ID())
	moved.Store(true)
	writer.Wait()
	testutil.NoError(t, err)
}
