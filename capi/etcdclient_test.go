package capi_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func voters(n int) testutil.ClusterOptions {
	return testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: n, SkipReconfigCheck: true}}
}

func isUnsafe(err error) bool {
	_, unsafe := errors.AsType[*etcdadmin.UnsafeError](err)
	return unsafe
}

// The steps share one cluster, and wear it down in order.
func TestEtcdClient(t *testing.T) {
	r, ctx := newRig(t, voters(3)), t.Context()
	a, b, c, learner := r.Node(0), r.Node(1), r.Node(2), r.startLearner()
	var statuses atomic.Int32
	var leaderless atomic.Uint64 // the member that is made to say so
	clusters := r.manage(clustercache.Options{}, quickRetries, func(o *kcpadapter.Options) {
		o.Pool.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				err := invoke(ctx, method, request, reply, conn, options...)
				if status, ok := reply.(*pb.StatusResponse); ok {
					statuses.Add(1)
					if err == nil && status.Header.MemberId == leaderless.Load() {
						status.Leader = 0
					}
				}
				return err
			})}
	})
	r.awaitMembers(clusters)
	get := func(ctx context.Context, nodes ...string) (*etcd.Client, error) {
		return capi.EtcdClient(ctx, clusters.Pool(), r.Key, nodes)
	}
	on := func(t *testing.T, want *testutil.Node, nodes ...string) *etcd.Client {
		t.Helper()
		client, err := get(ctx, nodes...)
		testutil.NoError(t, err)
		status, err := client.EtcdClient.Status(ctx, client.EtcdClient.Endpoints()[0])
		testutil.NoError(t, err)
		if client.Endpoint != want.Pod || status.Header.MemberId != want.Member.ID() {
			t.Fatalf("of %v it took %s, which answers as %x; want %s", nodes, client.Endpoint, status.Header.MemberId, want.Pod)
		}
		return client
	}

	t.Run("it follows the order given, and Close closes no connection", func(t *testing.T) {
		before := r.connections()
		for _, n := range []*testutil.Node{c, a, b, c} {
			client := on(t, n, "absent", n.Name, a.Name)
			if members, err := client.Members(ctx); err != nil || len(members) != 4 {
				t.Errorf("got %d members and %v", len(members), err)
			}
			testutil.NoError(t, client.Close())
		}
		if opened := r.connections() - before; opened != 0 {
			t.Errorf("%d connections were opened", opened)
		}
	})
	t.Run("LeaderID follows a move", func(t *testing.T) {
		testutil.NoError(t, r.Etcd.MoveLeader(ctx, b.Member))
		client := on(t, b, b.Name)
		if client.LeaderID != b.Member.ID() {
			t.Errorf("before it, the leader is %x", client.LeaderID)
		}
		testutil.NoError(t, client.MoveLeader(ctx, a.Member.ID()))
		if got := on(t, b, b.Name).LeaderID; got != a.Member.ID() {
			t.Errorf("after it, the leader is %x", got)
		}
		if err := client.MoveLeader(ctx, learner.Member.ID()); !isUnsafe(err) || errors.Is(err, clustercache.ErrClusterNotConnected) {
			t.Errorf("a move to a learner gave %v", err)
		}
	})
	t.Run("a learner and a member with no leader come last", func(t *testing.T) {
		leaderless.Store(b.Member.ID())
		defer leaderless.Store(0)
		on(t, c, learner.Name, b.Name, c.Name)
		on(t, learner, learner.Name, b.Name)
		if got := on(t, b, "absent", b.Name, learner.Name).LeaderID; got != 0 {
			t.Errorf("the leader is %x", got)
		}
	})
	t.Run("an alarm is no failure", func(t *testing.T) {
		r.raiseNoSpace(a.Member)
		alarms, err := on(t, a, a.Name, b.Name).Alarms(ctx)
		if err != nil || !slices.Equal(alarms, []etcd.MemberAlarm{{MemberID: a.Member.ID(), Type: etcd.AlarmNoSpace}}) {
			t.Errorf("got %v and %v", alarms, err)
		}
	})
	t.Run("the caller's mistakes and cancellation are no outage", func(t *testing.T) {
		cancelled, cancel := context.WithCancel(ctx)
		cancel()
		if _, err := get(cancelled, "absent", a.Name); err != context.Canceled { //nolint:errorlint // It must be the bare one.
			t.Errorf("cancelled: got %v", err)
		}
		for _, nodes := range [][]string{nil, {""}} {
			if _, err := get(ctx, nodes...); err == nil || errors.Is(err, clustercache.ErrClusterNotConnected) {
				t.Errorf("the nodes %q: got %v", nodes, err)
			}
		}
	})
	t.Run("a deadline blames only the member that used it up", func(t *testing.T) {
		b.Member.Relay.Freeze()
		defer b.Member.Relay.Heal()
		brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		defer cancel()
		if _, err := get(brief, b.Name, a.Name); reason(err) != remoteerr.Timeout || strings.Contains(err.Error(), a.Name) {
			t.Errorf("got %v", err)
		}
	})
	t.Run("a silent member does not use up the pass", func(t *testing.T) {
		b.Member.Relay.Freeze()
		defer b.Member.Relay.Heal()
		// The pool needs 15 s to give up on the member.
		pass, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		if client, err := get(pass, b.Name, a.Name); err != nil || client.Endpoint != a.Pod {
			t.Errorf("got %+v and %v", client, err)
		}
	})
	t.Run("a removed member is not asked for its status", func(t *testing.T) {
		testutil.NoError(t, on(t, a, a.Name).RemoveMember(ctx, learner.Member.ID()))
		before := statuses.Load()
		if _, err := get(ctx, learner.Name); reason(err) == "" || statuses.Load() != before {
			t.Errorf("got %v, after %d requests", err, statuses.Load()-before)
		}
	})
	t.Run("a dead member is passed over, and its errors are typed", func(t *testing.T) {
		kept := on(t, c, c.Name)
		c.Member.Crash()
		on(t, a, c.Name, a.Name)
		for name, err := range map[string]error{
			"EtcdClient": errorOf(get(ctx, c.Name)),
			"Status":     errorOf(kept.EtcdClient.Status(ctx, kept.Endpoint)),
			"Members":    errorOf(kept.Members(ctx)),
			"Alarms":     errorOf(kept.Alarms(ctx)),
		} {
			if failure, _ := remoteerr.Find(err); reason(err) == "" || failure.Node != c.Name {
				t.Errorf("%s: got %v", name, err)
			}
		}
	})
	t.Run("beside a dead member, no other is removed, and it is not called healthy", func(t *testing.T) {
		client := on(t, a, a.Name)
		if err := client.RemoveMember(ctx, b.Member.ID()); !isUnsafe(err) {
			t.Errorf("got %v", err)
		}
		if members, err := client.Members(ctx); err != nil || len(members) != 3 {
			t.Errorf("got %d members and %v", len(members), err)
		}
		found := clusters.EtcdMemberConditions(ctx, r.Key, []string{b.Name, c.Name})
		if found[b.Name].Status != metav1.ConditionTrue || found[c.Name].Status != metav1.ConditionFalse {
			t.Errorf("got %+v", found)
		}
	})

	t.Run("the message is one line that does not depend on the order", func(t *testing.T) {
		one, other := errorOf(get(ctx, "gone", "absent")), errorOf(get(ctx, "absent", "gone"))
		if reason(one) == "" || reason(other) == "" {
			t.Fatalf("got %v and %v", one, other)
		}
		if text := one.Error(); text != other.Error() || strings.Contains(text, "\n") || !strings.Contains(text, "gone") || !strings.Contains(text, "absent") {
			t.Errorf("got %q and %q", one, other)
		}
	})
}
