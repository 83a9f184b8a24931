package etcdpool_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func (f *fixture) awaitNodes() {
	f.t.Helper()
	var want []string
	for _, n := range f.Nodes() {
		want = append(want, n.Name)
	}
	testutil.Eventually(f.t, "the nodes", func() error {
		if got, err := f.pool.EtcdNodes(f.t.Context(), f.Key); err != nil || !slices.Equal(got, want) {
			return fmt.Errorf("got %v (%w), want %v", got, err, want)
		}
		return nil
	})
}

func TestManyCallsShareOneHandshakePerMember(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	for i := range 1000 {
		status, err := f.member(i%3).Status(t.Context(), "ignored")
		testutil.NoError(t, err)
		wantEqual(t, "member", status.Header.MemberId, f.Node(i%3).Member.ID())
	}
	for _, n := range f.Nodes() {
		wantEqual(t, "connections to "+n.Name, n.Member.Relay.Accepted(), 1)
	}
	wantEqual(t, "Secrets read", f.secrets.Reads(), 2)
	wantEqual(t, "pod lists", f.API.Count(testutil.Request{User: f.User, Verb: "list"}), 1)
}

func TestMembersFollowTheirPods(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(2))
	f.awaitNodes()
	testutil.Must(f.AddMember(t.Context()))
	f.awaitNodes()
	kept, gone := f.member(2), f.Node(2)
	testutil.NoError(t, gone.DeletePod(t.Context(), gone.Pod))
	testutil.EventuallyEqual(t, "connections to the member", gone.Member.Relay.Open, 0)
	wantReason(t, readEtcd(t.Context(), kept), remoteerr.TunnelFailed, gone.Name)

	testutil.NoError(t, gone.CreatePod(t.Context(), gone.Pod, map[string]string{"component": "etcd"}))
	f.awaitNodes()
	testutil.NoError(t, readEtcd(t.Context(), kept))
}

func TestEtcdGoesToAWorkingVoter(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*testutil.Node){
		"stopped member": func(n *testutil.Node) { n.Member.Stop() },
		"dead kubelet":   func(n *testutil.Node) { n.Kubelet.Stop() },
		"silent member":  func(n *testutil.Node) { n.Member.Relay.Freeze() },
	} {
		for _, when := range []string{"before connecting", "after connecting"} {
			t.Run(name+" "+when, func(t *testing.T) {
				t.Parallel()
				f := newFixture(t, members(3), impatient)
				sick := f.leader() // the one that calls would go to
				if when == "after connecting" {
					f.showLeader()
				}
				fault(f.Node(sick))
				f.leader()
				etcd := f.etcd()
				testutil.NoError(t, readEtcd(t.Context(), etcd))
				testutil.NoError(t, errOf(etcd.Put(t.Context(), "key", "value")))

				f.awaitMemberState(sick, etcdpool.StateDown)
				wantEqual(t, "the cluster's state", f.status().State, etcdpool.StateConnected)
				testutil.EventuallyEqual(t, "log lines on the member", func() int { return len(f.logs.Lines(f.Node(sick).Name)) }, 1)
			})
		}
	}
}

func TestEtcdNamesEveryMemberWhenNoneWorks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(2))
	f.Node(0).Kubelet.Stop()
	f.Node(1).Member.Relay.Refuse()
	failure := wantReason(t, errOf(f.pool.Etcd(t.Context(), f.Key)), remoteerr.TunnelFailed, f.Node(0).Name, f.Node(1).Name+" (Refused)")
	wantEqual(t, "node", failure.Node, "")
}

func TestAnEtcdMutationIsSentAtMostOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	f.showLeader()
	relay, admin := f.Node(f.leader()).Member.Relay, f.Etcd.Admin()
	version := func() int64 {
		for _, kv := range testutil.Must(admin.Get(t.Context(), "key")).Kvs {
			return kv.Version
		}
		return 0
	}
	relay.DropReplies()
	result := make(chan error)
	go func() { result <- errOf(f.etcd().Put(t.Context(), "key", "value")) }()
	testutil.EventuallyEqual(t, "the write", version, 1)
	relay.Cut()
	wantEqual(t, "MaybeSent", wantReason(t, <-result, remoteerr.Unreachable).MaybeSent, true)
	wantEqual(t, "writes", version(), 1)
}

func TestHeldTunnelsWorkWhileTheAPIBreakerIsOpen(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), impatient)
	live := f.live()
	etcd := f.etcd()
	f.Relay().Refuse()
	k := f.Kubeconfig()
	k.Server = "https://" + testutil.ClosedAddr(t)
	f.publish(f.kubeconfig(k))
	f.awaitState(etcdpool.StateDown)
	wantReason(t, readAPI(t.Context(), live), remoteerr.Refused)
	testutil.NoError(t, readEtcd(t.Context(), etcd))
}

func TestMaintenanceEndpointsNameOneMember(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	etcd := f.etcd()
	for _, n := range f.Nodes() {
		for _, endpoint := range []string{n.Name, n.Member.Relay.URL(), n.Member.Relay.Addr()} {
			status, err := etcd.Status(t.Context(), endpoint)
			testutil.NoError(t, err)
			wantEqual(t, "the member at "+endpoint, status.Header.MemberId, n.Member.ID())
		}
	}
	for _, endpoint := range []string{"", "nowhere"} {
		if _, err := etcd.Defragment(t.Context(), endpoint); err == nil || errors.Is(err, remoteerr.ErrConnection) || !strings.Contains(err.Error(), "0 etcd members") {
			t.Errorf("endpoint %q: got %v", endpoint, err)
		}
	}

	next := (f.leader() + 1) % 3
	testutil.NoError(t, errOf(etcd.MoveLeader(t.Context(), f.Node(next).Member.ID())))
	wantEqual(t, "leader", f.leader(), next)

	f.Node((next + 1) % 3).Kubelet.Stop()
	wantReason(t, errOf(etcd.Status(t.Context(), f.Node((next+1)%3).Name)), remoteerr.TunnelFailed)
}

func TestBorrowersCannotDisturbEachOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	bystander := f.etcd()
	events := bystander.Watch(t.Context(), "last")
	var wg sync.WaitGroup
	for i := range 12 {
		node := f.Node(i % 3)
		member, anyVoter := f.member(i%3), f.etcd()
		wg.Go(func() {
			own, plain := anyVoter.Watch(t.Context(), "last"), member.Client()
			status, err := plain.Status(t.Context(), "ignored")
			if err != nil || status.Header.MemberId != node.Member.ID() {
				t.Errorf("status of %s: %v, %v", node.Name, status, err)
			}
			if err := errors.Join(errOf(anyVoter.MemberList(t.Context())), errOf(member.Defragment(t.Context(), "")), member.Close(), anyVoter.Close()); err != nil {
				t.Error(err)
			}
			_ = plain.Close()
			for range own {
				t.Error("a closed client's watch got a response")
			}
		})
	}
	wg.Wait()
	testutil.NoError(t, errOf(bystander.Put(t.Context(), "last", "value")))
	wantEqual(t, "event", (<-events).Events[0].Type, clientv3.EventTypePut)
	for _, n := range f.Nodes() {
		wantEqual(t, "connections to "+n.Name, n.Member.Relay.Accepted(), 1)
	}
}
