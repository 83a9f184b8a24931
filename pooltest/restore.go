package pooltest

import (
	"context"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Restore does what an administrator does after a disaster. It stops all members, runs "etcdutl snapshot restore" on
// these nodes, and starts them as a cluster with a new cluster ID and new member IDs. The snapshot is what
// [etcdadmin.Admin.Snapshot] writes. With no nodes, it restores on every machine that has started and is not dead or
// removed. Any other machine that has started is switched off, as by [Cluster.Crash]. With Options.Pods, the other pods
// stay and lose their data.
//
// If most of the route's nodes are restored, Restore waits until the pool has switched to the new etcd. Otherwise an
// inspection finds ClusterReplaced, and it is for the code under test to call [etcdpool.Pool.AcceptEtcd].
//
// With Options.Auth, root keeps its present password. In a stacked cluster the API servers restart.
func (c *Cluster) Restore(snapshot []byte, nodes ...string) {
	c.t.Helper()
	defer c.beginSwitch()()
	members := c.membersToRestore(nodes)
	if len(snapshot) == 0 {
		c.t.Fatal("pooltest: Restore got an empty snapshot")
	}
	var servers []*testutil.APIServer
	for _, m := range c.machines {
		m.stopped = false
		if m.started && !c.options.Pods && !slices.Contains(members, m.member) {
			c.switchOff(m)
		} else if c.plane != nil && c.plane.ServerOn(m.member) != nil {
			servers = append(servers, c.plane.ServerOn(m.member))
		}
	}
	for _, server := range servers {
		server.Stop()
	}
	ctx, cancel := bounded(context.Background())
	defer cancel()
	testutil.NoError(c.t, c.etcd.RestoreOn(ctx, snapshot, members))
	clear(c.removed)
	if c.options.Auth {
		testutil.NoError(c.t, c.requirePassword(ctx))
	}
	c.awaitCatchUp()
	for _, server := range servers {
		testutil.NoError(c.t, server.Start(ctx))
	}
	c.awaitPool()
	c.awaitSwitch(ctx, members)
}

func (c *Cluster) membersToRestore(nodes []string) (members []*testutil.Member) {
	c.t.Helper()
	c.noteRemovals()
	canRun := func(m *machine) bool { return m.started && !m.dead && (m.pod != nil || !c.options.Pods) }
	for _, node := range nodes {
		if !canRun(c.mustFind(node)) {
			c.t.Fatalf("pooltest: cannot restore on %s, which is dead, has never started or has no pod", node)
		}
	}
	for _, m := range c.machines {
		if slices.Contains(nodes, m.member.Node) || len(nodes) == 0 && canRun(m) && !c.removed[m] {
			members = append(members, m.member)
		}
	}
	if len(members) == 0 {
		c.t.Fatal("pooltest: Restore needs a machine that has started and is not dead")
	}
	if slices.ContainsFunc(members, (*testutil.Member).Faulty) {
		c.t.Fatal("pooltest: Restore needs nodes with no grey fault: call Heal first, or restore on the other nodes")
	}
	return members
}

// awaitSwitch waits until the pool sends its calls to the restored members, if it will come to that by itself.
func (c *Cluster) awaitSwitch(ctx context.Context, members []*testutil.Member) {
	c.t.Helper()
	if len(c.broken) > 0 || len(c.Pool.Status(c.Key).Members) == 0 || 2*len(members) <= len(c.Pool.Status(c.Key).Members) {
		return
	}
	testutil.Eventually(c.t, "the pool to switch to the restored etcd", func() error {
		etcd, err := c.Pool.Etcd(ctx, c.Key)
		if err != nil {
			return err
		}
		_, err = etcd.MemberList(ctx)
		return err
	})
}
