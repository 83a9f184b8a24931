package etcdadmin_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func names(members []etcdadmin.Member) string {
	var all []string
	for _, m := range members {
		all = append(all, m.Name)
	}
	return fmt.Sprint(all)
}

// verified asks until the answer is no longer "not yet".
func verified(t *testing.T, admin *etcdadmin.Admin) (v etcdadmin.Verification) {
	t.Helper()
	testutil.Eventually(t, "a verdict", func() (err error) {
		v, err = admin.Verify(t.Context(), key)
		if err != nil && !isA[*etcdadmin.NotYetError](err) {
			t.Fatal(err)
		}
		return err
	})
	return v
}

func TestVerifyFindsTheMemberWhoseDataDiffers(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		// values are what each member has written behind the log's back; "" is nothing.
		values [3]string
		odd    string
		alarm  bool
	}{
		"none":                        {values: [3]string{"a", "a", "a"}, odd: ""},
		"a follower's value":          {values: [3]string{"a", "b", "a"}, odd: "[cp-2]"},
		"the leader's value":          {values: [3]string{"b", "a", "a"}, odd: "[cp-1]"},
		"no majority":                 {values: [3]string{"a", "b", "c"}, odd: "[]"},
		"a follower's lost write":     {values: [3]string{"a", "a", ""}, odd: "[cp-3]"},
		"the leader's lost write":     {values: [3]string{"", "a", "a"}, odd: "[cp-1]"},
		"a write of one member's own": {values: [3]string{"", "a", ""}, odd: "[cp-2]"},
		"the same, during an alarm":   {values: [3]string{"", "a", ""}, odd: "[cp-2]", alarm: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e, _, admin := tappedThree(t)
			awaitIdle(t, admin)
			for i, value := range tc.values {
				if value != "" {
					e.Member(i).PutLocally("key", value)
				}
			}
			if tc.alarm {
				testutil.Must(pb.NewMaintenanceClient(e.Member(0).Admin().ActiveConnection()).Alarm(t.Context(),
					&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: e.Member(1).ID(), Alarm: pb.AlarmType_CORRUPT}))
			}
			v := verified(t, admin)
			if v.Consistent != (tc.odd == "") || names(v.Odd) != cmp.Or(tc.odd, "[]") || v.Revision == 0 {
				t.Errorf("got %v with the odd %s at revision %d, want %s", v.Consistent, names(v.Odd), v.Revision, tc.odd)
			}
		})
	}
}

// awaitIdle waits until all members have applied the whole log, the version's entry included.
func awaitIdle(t *testing.T, admin *etcdadmin.Admin) {
	t.Helper()
	testutil.EventuallyEqual(t, "the members are level", func() bool {
		members := testutil.Must(admin.Inspect(t.Context(), key)).Members
		return !slices.ContainsFunc(members, func(m etcdadmin.Member) bool { return m.RaftAppliedIndex != members[0].RaftIndex })
	}, true)
}

func TestVerifyHashesTheLeaderLastAndRaisesNoFalseAlarm(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	learner := testutil.Must(e.Prepare())
	testutil.Must(admin.AddLearner(t.Context(), key, learner.PeerURL()))
	testutil.NoError(t, learner.Start(t.Context()))
	testutil.Eventually(t, "the learner has a name", func() error {
		if v, err := admin.Verify(t.Context(), key); err != nil || names(v.Unchecked) != "[cp-4]" {
			return fmt.Errorf("got %+v and %w", v, err)
		}
		return nil
	})
	p.sent = nil
	verified(t, admin)
	p.wantSent(t, "hash@cp-2 hash@cp-3 hash@cp-1")

	ctx, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	defer writer.Wait()
	defer stop()
	writer.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			if put, err := e.Member(0).Admin().Put(ctx, "key", strconv.Itoa(n)); err == nil && n%100 == 99 {
				_, _ = e.Member(0).Admin().Compact(ctx, put.Header.Revision-50)
			}
		}
	})
	for range 20 {
		if v := verified(t, admin); !v.Consistent {
			t.Fatalf("under writes and compactions: got %+v", v)
		}
	}
}

func TestVerifyWaitsOrRefuses(t *testing.T) {
	t.Parallel()
	e, p, admin := tappedThree(t)
	for _, answer := range []error{rpctypes.ErrFutureRev, rpctypes.ErrCompacted} {
		p.before = func(string) error { return answer }
		_, err := admin.Verify(t.Context(), key)
		wantA[*etcdadmin.NotYetError](t, err)
		p.wantSent(t, "hash@cp-2")
	}
	e.Member(2).Stop()
	_, err := admin.Verify(t.Context(), key)
	wantUnsafe(t, err, "cp-3 is Unhealthy")
	p.wantSent(t, "")
}

func TestAHashMayOutlastTheEtcdTimeoutAndComparesOnlyEqualCompactions(t *testing.T) {
	t.Parallel()
	const timeout = 2 * time.Second
	var hashes atomic.Int64
	r := newUpkeepRig(t, testutil.EtcdOptions{Members: 2}, etcdpool.Options{EtcdTimeout: timeout, EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			hash, hashing := reply.(*pb.HashKVResponse)
			if hashing && hashes.Load() == 0 {
				time.Sleep(timeout + timeout/5) // The time that passes is what is tested.
			}
			err := invoke(ctx, method, request, reply, conn, options...)
			if hashing && err == nil {
				hash.CompactRevision, hash.Hash = hashes.Add(1), uint32(hashes.Load())
			}
			return err
		})}})
	_, err := r.admin.Verify(t.Context(), key)
	if !isA[*etcdadmin.NotYetError](err) || !strings.Contains(err.Error(), "have not compacted up to the same revision") {
		t.Errorf("got %v", err)
	}
}
