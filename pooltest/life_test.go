package pooltest_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

func report(t *testing.T, c *pooltest.Cluster) etcdadmin.Report {
	t.Helper()
	r, err := etcdadmin.New(c.Pool).Inspect(t.Context(), c.Key)
	testutil.NoError(t, err)
	return r
}

func snapshot(t *testing.T, c *pooltest.Cluster) []byte {
	t.Helper()
	var data bytes.Buffer
	_, err := etcdadmin.New(c.Pool).Snapshot(t.Context(), c.Key, &data)
	testutil.NoError(t, err)
	return data.Bytes()
}

// create creates machines, and returns the initial cluster with which they found one.
func create(t *testing.T, c *pooltest.Cluster, nodes ...string) string {
	t.Helper()
	for _, node := range nodes {
		testutil.NoError(t, c.CreateMachine(t.Context(), node))
	}
	var entries []string
	for _, m := range c.Machines() {
		entries = append(entries, m.Node+"="+m.PeerURL)
	}
	return strings.Join(entries, ",")
}

func TestAPoolOfYourOwnFollowsAnEmptyClusterAsItGrows(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{Empty: true, Auth: true})
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: c.Credentials(), ProfileFor: c.ProfileFor}))
	t.Cleanup(pool.Close)
	c.Notify(pool)
	admin := etcdadmin.New(pool)
	if _, err := admin.Inspect(ctx, c.Key); err == nil || len(c.Machines()) > 0 {
		t.Fatalf("got %v, and the machines %v", err, c.Machines())
	}

	founder := create(t, c, "a")
	for _, wrong := range []string{"", "b=https://127.0.0.1:1"} {
		if c.StartMachine(ctx, "a", wrong) == nil {
			t.Fatalf("%q has founded a cluster", wrong)
		}
	}
	testutil.NoError(t, c.StartMachine(ctx, "a", founder))
	if !testutil.Must(c.Etcd().AuthStatus(ctx)).Enabled {
		t.Error("authentication is off")
	}
	both := create(t, c, "b")
	if c.StartMachine(ctx, "b", both) == nil {
		t.Fatal("a machine that was not added has started")
	}
	var id uint64
	testutil.Eventually(t, "the learner is added", func() (err error) {
		id, err = admin.AddLearner(ctx, c.Key, c.Machines()[1].PeerURL)
		return err
	})
	testutil.NoError(t, c.StartMachine(ctx, "b", both))
	testutil.Eventually(t, "the learner is promoted", func() error { return admin.Promote(ctx, c.Key, id) })
}

func TestSeveralMachinesFoundAClusterTogether(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{Empty: true})
	if got := inspect(t, c); got != "unreachable" {
		t.Errorf("with no member: %s", got)
	}
	c.MoveEndpoint() // Neither switch may wait for a member.
	c.Heal()
	founders := create(t, c, "a", "b", "c")
	for _, node := range c.Nodes() {
		testutil.NoError(t, c.StartMachine(t.Context(), node, founders))
	}
	// StartMachine waits neither for the members nor for the pool.
	testutil.EventuallyEqual(t, "all three serve", func() bool {
		r, err := etcdadmin.New(c.Pool).Inspect(t.Context(), c.Key)
		return err == nil && len(r.Members) == 3 && r.FaultTolerance == 1
	}, true)
}

func TestPlainHTTPWithAPassword(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{Empty: true, PlainHTTP: true, Auth: true})
	testutil.NoError(t, c.StartMachine(ctx, "a", create(t, c, "a")))
	put(t, c, "a", "key")

	password := func() string {
		i := slices.IndexFunc(c.Secrets(), func(s corev1.Secret) bool { return s.Name == "test-etcd-auth" })
		return string(c.Secrets()[i].Data["password"])
	}
	url := report(t, c).Members[0].ClientURLs[0]
	stranger := testutil.Must(testutil.NewAdmin(nil, url))
	defer stranger.Close()
	if _, err := stranger.Get(ctx, "key"); !strings.HasPrefix(url, "http://") || !errors.Is(err, rpctypes.ErrUserEmpty) {
		t.Errorf("with no password, %s says %v", url, err)
	}
	old := password()
	testutil.Must(stranger.Authenticate(ctx, "root", old))
	backup := snapshot(t, c)
	for _, flip := range []func(){c.RotatePassword, func() { c.Restore(backup) }} {
		flip()
		put(t, c, "a", "key")
		testutil.Eventually(t, "the Secret's password works", func() error {
			_, err := stranger.Authenticate(ctx, "root", password())
			return err
		})
		if _, err := stranger.Authenticate(ctx, "root", old); !errors.Is(err, rpctypes.ErrAuthFailed) {
			t.Errorf("the old password gets %v", err)
		}
	}
}

func TestRestartMemberRestartsAndChangesNothingElse(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{Auth: true})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	put(t, c, "cp-1", "key")
	machines, id := c.Machines(), c.MemberID("cp-1")
	// Restart returns nil only once it has seen a new process.
	testutil.NoError(t, etcdadmin.New(c.Pool).Restart(ctx, c.Key, id, func(ctx context.Context) error {
		return c.RestartMember(ctx, "cp-1")
	}))
	if !has(t, c, "cp-1", "key") || c.MemberID("cp-1") != id || !slices.Equal(c.Machines(), machines) {
		t.Error("the member has changed")
	}

	c.Cut("cp-2")
	testutil.NoError(t, c.RestartMember(ctx, "cp-2"))
	testutil.EventuallyEqual(t, "only the link is broken", func() string { return inspect(t, c) }, "[Healthy Unknown Healthy] quorum true")

	c.Crash("cp-3")
	testutil.NoError(t, c.CreateMachine(ctx, "cp-4"))
	for node, says := range map[string]string{"cp-3": "dead", "cp-4": "never started", "cp-5": "no such machine"} {
		if err := c.RestartMember(ctx, node); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v", node, err)
		}
	}
}

func TestRestoreGoesBackToTheSnapshot(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{})
	put(t, c, "cp-1", "before")
	backup, first := snapshot(t, c), report(t, c)
	wantBackup := func() {
		t.Helper()
		etcd, err := c.Pool.Etcd(ctx, c.Key)
		testutil.NoError(t, err)
		if got := testutil.Must(etcd.Get(ctx, "", clientv3.WithPrefix())); got.Count != 1 || string(got.Kvs[0].Key) != "before" {
			t.Errorf("got %v", got.Kvs)
		}
	}
	put(t, c, "cp-1", "after")
	c.LoseQuorum()
	c.Restore(backup)
	wantBackup()
	second := report(t, c)
	if got := inspect(t, c); got != allWell || second.ClusterID == first.ClusterID {
		t.Errorf("got %s, with the cluster ID %x", got, second.ClusterID)
	}

	t.Log("one restored member of three has to be accepted")
	c.Restore(backup, "cp-2")
	third := report(t, c)
	if !slices.ContainsFunc(third.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterReplaced }) {
		t.Fatalf("got %+v", third)
	}
	testutil.NoError(t, c.Pool.AcceptEtcd(c.Key, third.ClusterID))
	c.Heal()
	wantBackup()
	if got := inspect(t, c); got != "[Healthy] quorum true" || !c.Machines()[0].Dead {
		t.Errorf("got %s, and %+v", got, c.Machines())
	}
}

func TestAStackedClustersObjectsGoBackWithARestore(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{Members: 1, Stacked: true, Auth: true})
	backup := snapshot(t, c)
	kube := testutil.Must(client.New(c.RESTConfig(), client.Options{}))
	later := &corev1.Namespace{}
	later.Name = "later"
	testutil.NoError(t, kube.Create(ctx, later))
	c.Restore(backup)
	if err := kube.Get(ctx, client.ObjectKeyFromObject(later), later); err == nil || client.IgnoreNotFound(err) != nil {
		t.Errorf("got %v", err)
	}
	put(t, c, "cp-1", "key")
}
