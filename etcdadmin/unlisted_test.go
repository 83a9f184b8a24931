package etcdadmin_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// lingerer makes a running member seem to have been removed. A real one is gone
// too soon for a test to rely on.
type lingerer struct {
	id       uint64
	removed  atomic.Bool
	statuses atomic.Int32
}

func (l *lingerer) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	without := func(members []*pb.Member) []*pb.Member {
		return slices.DeleteFunc(members, func(m *pb.Member) bool { return l.removed.Load() && m.GetID() == l.id })
	}
	if removal, ok := reply.(*pb.MemberRemoveResponse); ok {
		l.removed.Store(true)
		list, err := pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{})
		removal.Header, removal.Members = list.GetHeader(), list.GetMembers()
		return err
	}
	err := invoke(ctx, method, request, reply, conn, options...)
	switch r := reply.(type) {
	case *pb.MemberListResponse:
		r.Members = without(r.Members)
	case *pb.StatusResponse:
		if r.GetHeader().GetMemberId() == l.id {
			l.statuses.Add(1)
		}
	}
	return err
}

func TestAMemberThatTheNewestListLacksIsNotAskedForItsStatus(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	testutil.NoError(t, e.MoveLeader(t.Context(), e.Member(0)))
	const gone = "cp-1=Healthy cp-2=Healthy quorum+0 NodeWithoutMember(cp-3)"
	id := e.Member(2).ID()
	for name, tc := range map[string]struct {
		cold, returns bool
		remove        func(context.Context, *etcdpool.Pool, *lingerer) error
	}{
		"removed by an Admin": {remove: func(ctx context.Context, pool *etcdpool.Pool, _ *lingerer) error {
			return etcdadmin.New(pool).Remove(ctx, key, id)
		}},
		"removed by a caller": {remove: func(ctx context.Context, pool *etcdpool.Pool, _ *lingerer) error {
			_, err := testutil.Must(pool.Etcd(ctx, key)).MemberRemove(ctx, id)
			return err
		}},
		"missing from an inspection's list": {returns: true, remove: func(ctx context.Context, pool *etcdpool.Pool, l *lingerer) error {
			l.removed.Store(true)
			_, err := etcdadmin.New(pool).Inspect(ctx, key)
			return err
		}},
		"missing from its own list when it is dialled": {cold: true, remove: func(_ context.Context, _ *etcdpool.Pool, l *lingerer) error {
			l.removed.Store(true)
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			l := &lingerer{id: id}
			var route etcdpool.Direct
			for _, m := range e.Members() {
				route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Address: m.Relay.Addr(), Node: m.Node})
			}
			pool := testutil.Must(etcdpool.New(etcdpool.Options{
				Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM))},
				Profile:     etcdpool.Profile{Route: route}, EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(l.intercept)},
			}))
			defer pool.Close()
			admin := etcdadmin.New(pool)
			if !tc.cold {
				await(t, admin, allHealthy)
			}
			testutil.NoError(t, tc.remove(t.Context(), pool, l))

			before := l.statuses.Load()
			await(t, admin, gone)
			if asked := l.statuses.Load() - before; asked != 0 {
				t.Errorf("it was asked %d times", asked)
			}
			// A caller's own request is the caller's business.
			testutil.Must(testutil.Must(pool.EtcdMember(t.Context(), key, "cp-3")).Status(t.Context(), ""))

			if tc.returns {
				l.removed.Store(false)
				if got := summary(testutil.Must(admin.Inspect(t.Context(), key))); got != allHealthy {
					t.Errorf("once it is listed again, got %s", got)
				}
			}
		})
	}
}
