//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// keepsACrashedMemberUnhealthy crashes a follower on a node that the pool's API
// calls do not use. The balancer needs some seconds to notice, and meanwhile
// sends a share of the new tunnels to that node's API server, where they stall.
func keepsACrashedMemberUnhealthy(t *testing.T, c *cluster) {
	o := newOperator(t, c, etcdpool.Kubeadm())
	leader := leaderName(o.awaitHealthy(t, 3))
	victim := c.other(o.writeAndRead(t), leader)
	checkUnhealthy := func(ctx context.Context) error {
		report, err := o.admin.Inspect(ctx, key)
		if err != nil {
			return err
		}
		if m := memberNamed(report, victim.name); m.Health != etcdadmin.Unhealthy {
			return fmt.Errorf("%s is %v: %w", victim.name, m.Health, m.Cause)
		}
		return nil
	}

	// Left alone, the balancer may stall the first redial, a later one or none.
	// The hard case is a later one, which could undo the verdict. So the node gets
	// no connection until the verdict, and is not checked until it has had one.
	t.Cleanup(func() {
		victim.setBalanced(t, true)
		victim.setChecked(t, true)
	})
	victim.setBalanced(t, false)
	victim.setChecked(t, false)
	picksBefore := victim.picks(t)

	crashed := crashEtcd(t, victim)
	eventually(t, patience, "the member is Unhealthy", checkUnhealthy)
	t.Logf("%s was Unhealthy %v after its crash", victim.name, since(crashed))
	victim.setBalanced(t, true)

	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	inspections, stalled := 0, false
	for began := time.Now(); time.Since(began) < time.Minute; <-ticker.C {
		err := checkUnhealthy(bounded(t))
		if err != nil {
			t.Fatalf("%v after the crash: %v", since(crashed), err)
		}
		inspections++
		if !stalled && victim.picks(t) != picksBefore {
			t.Logf("a redial went to the API server of %s, %v after the crash", victim.name, since(crashed))
			stalled = true
			victim.setChecked(t, true)
		}
	}
	if !stalled {
		t.Errorf("no redial went to the API server of %s", victim.name)
	}
	t.Logf("it stayed so in all %d inspections of the next minute", inspections)
}
