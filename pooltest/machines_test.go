package pooltest_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// members lists the members as name@node:health.
func members(t *testing.T, c *pooltest.Cluster) string {
	report, err := etcdadmin.New(c.Pool).Inspect(t.Context(), c.Key)
	if err != nil {
		return err.Error()
	}
	var found []string
	for _, m := range report.Members {
		found = append(found, fmt.Sprintf("%s@%s:%v", m.Name, m.Node, m.Health))
	}
	return strings.Join(found, " ")
}

func awaitMembers(t *testing.T, c *pooltest.Cluster, what, want string) {
	t.Helper()
	testutil.EventuallyEqual(t, what, func() string { return members(t, c) }, want)
}

// objects lists the Nodes and the pods.
func objects(t *testing.T, remote client.Reader) string {
	t.Helper()
	var nodes corev1.NodeList
	var pods corev1.PodList
	testutil.NoError(t, remote.List(t.Context(), &nodes))
	testutil.NoError(t, remote.List(t.Context(), &pods))
	var names []string
	for _, node := range nodes.Items {
		names = append(names, node.Name)
	}
	for _, pod := range pods.Items {
		names = append(names, pod.Name)
	}
	return strings.Join(names, " ")
}

func TestAMachineFromCreationToDeletion(t *testing.T) {
	t.Parallel()
	for _, apiServer := range []bool{false, true} {
		t.Run(fmt.Sprint("API server ", apiServer), func(t *testing.T) {
			t.Parallel()
			const first = "cp-1@cp-1:Healthy"
			c, ctx := pooltest.New(t, pooltest.Options{Members: 1, APIServer: apiServer}), t.Context()
			admin := etcdadmin.New(c.Pool)
			expect := func(stage, wantMembers, wantObjects string, want ...pooltest.Machine) {
				t.Helper()
				awaitMembers(t, c, stage, wantMembers)
				if got := c.Machines()[1:]; !slices.Equal(got, want) {
					t.Errorf("%s: the new machines are %+v, want %+v", stage, got, want)
				}
				if !apiServer {
					return
				}
				if got := objects(t, testutil.Must(client.New(c.RESTConfig(), client.Options{}))); got != wantObjects {
					t.Errorf("%s: the objects are %s, want %s", stage, got, wantObjects)
				}
			}
			refused := func(says string, err error) {
				t.Helper()
				if err == nil || !strings.Contains(err.Error(), says) {
					t.Errorf("want %q, got %v", says, err)
				}
			}
			twice := func(call func() error) {
				t.Helper()
				testutil.NoError(t, call())
				testutil.NoError(t, call())
			}

			refused("cannot be a node's name", c.CreateMachine(ctx, "../new"))
			refused("create it first", c.StartMachine(ctx, "new", ""))
			cancelled, cancel := context.WithCancel(ctx)
			cancel()
			refused("context canceled", c.CreateMachine(cancelled, "late"))
			twice(func() error { return c.CreateMachine(ctx, "new") })
			m := pooltest.Machine{Node: "new", PeerURL: c.Machines()[1].PeerURL}
			expect("created", first, "cp-1 new etcd-cp-1", m)

			refused("add the member first", c.StartMachine(ctx, "new", "new="+m.PeerURL))
			id := testutil.Must(admin.AddLearner(ctx, c.Key, m.PeerURL))
			c.Heal()
			expect("never started", first+" @:Unhealthy", "cp-1 new etcd-cp-1", m)

			refused("start etcd member new", c.StartMachine(ctx, "new", "new="+m.PeerURL))
			initialCluster := testutil.Must(testutil.Must(admin.Inspect(ctx, c.Key)).InitialCluster(id, "new"))
			twice(func() error { return c.StartMachine(ctx, "new", initialCluster) })
			m.Started = true
			expect("started", first+" new@new:Healthy", "cp-1 new etcd-cp-1 etcd-new", m)

			c.Crash("new")
			c.Heal()
			m.Dead = true
			refused("it is dead", c.StartMachine(ctx, "new", initialCluster))
			expect("crashed", first+" new@new:Unknown", "cp-1 new etcd-cp-1 etcd-new", m)

			twice(func() error { return c.DeleteMachine(ctx, "new") })
			expect("deleted", first+" new@:Unknown", "cp-1 etcd-cp-1")
			testutil.NoError(t, admin.RemoveNode(ctx, c.Key, "new"))

			c.RotateCA()
			c.AddNode("new")
			if got, want := members(t, c), first+" new@new:Healthy"; got != want || c.MemberID("new") == id {
				t.Errorf("after AddNode the members are %s, want %s with a new ID", got, want)
			}
		})
	}
}

func TestAStackedClusterLivesInItsOwnEtcd(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{Members: 1, Stacked: true, Pool: etcdpool.Options{ProbeInterval: time.Second}})
	live := testutil.Must(c.Pool.LiveClient(t.Context(), c.Key))
	if stored := testutil.Must(c.Etcd().Get(t.Context(), "/registry/minions/cp-1")); stored.Count != 1 {
		t.Error("the Node is not stored in the cluster's etcd")
	}
	c.RotateCA()
	c.AddNode("cp-2")

	c.LoseQuorum()
	testutil.EventuallyEqual(t, "the API servers fail too", func() etcdpool.State { return c.Pool.Status(c.Key).State }, etcdpool.StateDown)
	if err := c.CreateMachine(t.Context(), "cp-3"); err == nil || !strings.Contains(err.Error(), "no quorum") {
		t.Errorf("creating a machine: %v", err)
	}
	c.Heal()

	// What is left then has nothing of the first machine.
	testutil.Eventually(t, "the removal", func() error { return etcdadmin.New(c.Pool).RemoveNode(t.Context(), c.Key, "cp-1") })
	testutil.NoError(t, c.DeleteMachine(t.Context(), "cp-1"))
	awaitMembers(t, c, "the pool follows", "cp-2@cp-2:Healthy")
	testutil.Eventually(t, "a live call", func() error { return live.List(t.Context(), &corev1.NodeList{}) })
	if got, want := objects(t, testutil.Must(client.New(c.RESTConfig(), client.Options{}))), "cp-2 etcd-cp-2"; got != want {
		t.Errorf("the objects are %s, want %s", got, want)
	}
	// The test must end cleanly without a quorum.
	c.LoseQuorum()
}

func TestClustersShareOnlyTheirPool(t *testing.T) {
	t.Parallel()
	a := pooltest.New(t, pooltest.Options{Members: 1})
	b := a.Another(pooltest.Options{Members: 2})
	c := b.Another(pooltest.Options{Members: 1, Key: client.ObjectKey{Namespace: "other", Name: "test"}})
	if got, want := fmt.Sprint(a.Key, b.Key, c.Key), "default/test default/test-2 other/test"; got != want || a.Pool != c.Pool {
		t.Errorf("the keys are %s, want %s in one pool", got, want)
	}
	a.Cut()
	a.AddNode("late")
	c.RotateCA()
	got := []string{inspect(t, a), inspect(t, b), inspect(t, c)}
	if want := []string{"unreachable", "[Healthy Healthy] quorum true", "[Healthy] quorum true"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if secrets := b.Secrets(); len(secrets) != 1 || secrets[0].Name != "test-2-etcd" {
		t.Errorf("the second cluster's Secrets are %v", secrets)
	}
}
