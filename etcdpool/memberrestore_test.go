package etcdpool_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// sickMember makes members seem to lag, or to have no quorum.
type sickMember struct{ lags, noQuorum atomic.Bool }

func (s *sickMember) install(o *etcdpool.Options) {
	o.EtcdDialOptions = append(o.EtcdDialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			read, isRead := request.(*pb.RangeRequest)
			if isRead && !read.Serializable && s.noQuorum.Load() {
				return rpctypes.ErrGRPCTimeout
			}
			err := invoke(ctx, method, request, reply, conn, options...)
			if err == nil && isRead && read.Serializable && s.lags.Load() {
				reply.(*pb.RangeResponse).Header.Revision = 1
			}
			return err
		}))
}

func TestARestoreBehindOneServiceIsToldFromALaggingMember(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		next                           int // the member that the Service then leads to
		restored, auth, lags, noQuorum bool
		busy                           bool // Callers' answers stand in for all routine probes.
	}{
		"restored, same member":            {restored: true},
		"restored, same member, with auth": {restored: true, auth: true},
		"restored, another member":         {restored: true, next: 1},
		"restored, another, with auth":     {restored: true, next: 1, auth: true},
		"restored, and a quorum is late":   {restored: true, next: 1, noQuorum: true},
		"the same on a busy connection":    {restored: true, next: 1, noQuorum: true, busy: true},
		"another member lags":              {next: 1, lags: true},
		"it lags, and a quorum is late":    {next: 1, lags: true, noQuorum: true},
		"another member, with auth":        {next: 1, auth: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
			if tc.auth {
				enableEtcdAuth(t, e)
			}
			service, snapshot := testutil.NewTestRelay(t, e.Member(0).Relay.Addr()), testutil.Must(e.Snapshot(t.Context()))
			var sick sickMember
			h := newHostedEtcd(t, e, []string{service.Addr()}, sick.install, func(o *etcdpool.Options) {
				o.ProbeInterval = 100 * time.Millisecond
				if tc.busy {
					o.ProbeInterval = time.Hour
				}
			})
			etcd := h.anyVoter()
			events := etcd.Watch(t.Context(), "key")
			for range 5 {
				testutil.Must(etcd.Put(t.Context(), "key", "before"))
				receive(t, events)
			}

			service.Refuse()
			service.Cut()
			service.Retarget(e.Member(tc.next).Relay.Addr())
			if tc.restored {
				testutil.NoError(t, e.Restore(t.Context(), snapshot))
			}
			sick.lags.Store(tc.lags)
			sick.noQuorum.Store(tc.noQuorum)
			service.Heal()
			member := func() etcdpool.MemberStatus { return h.pool.Status(h.key).Members[0] }
			testutil.EventuallyEqual(t, "the member", func() uint64 { return member().ID }, e.Member(tc.next).ID())
			sick.noQuorum.Store(false)

			if tc.busy {
				testutil.NoError(t, readEtcd(t.Context(), etcd))
			}
			if tc.restored {
				wantReason(t, receive(t, events).Err(), remoteerr.Closed, "restored")
				events = etcd.Watch(t.Context(), "key")
			}
			for probes := 0; probes < 2 && !tc.restored; probes++ { // The second begins after the quorum is back.
				last := member().LastSuccess
				testutil.EventuallyEqual(t, "a probe", func() bool { return member().LastSuccess.After(last) }, true)
			}
			revision := testutil.Must(etcd.Put(t.Context(), "key", "after")).Header.Revision
			response := receive(t, events)
			testutil.NoError(t, response.Err())
			wantEqual(t, "the next event", response.Events[0].Kv.ModRevision, revision)
		})
	}
}

// clientv3 opens a stream for each set of metadata, and each stream must be checked by what it has seen itself.
func TestWatchesWithDifferentMetadataAllNoticeARestore(t *testing.T) {
	t.Parallel()
	ctx, e := t.Context(), testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	put := func(times int) {
		for range times {
			testutil.Must(e.Admin().Put(ctx, "key", strconv.Itoa(times)))
		}
	}
	snapshot, service := testutil.Must(e.Snapshot(ctx)), testutil.NewTestRelay(t, e.Member(0).Relay.Addr())
	h := newHostedEtcd(t, e, []string{service.Addr()})
	etcd := h.anyVoter()
	var watches []clientv3.WatchChan
	for _, id := range []string{"a", "b", "c"} {
		watches = append(watches, etcd.Watch(metadata.AppendToOutgoingContext(ctx, "request-id", id), "key"))
	}
	put(1)
	for _, watch := range watches {
		receive(t, watch)
	}

	service.Refuse()
	service.Cut()
	testutil.NoError(t, e.Restore(ctx, snapshot))
	put(20)
	service.Heal()
	for _, watch := range watches {
		last := receive(t, watch)
		wantReason(t, last.Err(), remoteerr.Closed)
	}
}
