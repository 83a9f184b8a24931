package pooltest

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file has the waits with which switches end. Their callers must hold c.busy.

var errNotYet = errors.New("not yet")

// awaitElection waits for a leader, if there can be one.
func (c *Cluster) awaitElection() {
	c.t.Helper()
	if c.etcd.Quorate() {
		c.Leader()
	}
}

// awaitCatchUp waits until every member has applied all that is committed. It needs a quorum.
func (c *Cluster) awaitCatchUp() {
	c.t.Helper()
	c.await("the members to catch up", func(ctx context.Context, m *machine) error { return m.member.CatchUp(ctx) })
}

// awaitStatus waits until the status of every running member passes a check.
func (c *Cluster) awaitStatus(what string, check func(*pb.StatusResponse) bool) {
	c.t.Helper()
	c.await(what, func(ctx context.Context, m *machine) error {
		status, err := pb.NewMaintenanceClient(m.member.Admin().ActiveConnection()).Status(ctx, &pb.StatusRequest{})
		if err == nil && !check(status) {
			err = errNotYet
		}
		return err
	})
}

// awaitPool waits until everything that the pool had connected to works again. It does not wait for a server that is
// behind a broken link, or that needs a quorum which is lost.
func (c *Cluster) awaitPool() {
	c.t.Helper()
	if (c.plane != nil || c.options.Auth) && !c.etcd.Quorate() {
		return
	}
	if c.plane != nil {
		testutil.NoError(c.t, c.plane.AwaitServers(context.Background()))
	}
	if c.kube != nil && c.broken[c.kube.Relay()] {
		return
	}
	if c.kube != nil && c.Pool.Status(c.Key).State != etcdpool.StateIdle {
		testutil.EventuallyEqual(c.t, "the pool to reconnect", func() bool { return c.Pool.Status(c.Key).State.Up() }, true)
	}
	if len(c.Pool.Status(c.Key).Members) == 0 {
		return
	}
	c.await("the pool to reconnect", func(ctx context.Context, m *machine) error {
		if c.broken[m.link()] {
			return nil
		}
		client, err := c.Pool.EtcdMember(ctx, c.Key, m.member.Node)
		if err == nil {
			_, err = client.Status(ctx, m.member.Node)
		}
		return err
	})
}

// await waits until a check passes for every machine whose member is running, and is not held back by a grey fault.
func (c *Cluster) await(what string, check func(context.Context, *machine) error) {
	c.t.Helper()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	testutil.Eventually(c.t, what, func() error {
		for _, m := range c.machines {
			if !m.started || !m.member.Running() || m.member.Impaired() {
				continue
			}
			if err := check(ctx, m); err != nil {
				return fmt.Errorf("%s: %w", m.member.Node, err)
			}
		}
		return nil
	})
}
