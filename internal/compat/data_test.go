//go:build etcdproc

package compat

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const precious = "a value that was acknowledged"

func (s *site) raise(alarm pb.AlarmType, on *etcdproc.Member) {
	testutil.Must(pb.NewMaintenanceClient(s.Member(0).Admin.ActiveConnection()).Alarm(s.t.Context(),
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: on.ID(), Alarm: alarm}))
}

// wantVerdict checks the first verdict, with no second try.
func (s *site) wantVerdict(odd ...*etcdproc.Member) {
	s.t.Helper()
	v, err := s.admin.Verify(s.t.Context(), key)
	if err != nil || v.Consistent != (len(odd) == 0) ||
		!slices.EqualFunc(v.Odd, odd, func(got etcdadmin.Member, want *etcdproc.Member) bool { return got.ID == want.ID() }) {
		s.t.Errorf("got %+v and %v, want %d odd members", v, err, len(odd))
	}
}

// seemLarge has a new pool, to which each member's database seems too large to be hashed for a snapshot.
func (s *site) seemLarge() {
	s.connect("root", etcdpool.Options{Profile: etcdpool.Profile{Route: routeTo(s.Members()...)}, EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if status, ok := reply.(*pb.StatusResponse); ok {
				status.DbSizeInUse += 1 << 30
			}
			return err
		})}})
}

func TestASnapshotIsNotOfAMemberThatDiffers(t *testing.T) {
	t.Parallel()
	for name, show := range map[string]func(s *site, odd *etcdproc.Member){
		"by its hash": func(_ *site, odd *etcdproc.Member) { odd.Rot(precious) },
		"by its revision": func(s *site, odd *etcdproc.Member) {
			odd.LoseWrites(1)
			odd.AwaitReady()
			s.seemLarge()
		},
		"by an earlier Verify": func(s *site, odd *etcdproc.Member) {
			odd.Rot(precious)
			s.seemLarge()
			s.wantVerdict(odd)
		},
		"by its stored hash": func(s *site, odd *etcdproc.Member) {
			odd.Rot(precious)
			s.compact(s.put("other", ""))
			if s.seemLarge(); strings.HasPrefix(s.inspect().Members[0].Version, "3.4.") { // It stores none.
				s.wantVerdict(odd)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, etcdproc.Options{})
			odd := s.Member(1) // Of equals, the first follower is chosen.
			s.put("key", precious)
			s.settle(s.Members()...)
			show(s, odd)
			s.awaitHealthy(3)
			s.settle(s.Members()...)

			result, data := s.snapshot()
			revision := testutil.Must(s.Member(0).Admin.Get(t.Context(), "key")).Header.GetRevision()
			if result.Member.ID == odd.ID() || !bytes.Contains(data, []byte(precious)) || !result.Linearizable || result.Revision != revision {
				t.Errorf("got %+v, want revision %d", result, revision)
			}
			if chosen, _ := s.snapshot(etcdadmin.FromMember(odd.ID())); chosen.Member.ID != odd.ID() || chosen.Linearizable {
				t.Errorf("from the odd member: got %+v", chosen)
			}
		})
	}
}

func TestASnapshotOfTwoThatDifferNeedsAChoice(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Members: 2, Flags: unguarded})
	s.put("key", precious)
	s.settle(s.Members()...)
	s.Member(1).Rot(precious)
	_, err := s.admin.Snapshot(t.Context(), key, io.Discard)
	wantA[*etcdadmin.UnsafeError](t, err, "FromMember")
	if _, data := s.snapshot(etcdadmin.FromMember(s.Member(0).ID())); !bytes.Contains(data, []byte(precious)) {
		t.Error("the chosen member's snapshot lacks the value")
	}
	_, err = s.admin.Snapshot(t.Context(), key, io.Discard, etcdadmin.FromMember(0))
	wantA[error](t, err, "no such member")

	t.Log("a learner is no way out, and removing one of the two is")
	learner := s.Prepare("")
	s.AddLearner(learner, s.Member(0))
	s.routeTo(s.Members()...)
	if v, err := s.admin.Verify(t.Context(), key); err != nil || v.Consistent || len(v.Odd) > 0 {
		t.Fatalf("got %+v and %v", v, err)
	}
	_, err = s.admin.Snapshot(t.Context(), key, io.Discard)
	wantA[*etcdadmin.UnsafeError](t, err, "FromMember")
	testutil.NoError(t, s.admin.Remove(t.Context(), key, s.Member(1).ID()))
	if result, _ := s.snapshot(); result.Member.ID != s.Member(0).ID() {
		t.Errorf("got %+v", result)
	}
}

func TestASnapshotWithNoQuorumIsNotOfACorruptMember(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Members: 5})
	corrupt, sound := s.Member(1), s.Member(2)
	s.raise(pb.AlarmType_CORRUPT, corrupt)
	s.settle(corrupt, sound)
	for _, i := range []int{3, 4, 0} {
		s.Member(i).Kill()
	}
	if result, _ := s.snapshot(); result.Member.ID != sound.ID() || result.Linearizable {
		t.Errorf("got %+v", result)
	}
	if r := s.inspect(); !slices.Equal(r.Alarms, []etcdadmin.Alarm{{MemberID: corrupt.ID(), Type: etcdadmin.AlarmCorrupt}}) {
		t.Errorf("got the alarms %v", r.Alarms)
	}
}

func TestVerifyReadsTheDataAfterACompactionAtTheHead(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{})
	s.compact(s.put("key", precious))
	s.wantVerdict()

	restarted := s.Member(2) // It has lost the hash that it stored.
	s.settle(restarted)
	restarted.Kill()
	restarted.Start()
	s.awaitHealthy(3)
	s.wantVerdict()

	s.Member(1).Rot(precious)
	s.wantVerdict(s.Member(1))
}

func TestVerifyNamesLostWritesOnABusyCluster(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		lost  int
		leads bool
	}{"many of a follower's": {lost: 1000}, "many of the leader's": {lost: 1000, leads: true}, "one": {lost: 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, etcdproc.Options{})
			odd := s.Member(1)
			s.fill("key", tc.lost+1, 10)
			s.settle(odd)
			odd.LoseWrites(tc.lost)
			odd.AwaitReady()
			if tc.leads {
				s.MoveLeader(odd)
			}
			for _, m := range s.Members() {
				m.Relay.Delay(25 * time.Millisecond)
			}
			s.awaitHealthy(3)
			s.keepWriting(s.Member(2), 10*time.Millisecond)
			for range 3 {
				s.wantVerdict(odd)
			}
		})
	}
}

// etcd defragments in commits of 10,000 keys, and the last commit frees the page at
// which the one before it ended. If that holds large values, a fresh file has space
// free that no defragmentation gains.
func (s *site) writeAlmostACommitOfKeys() {
	for batch := range 111 {
		var puts []clientv3.Op
		for i := range 90 {
			puts = append(puts, clientv3.OpPut(fmt.Sprint("small/", batch, "/", i), "v"))
		}
		testutil.Must(s.Member(0).Admin.Txn(s.t.Context()).Then(puts...).Commit())
	}
}

func TestEachCallOfRecoverSpaceMakesProgress(t *testing.T) {
	t.Parallel()
	const quota = 32 << 20
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: []string{fmt.Sprint("--quota-backend-bytes=", quota)}})
	s.writeAlmostACommitOfKeys()
	// A defragmentation may free just over a tenth. The writer then fills that too.
	for compacted := false; !compacted; {
		var err error
		for err == nil {
			_, err = s.Member(0).Admin.Put(ctx, "large", strings.Repeat("x", 200<<10))
		}
		if !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Fatal(err)
		}
		for calls, result := 1, (etcdadmin.SpaceResult{}); !result.Done; calls++ {
			s.awaitHealthy(3)
			// Each call has a new Admin, which knows nothing of the last.
			result, err = etcdadmin.New(s.pool).RecoverSpace(ctx, key, etcdadmin.WithQuota(quota), etcdadmin.WithCompaction(10))
			if err != nil || calls > 10 {
				t.Fatalf("call %d: got %+v and %v", calls, result, err)
			}
			compacted = compacted || strings.HasPrefix(result.Step, "compacted")
		}
	}
	s.wantVoters(s.Member(0), 3)
}

func TestRecoverSpaceSaysThatTheDataFillsTheQuotaWhileKeysExpire(t *testing.T) {
	t.Parallel()
	const quota = 4 << 20
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 1, Flags: []string{fmt.Sprint("--quota-backend-bytes=", quota)}})
	s.fill("small", 20, 1)
	var err error
	for i := 0; i < 20 && err == nil; i++ {
		for full := error(nil); full == nil; { // At first a defragmentation makes room.
			_, full = s.Member(0).Admin.Put(ctx, rand.Text(), strings.Repeat("x", 20<<10))
		}
		testutil.Must(s.Member(0).Admin.Delete(ctx, fmt.Sprint("small", i)))
		_, err = s.admin.RecoverSpace(ctx, key, etcdadmin.WithQuota(quota), etcdadmin.WithCompaction(0))
	}
	wantA[*etcdadmin.UnsafeError](t, err, "the data itself fills the quota")
}

func TestDefragmentingFreshFilesComesToAnEnd(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{})
	s.writeAlmostACommitOfKeys()
	for range 20 {
		s.put("large", strings.Repeat("x", 200<<10))
	}
	for calls := 1; ; calls++ {
		s.awaitHealthy(3)
		result, err := s.admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(0, 0))
		if err != nil || calls > 12 {
			t.Fatalf("call %d: got %+v and %v", calls, result, err)
		}
		if result.Member == nil {
			return
		}
	}
}

func TestRecoverSpaceWithTheDefaultQuota(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Members: 1})
	s.raise(pb.AlarmType_NOSPACE, s.Member(0))
	result, err := s.admin.RecoverSpace(t.Context(), key)
	if s.inspect().Members[0].Version < "3.6" { // No status has the quota.
		wantA[*etcdadmin.UnsafeError](t, err, "WithQuota")
		result, err = s.admin.RecoverSpace(t.Context(), key, etcdadmin.WithQuota(2<<30))
	}
	if err != nil || !result.Done {
		t.Errorf("got %+v and %v", result, err)
	}
	s.wantVoters(s.Member(0), 1)
}
