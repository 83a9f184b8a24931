package pooltest

import (
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file has the grey faults, under which a member runs on and still gives its status.

// StallDisk makes every write to a node's disk block until Heal, also after a restart. As on a real disk, nothing shows
// while the cluster is idle. From the next write on, the member stores, acknowledges and applies nothing, and serves no
// linearizable read. If it leads, the others then elect another leader, and it goes on naming itself.
func (c *Cluster) StallDisk(node string) {
	c.t.Helper()
	defer c.beginSwitch()()
	testutil.NoError(c.t, c.mustFind(node).member.StallDisk())
}

// Slow delays all that goes to or from a node until Heal: the pool's calls, and its member's messages to and from the
// other members. A round trip takes twice the delay. The members' election timeout is 1 s.
func (c *Cluster) Slow(node string, delay time.Duration) {
	c.t.Helper()
	defer c.beginSwitch()()
	if delay <= 0 {
		c.t.Fatalf("pooltest: Slow needs a positive delay, and got %v: to end a delay, call Heal", delay)
	}
	c.breakLinks([]string{node}, func(link *testutil.Relay, to *machine) {
		link.Delay(delay)
		to.member.DelayPeers(delay)
	})
}

// Partition silences the network between these nodes' members and all the other members, until Heal. The pool still
// reaches both sides. It waits until a side with a quorum has a leader, and the other voters know that they have none.
func (c *Cluster) Partition(nodes ...string) {
	c.t.Helper()
	defer c.beginSwitch()()
	var side []*testutil.Member
	for _, node := range nodes {
		side = append(side, c.mustFind(node).member)
	}
	if len(side) == 0 || !slices.ContainsFunc(c.machines, func(m *machine) bool { return !slices.Contains(side, m.member) }) {
		c.t.Fatalf("pooltest: Partition needs a node on each side: give some of %v, and not all", c.Nodes())
	}
	c.etcd.Partition(side...)
	testutil.EventuallyEqual(c.t, "the minority to miss its leader", func() bool {
		return !slices.ContainsFunc(c.machines, func(m *machine) bool { return !m.member.MissesLeader() })
	}, true)
	c.awaitElection()
}
