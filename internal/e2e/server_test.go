//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// leaveWithin is how long the pool may stay on an API server that has no etcd.
const leaveWithin = 20 * time.Second

// leavesAServerThatLostItsEtcd makes no live call until the pool has moved, so
// the pool must notice the fault by itself.
func leavesAServerThatLostItsEtcd(t *testing.T, c *cluster) {
	o := newOperator(t, c, etcdpool.Kubeadm())
	leader := leaderName(o.awaitHealthy(t, 3))
	sick := c.node(t, o.writeAndRead(t))
	healthy := c.other(sick.name)

	old := healthy.createAccount(t)
	eventually(t, patience, "the informer watches through "+sick.name, func(ctx context.Context) error {
		if err := o.readCached(ctx, old); err != nil {
			return err
		}
		if node := o.traffic.snapshot().watchNode; node != sick.name {
			return fmt.Errorf("the watch is on %q", node)
		}
		return nil
	})
	event := healthy.createAccount(t)
	eventually(t, patience, "the informer has had an event to resume from", func(ctx context.Context) error { return o.readCached(ctx, event) })
	listsBefore := o.traffic.snapshot().lists
	if listsBefore == 0 {
		t.Fatal("the informer's first list was not counted")
	}
	forbidDown(t, o.pool)

	t.Logf("killing etcd on %s, whose API server the pool uses; %s leads", sick.name, leader)
	crashed := crashEtcd(t, sick)
	fresh := healthy.createAccount(t)

	// Waiting past the limit tells a slow pool from one that stays.
	eventually(t, 2*leaveWithin, "the cache has an object from after the fault", func(ctx context.Context) error {
		if err := o.readCached(ctx, fresh); err != nil {
			return fmt.Errorf("the pool is %s and watches through %s: %w", o.pool.Status(key).State, o.traffic.snapshot().watchNode, err)
		}
		return nil
	})
	t.Logf("the cache had the new object %v after the fault", since(crashed))
	o.writeAndRead(t)
	took, after := since(crashed), o.traffic.snapshot()
	t.Logf("live calls worked through %s %v after the fault", after.callNode, took)

	if took > leaveWithin {
		t.Errorf("the pool took %v to leave %s, want at most %v", took, sick.name, leaveWithin)
	}
	if after.callNode == sick.name || after.watchNode == sick.name {
		t.Errorf("the pool still uses %s: %+v", sick.name, after)
	}
	if after.lists != listsBefore {
		t.Errorf("the informer listed %d more times", after.lists-listsBefore)
	}
}

// forbidDown fails the test if the cluster's state becomes Down before it ends.
func forbidDown(t *testing.T, pool *etcdpool.Pool) {
	events := pool.Subscribe(t.Context())
	done := make(chan error, 1)
	go func() {
		var causes error
		for event := range events {
			if event.Type == etcdpool.EventDisconnected {
				causes = errors.Join(causes, fmt.Errorf("the state became Down: %w", event.Err))
			}
		}
		done <- causes
	}()
	// The test's context ends before this runs, which closes the channel.
	t.Cleanup(func() { must(t, "follow the state", <-done) })
}
