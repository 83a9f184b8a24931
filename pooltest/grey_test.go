package pooltest_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

const allWell = "[Healthy Healthy Healthy] quorum true"

func member(t *testing.T, c *pooltest.Cluster, node string) *etcdpool.EtcdClient {
	t.Helper()
	etcd, err := c.Pool.EtcdMember(t.Context(), c.Key, node)
	testutil.NoError(t, err)
	return etcd
}

func status(t *testing.T, c *pooltest.Cluster, node string) *pb.StatusResponse {
	t.Helper()
	reply, err := member(t, c, node).Status(t.Context(), node)
	testutil.NoError(t, err)
	return (*pb.StatusResponse)(reply)
}

func put(t *testing.T, c *pooltest.Cluster, node, key string) {
	t.Helper()
	_, err := member(t, c, node).Put(t.Context(), key, "value")
	testutil.NoError(t, err)
}

// has reports whether a member's own copy has a key.
func has(t *testing.T, c *pooltest.Cluster, node, key string) bool {
	t.Helper()
	reply, err := member(t, c, node).Get(t.Context(), key, clientv3.WithSerializable())
	testutil.NoError(t, err)
	return reply.Count > 0
}

// wantStuck fails if a member carries out an operation within a second.
func wantStuck(t *testing.T, c *pooltest.Cluster, node string, op clientv3.Op) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := member(t, c, node).Do(ctx, op); err == nil {
		t.Fatalf("%s still serves", node)
	}
}

func roles(c *pooltest.Cluster) (leader string, followers []string) {
	leader = c.Leader()
	return leader, slices.DeleteFunc(c.Nodes(), func(node string) bool { return node == leader })
}

func wantWellAfterHeal(t *testing.T, c *pooltest.Cluster, key string) {
	t.Helper()
	c.Heal()
	for _, node := range c.Nodes() {
		if !has(t, c, node, key) {
			t.Errorf("%s has not caught up", node)
		}
	}
	if got := inspect(t, c); got != allWell {
		t.Errorf("after Heal: %s", got)
	}
}

func TestAStalledDiskShowsAtTheNextWrite(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{})
	leader, followers := roles(c)
	// A new cluster's last write settles its version. The read then follows all that the member had to store.
	testutil.EventuallyEqual(t, "the cluster is idle", func() bool { return status(t, c, followers[0]).GetStorageVersion() != "" }, true)
	testutil.Must(member(t, c, followers[0]).Get(t.Context(), "key"))
	c.StallDisk(followers[0])
	if got := inspect(t, c); got != allWell {
		t.Errorf("while idle: %s", got)
	}
	put(t, c, leader, "key")
	wantStuck(t, c, followers[0], clientv3.OpGet("key"))
	if has(t, c, followers[0], "key") || status(t, c, followers[0]).GetLeader() != c.MemberID(leader) {
		t.Error("the member has applied the write, or has missed its leader")
	}

	t.Log("a stalled member acknowledges nothing, also after a restart")
	testutil.NoError(t, c.RestartMember(t.Context(), followers[0]))
	c.StallDisk(followers[1])
	wantStuck(t, c, leader, clientv3.OpPut("other", "value"))
	wantWellAfterHeal(t, c, "key")

	t.Log("a stalled leader is replaced, and does not know")
	leader, followers = roles(c)
	c.StallDisk(leader)
	wantStuck(t, c, leader, clientv3.OpPut("other", "value"))
	testutil.EventuallyEqual(t, "another member leads", func() bool { return c.Leader() != leader }, true)
	put(t, c, followers[0], "later")
	if status(t, c, leader).GetLeader() != c.MemberID(leader) {
		t.Error("the stalled leader has learnt of the election")
	}
	c.Crash(leader) // The stall must not hold that up.
}

func TestAPartitionLeavesBothSidesInReach(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{})
	leader, followers := roles(c)
	c.Partition(leader)
	if status(t, c, leader).GetLeader() != 0 || c.Leader() == leader {
		t.Fatal("the leader still leads")
	}
	put(t, c, followers[0], "key")
	wantStuck(t, c, leader, clientv3.OpGet("key"))
	if has(t, c, leader, "key") {
		t.Error("the write has crossed the partition")
	}

	t.Log("partitions add up, and other switches do not wait for what they have broken")
	c.Partition(followers[0])
	c.MoveEndpoint()
	wantStuck(t, c, followers[1], clientv3.OpPut("other", "value"))
	wantWellAfterHeal(t, c, "key")
}

func TestASlowLinkDelaysClientsAndPeers(t *testing.T) {
	t.Parallel()
	const delay = 200 * time.Millisecond
	c := pooltest.New(t, pooltest.Options{})
	leader, followers := roles(c)
	slow := followers[0]
	c.Slow(slow, delay)
	// The quickest of three calls shows the link, and not a dial or a busy machine.
	took := func(do func()) time.Duration {
		quickest := time.Hour
		for range 3 {
			start := time.Now()
			do()
			quickest = min(quickest, time.Since(start))
		}
		return quickest
	}
	if d := took(func() { status(t, c, slow) }); d < 2*delay {
		t.Errorf("a status took %v", d)
	}
	c.StopMember(followers[1]) // The leader now needs the slow member for each write.
	if d := took(func() { put(t, c, leader, "key") }); d < 2*delay {
		t.Errorf("a write took %v", d)
	}
	wantWellAfterHeal(t, c, "key")
	testutil.Eventually(t, "the link is quick again", func() error {
		if took(func() { put(t, c, slow, "key") }) >= delay {
			return errors.New("it is slow")
		}
		return nil
	})
}
