//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// removesADeadMachinesMember gives the work to a pool that has never seen the
// machine, its pod or its Node.
func removesADeadMachinesMember(t *testing.T, c *cluster) {
	dead := c.nodes[0]
	dead.switchOff(t)
	c.drop(dead)
	core, now := c.nodes[0].api.CoreV1(), *metav1.NewDeleteOptions(0)
	eventually(t, patience, "the pod is deleted", func(ctx context.Context) error {
		return client.IgnoreNotFound(core.Pods(metav1.NamespaceSystem).Delete(ctx, "etcd-"+dead.name, now))
	})
	eventually(t, patience, "the Node is deleted", func(ctx context.Context) error {
		return client.IgnoreNotFound(core.Nodes().Delete(ctx, dead.name, now))
	})

	o := newOperator(t, c, etcdpool.Kubeadm())
	var report etcdadmin.Report
	eventually(t, patience, "the others confirm their list", func(ctx context.Context) (err error) {
		if report, err = o.admin.Inspect(ctx, key); err == nil && !report.Linearizable {
			err = fmt.Errorf("no quorum confirmed the list: %+v", report)
		}
		return err
	})
	member, found := report.MemberOn(dead.name)
	if !found || member.Name != dead.name || member.Node != "" {
		t.Fatalf("want the member %s on no node, and MemberOn gives %+v", dead.name, member)
	}
	if left := report.Unaccounted(c.nodes[0].name, c.nodes[1].name); len(left) != 1 || left[0].ID != member.ID {
		t.Errorf("the members that no machine accounts for are %+v", left)
	}

	took := eventually(t, patience, "the member is removed", func(ctx context.Context) error {
		return o.admin.RemoveNode(ctx, key, dead.name)
	})
	t.Logf("removing the member of %s by its node's name took %v", dead.name, took)
	checkGone(t, c, o, dead)
}

func removesTheLeader(t *testing.T, c *cluster) {
	o := newOperator(t, c, etcdpool.Kubeadm())
	leaving := c.other(o.writeAndRead(t))
	moveLeader(t, c, o, leaving)
	id := memberNamed(o.awaitHealthy(t, len(c.nodes)), leaving.name).ID

	// etcd refuses until the members have been connected for some seconds.
	took := eventually(t, patience, "the member is removed", func(ctx context.Context) error {
		return o.admin.Remove(ctx, key, id)
	})
	t.Logf("removing the leader %s took %v", leaving.name, took)
	c.drop(leaving)
	checkGone(t, c, o, leaving)
}

func checkGone(t *testing.T, c *cluster, o *operator, gone *node) {
	t.Helper()
	if report := o.awaitHealthy(t, len(c.nodes)); memberNamed(report, gone.name).ID != 0 {
		t.Errorf("%s is still a member: %+v", gone.name, report)
	}
	o.writeAndRead(t)
}
