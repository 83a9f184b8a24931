//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

func doesTheMainJob(t *testing.T, c *cluster) {
	o := newOperator(t, c, etcdpool.Kubeadm())
	t.Run("Inspect", func(t *testing.T) { inspects(t, o) })
	t.Run("Reads", func(t *testing.T) { reads(t, c, o) })
	t.Run("Exec", func(t *testing.T) { runsCommands(t, c, o) })
	t.Run("MoveLeader", func(t *testing.T) {
		moveLeader(t, c, o, c.other(leaderName(o.awaitHealthy(t, 3))))
	})
	t.Run("Defragment", func(t *testing.T) { defragments(t, o) })
	t.Run("Snapshot", func(t *testing.T) {
		result := o.saveSnapshot(t)
		if !result.Linearizable {
			t.Error("the snapshot is not linearizable")
		}
	})
}

func inspects(t *testing.T, o *operator) {
	began := time.Now()
	o.awaitHealthy(t, 3)
	t.Logf("a new pool had a healthy report after %v", since(began))

	began = time.Now()
	report, err := o.admin.Inspect(bounded(t), key)
	must(t, "inspect", err)
	t.Logf("the next inspection took %v", since(began))
	if !report.Quorum || report.FaultTolerance != 1 || len(report.Alarms) > 0 || len(report.Disagreements) > 0 {
		t.Errorf("the report is not that of a healthy cluster: %+v", report)
	}
	for _, m := range report.Members {
		if m.Node != m.Name {
			t.Errorf("the member %s is placed on the node %q", m.Name, m.Node)
		}
	}
}

func reads(t *testing.T, c *cluster, o *operator) {
	t.Logf("%s answered the live calls", o.writeAndRead(t))

	// The informer's list brings the first object, and its watch the second.
	for _, source := range []string{"list", "watch"} {
		account := c.nodes[0].createAccount(t)
		took := eventually(t, patience, "the cache has the object", func(ctx context.Context) error {
			return o.readCached(ctx, account)
		})
		t.Logf("the %s brought an object to the cache in %v", source, took)
	}
	if lists := o.traffic.snapshot().lists; lists != 1 {
		t.Errorf("the informer listed %d times, want once", lists)
	}
}

func moveLeader(t *testing.T, c *cluster, o *operator, to *node) {
	t.Helper()
	id := memberNamed(o.awaitHealthy(t, len(c.nodes)), to.name).ID
	began := time.Now()
	must(t, "move the leader", o.admin.MoveLeader(bounded(t), key, id))
	t.Logf("moving the leader to %s took %v", to.name, since(began))
	leader := leaderName(o.awaitHealthy(t, len(c.nodes)))
	if leader != to.name {
		t.Fatalf("%s leads, want %s", leader, to.name)
	}
}

func defragments(t *testing.T, o *operator) {
	before := wasteSpace(t, o)
	// No database here comes near the default threshold of 100 MiB.
	whenHalfEmpty := etcdadmin.WithThresholds(50, 0)
	for remaining := 2; remaining >= 0; remaining-- {
		o.awaitHealthy(t, 3)
		began := time.Now()
		result, err := o.admin.Defragment(bounded(t), key, whenHalfEmpty)
		must(t, "defragment", err)
		if result.Member == nil || result.Remaining != remaining {
			t.Fatalf("got %+v, want a member and %d remaining", result, remaining)
		}
		t.Logf("defragmenting %s took %v", result.Member.Name, since(began))
	}
	for _, m := range o.awaitHealthy(t, 3).Members {
		if was := memberNamed(before, m.Name).DBSize; m.DBSize > was/2 {
			t.Errorf("the database of %s has only gone from %d to %d bytes", m.Name, was, m.DBSize)
		}
	}
}

// wasteSpace leaves most of each member's file unused, and returns a report
// that shows it.
func wasteSpace(t *testing.T, o *operator) etcdadmin.Report {
	ctx := bounded(t)
	etcd, err := o.pool.Etcd(ctx, key)
	must(t, "get the etcd client", err)
	for range 8 {
		_, err := etcd.Put(ctx, "/e2e/ballast", strings.Repeat("x", 1<<20))
		must(t, "put", err)
	}
	deleted, err := etcd.Delete(ctx, "/e2e/ballast")
	must(t, "delete", err)
	_, err = etcd.Compact(ctx, deleted.Header.Revision, clientv3.WithCompactPhysical())
	must(t, "compact", err)

	var report etcdadmin.Report
	eventually(t, patience, "the space is free", func(context.Context) error {
		report = o.awaitHealthy(t, 3)
		for _, m := range report.Members {
			if m.DBSizeInUse > m.DBSize/3 {
				return fmt.Errorf("%s uses %d of %d bytes", m.Name, m.DBSizeInUse, m.DBSize)
			}
		}
		return nil
	})
	return report
}
