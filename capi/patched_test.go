//go:build kcppatch

package capi_test

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"
	etcdutil "sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd/util"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/reconcilers/kubeadmcontrolplane"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/setup"
	"sigs.k8s.io/cluster-api/util/conditions"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// cause is the end of a message that quotes an error, which each side words its own way.
var cause = regexp.MustCompile(`(Failed to (?:connect to etcd|get etcd members)): .*`)

// findings prints all that a pass has found and set, but for times and causes.
func findings(plane *pkg.ControlPlane) string {
	found := struct {
		Members    []*etcd.Member
		Leader     *etcd.Member
		Alarms     []etcd.MemberAlarm
		Matching   bool
		Conditions map[string][]string
	}{plane.EtcdMembers, plane.EtcdLeader, plane.EtcdMembersAlarms, plane.EtcdMembersAndMachinesAreMatching, map[string][]string{}}
	add := func(name string, current []metav1.Condition, deprecated clusterv1.Conditions) { //nolint:staticcheck // KubeadmControlPlane still sets them.
		note := func(parts ...string) {
			found.Conditions[name] = append(found.Conditions[name], cause.ReplaceAllString(strings.Join(parts, " | "), "$1"))
		}
		for _, c := range current {
			note(c.Type, string(c.Status), c.Reason, c.Message)
		}
		for _, c := range deprecated {
			note(string(c.Type), string(c.Status), c.Reason, string(c.Severity), c.Message)
		}
	}
	add("control plane", plane.KCP.GetConditions(), plane.KCP.GetV1Beta1Conditions())
	for name, machine := range plane.Machines {
		add(name, machine.GetConditions(), machine.GetV1Beta1Conditions())
	}
	return string(testutil.Must(yaml.Marshal(found)))
}

func TestPatchedAndStockFindTheSame(t *testing.T) {
	for _, tt := range []struct {
		name   string
		voters int
		// change returns the node to ask first.
		change          func(*pair) *testutil.Node
		members, alarms int
		status          metav1.ConditionStatus
		message         string
	}{
		{name: "healthy", voters: 3, members: 3, status: metav1.ConditionTrue, change: func(p *pair) *testutil.Node { return p.Node(1) }},
		{name: "a learner", voters: 3, members: 4, status: metav1.ConditionFalse, message: "Waiting for learner", change: func(p *pair) *testutil.Node {
			p.startLearner()
			p.awaitMembers(p.cache)
			return p.Node(0)
		}},
		{name: "an unstarted member", voters: 3, members: 4, status: metav1.ConditionFalse, message: "Name not yet assigned", change: func(p *pair) *testutil.Node {
			p.addLearner()
			return p.Node(0)
		}},
		{name: "an alarm", voters: 3, members: 3, alarms: 1, status: metav1.ConditionFalse, message: "NOSPACE", change: func(p *pair) *testutil.Node {
			p.raiseNoSpace(p.Etcd.Member(1))
			return p.Node(1)
		}},
		{name: "no quorum", voters: 3, status: metav1.ConditionUnknown, message: "Failed to get etcd members", change: func(p *pair) *testutil.Node {
			p.Etcd.Member(1).Crash()
			p.Etcd.Member(2).Crash()
			return p.Node(0)
		}},
		{name: "no member answers", voters: 1, status: metav1.ConditionUnknown, message: "Failed to connect to etcd", change: func(p *pair) *testutil.Node {
			p.Etcd.Member(0).Crash()
			return p.Node(0)
		}},
	} {
		t.Run(tt.name, func(t *testing.T) {
			p := newPair(t, tt.voters)
			first := tt.change(p)
			patched, stock := p.pass(p.patched, first), p.pass(p.stock, first)
			if findings(patched) != findings(stock) {
				t.Errorf("patched:\n%s\nstock:\n%s", findings(patched), findings(stock))
			}
			overall := conditions.Get(patched.KCP, clusterHealthy)
			if len(patched.EtcdMembers) != tt.members || len(patched.EtcdMembersAlarms) != tt.alarms ||
				overall.Status != tt.status || !strings.Contains(overall.Message, tt.message) {
				t.Errorf("want %d members, %d alarms and %s with %q; got:\n%s", tt.members, tt.alarms, tt.status, tt.message, findings(patched))
			}
			t.Logf("patched: %s\nstock: %s", overall.Message, conditions.GetMessage(stock.KCP, clusterHealthy))
		})
	}
}

func TestPatchedSeesADeadMemberThatStockCallsHealthy(t *testing.T) {
	p := newPair(t, 3)
	dead := p.Node(2)
	dead.Member.Crash()
	p.leader()
	patched := p.pass(p.patched, dead)
	for _, n := range p.Nodes() {
		if conditions.IsFalse(patched.Machines[n.Name], memberHealthy) != (n == dead) || conditions.IsUnknown(patched.Machines[n.Name], memberHealthy) {
			t.Errorf("%s is misjudged:\n%s", n.Name, findings(patched))
		}
	}
	if !conditions.IsFalse(patched.KCP, clusterHealthy) {
		t.Errorf("the cluster is misjudged:\n%s", findings(patched))
	}
	if err := healthy(p.pass(p.stock, dead)); err != nil {
		t.Errorf("stock sees it too, so docs/migrating.md is out of date: %v", err)
	}
}

func TestPatchedGetsPastALearnerThatStopsStock(t *testing.T) {
	p := newPair(t, 1)
	learner := p.startLearner()
	p.awaitMembers(p.cache)
	if got, want := findings(p.pass(p.patched, learner)), findings(p.pass(p.stock, p.Node(0))); got != want {
		t.Errorf("patched, from the learner:\n%s\nstock, from the voter:\n%s", got, want)
	}
	if stock := p.pass(p.stock, learner); stock.EtcdMembers != nil {
		t.Errorf("stock gets past it too, so docs/migrating.md is out of date:\n%s", findings(stock))
	}
}

func TestPatchedMovesALeaderAndRemovesAMember(t *testing.T) {
	p, ctx := newPair(t, 3), t.Context()
	leaving, heir, other := p.Node(0), p.Node(1), p.Node(2)
	testutil.NoError(t, p.Etcd.MoveLeader(ctx, leaving.Member))
	before := p.connections()
	plane, workload := p.pass(p.patched, leaving), p.workload(p.patched)

	testutil.NoError(t, workload.ForwardEtcdLeadership(ctx, leaving.Name, heir.Name))
	// This time it does not lead, so there is nothing to move.
	testutil.NoError(t, workload.ForwardEtcdLeadership(ctx, leaving.Name, other.Name))
	if leader := p.leader(); leader != heir.Member {
		t.Errorf("%s leads, want %s", leader.Name, heir.Name)
	}
	if opened := p.connections() - before; opened != 0 {
		t.Errorf("%d connections were opened", opened)
	}

	for range 2 { // The second finds it gone.
		testutil.NoError(t, workload.RemoveEtcdMember(ctx, etcdutil.MemberForName(plane.EtcdMembers, leaving.Name), plane.Nodes))
	}
	// Its Machine is still there, and is the first in line.
	after := p.pass(p.patched, leaving)
	names := etcdutil.MemberNames(after.EtcdMembers)
	slices.Sort(names)
	if !slices.Equal(names, []string{heir.Name, other.Name}) || !conditions.IsFalse(after.Machines[leaving.Name], memberHealthy) {
		t.Errorf("after the removal:\n%s", findings(after))
	}
	testutil.NoError(t, p.RemoveNode(ctx, leaving))
	testutil.NoError(t, healthy(p.pass(p.patched, heir)))
}

func TestPatchedFollowsARotationOfTheEtcdCA(t *testing.T) {
	p, ctx := newPair(t, 3), t.Context()
	testutil.NoError(t, healthy(p.pass(p.stock, nil)))
	old, next := p.Etcd.CA(), testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	publish := func(signer *testutil.CA, trusted ...*testutil.CA) {
		testutil.NoError(t, p.admin.Update(ctx, testutil.TLSSecret(p.Key, "etcd", testutil.Bundle(trusted...), signer.KeyPEM)))
	}
	restartAll := func(trusted ...*testutil.CA) {
		for _, n := range p.Nodes() {
			n.Member.SetCAs(next, trusted...)
			testutil.NoError(t, n.Member.Restart(ctx))
			p.leader()
			p.awaitMembers(p.cache)
			testutil.NoError(t, healthy(p.pass(p.patched, n)))
		}
	}
	publish(old, old, next)
	restartAll(old, next)
	publish(next, next, old)
	restartAll(next)
	publish(next, next)

	for _, n := range p.Nodes() {
		n.Member.Relay.Cut()
	}
	for _, n := range p.Nodes() {
		testutil.Eventually(t, "a new connection to "+n.Name, func() error { return errorOf(capi.EtcdClient(ctx, p.cache.Pool(), p.Key, []string{n.Name})) })
	}
	for _, n := range p.Nodes() {
		testutil.NoError(t, healthy(p.pass(p.patched, n)))
	}
	// Stock still has the certificate that the old CA signed. Each member costs it a whole timeout.
	p.stock.EtcdCallTimeout = 2 * time.Second
	if healthy(p.pass(p.stock, nil)) == nil {
		t.Error("the old CA still works, so the rotation proves nothing")
	}
}

func TestPatchedOpensNoConnectionOnAWarmPass(t *testing.T) {
	p := newPair(t, 3)
	opened := func(m *pkg.Management) int {
		before := p.connections()
		for _, n := range p.Nodes() {
			testutil.NoError(t, healthy(p.pass(m, n)))
		}
		return p.connections() - before
	}
	if patched, stock := opened(p.patched), opened(p.stock); patched != 0 || stock < len(p.Nodes()) {
		t.Errorf("in %d passes, patched opened %d connections and stock %d", len(p.Nodes()), patched, stock)
	}
}

func TestPatchedReconcilerSetsItsConditionsThroughThePool(t *testing.T) {
	r := newRig(t, voters(1))
	kcp, machine := r.createControlPlane()
	r.newManager(manager.Options{Client: setup.ManagerClientOptions()})
	secrets := testutil.Must(setup.CreateSecretCachingClient(r.mgr))
	c := testutil.Must(capi.New(r.mgr, kcpOptions(secrets)))
	testutil.NoError(t, inject(t, &kubeadmcontrolplane.Reconciler{
		Client: r.mgr.GetClient(), APIReader: r.mgr.GetAPIReader(), SecretCachingClient: secrets, ClusterCache: c,
		// The reconciler's own clients could do nothing in this time.
		EtcdDialTimeout: time.Nanosecond, EtcdCallTimeout: time.Nanosecond, EtcdLogger: zap.NewNop(),
		RemoteConditionsGracePeriod: 5 * time.Minute,
	}, c).SetupWithManager(t.Context(), r.mgr, controller.Options{}))
	r.start()

	testutil.Eventually(t, "the conditions", func() error {
		testutil.NoError(t, r.admin.Get(t.Context(), client.ObjectKeyFromObject(kcp), kcp))
		testutil.NoError(t, r.admin.Get(t.Context(), client.ObjectKeyFromObject(machine), machine))
		if !conditions.IsTrue(kcp, clusterHealthy) || !conditions.IsTrue(machine, memberHealthy) {
			return errors.New("not healthy: " + conditions.GetMessage(kcp, clusterHealthy))
		}
		return nil
	})
}

func BenchmarkWarmPass(b *testing.B) {
	const rtt = 50 * time.Millisecond
	p := newPair(b, 3)
	p.Relay().Delay(rtt / 2)
	for _, subject := range []struct {
		name       string
		management *pkg.Management
	}{{"patched", p.patched}, {"stock", p.stock}} {
		b.Run(subject.name, func(b *testing.B) {
			testutil.NoError(b, healthy(p.pass(subject.management, nil)))
			before := p.connections()
			for b.Loop() {
				testutil.NoError(b, healthy(p.pass(subject.management, nil)))
			}
			b.ReportMetric(b.Elapsed().Seconds()/rtt.Seconds()/float64(b.N), "RTTs/op")
			b.ReportMetric(float64(p.connections()-before)/float64(b.N), "connections/op")
		})
	}
}
