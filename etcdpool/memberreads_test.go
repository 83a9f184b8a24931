package etcdpool_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// failingFirst returns a context whose first n attempts get an answer, and the
// count of all its attempts.
func failingFirst(ctx context.Context, n int, answer error) (context.Context, *int) {
	attempts := new(int)
	return answeredBy(ctx, func() error {
		*attempts++
		if *attempts <= n {
			return answer
		}
		return nil
	}), attempts
}

func TestReadsAreRepeatedAfterAPassingAnswerAndChangesAreNot(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
	h := newHostedEtcd(t, e, e.Endpoints(), new(etcdTap).install)
	h.named(e.Member(1))
	type client = *etcdpool.EtcdClient
	calls := map[string]struct {
		call func(context.Context, client) error
		read bool
	}{
		"Get":        {readEtcd, true},
		"MemberList": {func(ctx context.Context, c client) error { return errOf(c.MemberList(ctx)) }, true},
		"Leases":     {func(ctx context.Context, c client) error { return errOf(c.Leases(ctx)) }, true},
		"AlarmList":  {func(ctx context.Context, c client) error { return errOf(c.AlarmList(ctx)) }, true},
		"reading Txn": {func(ctx context.Context, c client) error {
			return errOf(c.Txn(ctx).Then(clientv3.OpGet("key")).Commit())
		}, true},
		"writing Txn": {func(ctx context.Context, c client) error {
			return errOf(c.Txn(ctx).Then(clientv3.OpDelete("key")).Commit())
		}, false},
		"Put":   {func(ctx context.Context, c client) error { return errOf(c.Put(ctx, "key", "value")) }, false},
		"Grant": {func(ctx context.Context, c client) error { return errOf(c.Grant(ctx, 60)) }, false},
	}
	for route, c := range map[string]client{"any voter": h.anyVoter(), "named": h.named(e.Member(0))} {
		for answer, passes := range map[error]bool{
			rpctypes.ErrGRPCLeaderChanged: true, rpctypes.ErrGRPCNoLeader: true, rpctypes.ErrGRPCStopped: true,
			rpctypes.ErrGRPCTimeout: true, rpctypes.ErrGRPCTimeoutDueToLeaderFail: true, rpctypes.ErrGRPCTimeoutWaitAppliedIndex: true,
			rpctypes.ErrGRPCCompacted: false, rpctypes.ErrGRPCPermissionDenied: false, rpctypes.ErrGRPCRequestTooManyRequests: false,
		} {
			for name, tc := range calls {
				t.Run(route+"/"+rpctypes.ErrorDesc(answer)+"/"+name, func(t *testing.T) {
					ctx, attempts := failingFirst(t.Context(), 3, answer)
					err := tc.call(ctx, c)
					if passes && tc.read {
						testutil.NoError(t, err)
						wantEqual(t, "attempts", *attempts, 4)
					} else {
						wantEqual(t, "the answer", rpctypes.ErrorDesc(err), rpctypes.ErrorDesc(answer))
						wantEqual(t, "attempts", *attempts, 1)
					}
				})
			}
		}
	}
}

func TestRepeatedReadsEndInTimeWithTheMembersAnswer(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	const all, brief = 100, 500 * time.Millisecond
	for name, tc := range map[string]struct {
		limit, deadline time.Duration
		cancel          bool
		want            error
		usesAll         bool
	}{
		"as many attempts as clientv3 makes": {limit: time.Hour, deadline: time.Hour, want: rpctypes.ErrLeaderChanged, usesAll: true},
		"the EtcdTimeout":                    {limit: brief, deadline: time.Hour, want: rpctypes.ErrLeaderChanged},
		"the caller's deadline":              {limit: time.Hour, deadline: brief, want: rpctypes.ErrLeaderChanged},
		"the caller gives up":                {limit: time.Hour, deadline: time.Hour, cancel: true, want: context.Canceled},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHostedEtcd(t, e, e.Endpoints(), new(etcdTap).install, func(o *etcdpool.Options) { o.EtcdTimeout = tc.limit })
			for _, c := range []*etcdpool.EtcdClient{h.anyVoter(), h.named(e.Member(0))} {
				ctx, cancel := context.WithTimeout(t.Context(), tc.deadline)
				if tc.cancel {
					time.AfterFunc(brief, cancel)
				}
				ctx, attempts := failingFirst(ctx, 2*all, rpctypes.ErrGRPCLeaderChanged)
				err := readEtcd(ctx, c)
				cancel()
				if !errors.Is(err, tc.want) || *attempts < 2 || *attempts > all || (*attempts == all) != tc.usesAll {
					t.Errorf("got %v after %d attempts", err, *attempts)
				}
			}
			wantEqual(t, "failures", h.pool.Status(h.key).Members[0].Failures, 0)
		})
	}
}

func TestAnOldLearnersRefusalIsUnderstood(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
	h := newHostedEtcd(t, e, e.Endpoints(), new(etcdTap).install)
	h.named(e.Member(1))
	refusal := status.Error(codes.Unavailable, rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner))

	ctx, attempts := failingFirst(t.Context(), 1, refusal)
	wantEqual(t, "a named learner's answer", rpctypes.ErrorDesc(readEtcd(ctx, h.named(e.Member(0)))), rpctypes.ErrorDesc(refusal))
	wantEqual(t, "attempts", *attempts, 1)

	ctx, attempts = failingFirst(t.Context(), 1, refusal)
	testutil.NoError(t, errOf(h.anyVoter().Put(ctx, "key", "value")))
	wantEqual(t, "attempts", *attempts, 2)
}

func TestReadsOutlastTheLossOfTheLeader(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	h := newHostedEtcd(t, e, e.Endpoints())
	testutil.NoError(t, e.MoveLeader(t.Context(), e.Member(0)))
	follower := h.named(e.Member(1))
	e.Member(0).Crash()
	// It goes to a leader that is gone, and waits there until the election.
	testutil.NoError(t, readEtcd(t.Context(), follower))
}
