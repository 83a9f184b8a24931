package pooltest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// StopMember stops a node's etcd, keeping its data. If the others have a quorum
// it waits until they have a leader.
func (c *Cluster) StopMember(node string) {
	c.t.Helper()
	c.noteRemovals()
	c.member(node).Stop()
	if c.quorate() {
		c.Leader()
	}
}

// LoseQuorum stops just enough members, from the last, and waits until the
// others know that they have no leader.
func (c *Cluster) LoseQuorum() {
	c.t.Helper()
	for _, m := range slices.Backward(c.etcd.Members()) {
		if c.quorate() && m.Running() {
			m.Stop()
		}
	}
	c.awaitStatus("the leader to be missed", func(status *pb.StatusResponse) bool { return status.GetLeader() == 0 })
}

// Cut closes the pool's connections to these nodes and makes new ones fail,
// while etcd runs on. With no nodes it cuts off the whole cluster.
func (c *Cluster) Cut(nodes ...string) {
	c.t.Helper()
	links := c.links(nodes)
	if len(nodes) == 0 {
		nodes = c.Nodes()
	}
	c.mu.Lock()
	for _, node := range nodes {
		c.cut[node] = true
	}
	c.mu.Unlock()
	for _, link := range links {
		c.broken[link] = true
		link.Refuse()
		link.Cut()
	}
}

// Freeze makes the pool's connections to these nodes silent, new ones too. With
// no nodes it freezes the whole cluster's. Calls then last until a timeout, so
// consider shorter ones in Options.Pool.
func (c *Cluster) Freeze(nodes ...string) {
	c.t.Helper()
	for _, link := range c.links(nodes) {
		c.broken[link] = true
		link.Freeze()
	}
}

// Heal mends all links, and starts the members that StopMember or LoseQuorum
// stopped, unless they have been removed. It leaves alarms as they are.
func (c *Cluster) Heal() {
	c.t.Helper()
	c.mu.Lock()
	clear(c.cut)
	c.mu.Unlock()
	for _, link := range append(c.links(nil), c.links(c.Nodes())...) {
		link.Heal()
	}
	clear(c.broken)
	c.noteRemovals()
	ctx, cancel := c.bounded()
	defer cancel()
	for _, m := range c.etcd.Members() {
		if !c.removed[m] {
			testutil.NoError(c.t, m.Start(ctx))
		}
	}
	c.Leader()
	c.awaitPool()
}

// RaiseAlarm activates an alarm for a node's member, as etcd would itself.
// Writes fail until it is disarmed. It needs a quorum.
func (c *Cluster) RaiseAlarm(node string, alarm etcdadmin.AlarmType) {
	c.t.Helper()
	kind, m := pb.AlarmType_value[string(alarm)], c.member(node)
	if kind == 0 {
		c.t.Fatalf("pooltest: etcd has no alarm %q", alarm)
	}
	if !c.quorate() {
		c.t.Fatal("pooltest: RaiseAlarm needs a quorum: call it before the members are stopped")
	}
	ctx, cancel := c.bounded()
	defer cancel()
	_, err := pb.NewMaintenanceClient(c.member(c.Leader()).Admin().ActiveConnection()).Alarm(ctx,
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType(kind)})
	testutil.NoError(c.t, err)
	c.awaitStatus("the alarm to spread", func(status *pb.StatusResponse) bool {
		return slices.ContainsFunc(status.GetErrors(), func(text string) bool {
			return strings.Contains(text, string(alarm)) && strings.Contains(text, strconv.FormatUint(m.ID(), 10))
		})
	})
}

// RotateCA replaces etcd's CA as an administrator would: the Secret gets both
// CAs, the members restart one at a time, and the Secret drops the old one.
// Members that restart without a quorum answer nothing until Heal.
func (c *Cluster) RotateCA() {
	c.t.Helper()
	c.noteRemovals()
	old := c.ca
	next, err := testutil.NewCA(testutil.CertOptions{})
	testutil.NoError(c.t, err)
	publish := func(bundle []byte, signer *testutil.CA) {
		c.secrets.Set(testutil.TLSSecret(c.Key, "etcd", bundle, signer.KeyPEM))
		c.Pool.Refresh(c.Key)
	}
	publish(testutil.Bundle(old, next), old)
	ctx, cancel := c.bounded()
	defer cancel()
	for _, m := range c.etcd.Members() {
		m.SetCAs(next, old, next)
		if m.Running() && !c.removed[m] {
			testutil.NoError(c.t, m.Restart(ctx))
		}
	}
	c.ca = next
	publish(next.CertPEM, next)
	if c.quorate() {
		c.Leader()
		c.awaitPool()
	}
}

// MoveEndpoint gives the API server a new address in the kubeconfig or, if there
// is none, each member a new address in the route. The old addresses take no
// new connections, and the new ones are neither cut nor frozen. The links
// behind an API server, to single nodes, stay as they are.
func (c *Cluster) MoveEndpoint() {
	c.t.Helper()
	old := c.links(nil)
	if c.kube != nil {
		_, err := c.kube.MoveEndpoint()
		testutil.NoError(c.t, err)
		old[0].Refuse()
		c.secrets.Set(c.kube.KubeconfigSecret())
	} else {
		for _, link := range old {
			link.Heal()
		}
		clear(c.broken)
		c.mu.Lock()
		c.moves, c.moved = c.moves+1, false
		clear(c.cut)
		c.mu.Unlock()
	}
	c.Pool.Refresh(c.Key)
	if c.Pool.Status(c.Key).State != etcdpool.StateIdle {
		testutil.EventuallyEqual(c.t, "the pool to dial the new address", c.dialledSinceMove, true)
	}
	c.awaitPool()
}

func (c *Cluster) dialledSinceMove() bool {
	if c.kube != nil {
		return c.kube.Relay().Accepted() > 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.moved
}

// links returns the relays on the way to nodes or, with none, to the whole cluster.
func (c *Cluster) links(nodes []string) (links []*testutil.Relay) {
	c.t.Helper()
	if len(nodes) == 0 && c.kube != nil {
		return []*testutil.Relay{c.kube.Relay()}
	}
	if len(nodes) == 0 {
		nodes = c.Nodes()
	}
	for _, node := range nodes {
		m := c.member(node)
		link := m.Relay
		if c.kube != nil {
			link = c.kube.Node(slices.Index(c.etcd.Members(), m)).Kubelet.Relay
		}
		links = append(links, link)
	}
	return links
}

// noteRemovals remembers who was removed, while there are members to tell.
func (c *Cluster) noteRemovals() {
	for _, m := range c.etcd.Members() {
		if m.Removed() {
			c.removed[m] = true
		}
	}
}

func (c *Cluster) quorate() bool {
	c.noteRemovals()
	running := 0
	for _, m := range c.etcd.Members() {
		if m.Running() && !c.removed[m] {
			running++
		}
	}
	return 2*running > len(c.etcd.Members())-len(c.removed)
}

// awaitStatus waits until the status of every running member passes a check.
func (c *Cluster) awaitStatus(what string, check func(*pb.StatusResponse) bool) {
	c.t.Helper()
	c.await(what, func(ctx context.Context, m *testutil.Member) error {
		status, err := pb.NewMaintenanceClient(m.Admin().ActiveConnection()).Status(ctx, &pb.StatusRequest{})
		if err == nil && !check(status) {
			err = errors.New("not yet")
		}
		return err
	})
}

// awaitPool waits until what the pool had connected to works again, but for
// what lies behind a broken link.
func (c *Cluster) awaitPool() {
	c.t.Helper()
	if c.kube != nil && c.broken[c.kube.Relay()] {
		return
	}
	if c.kube != nil && c.Pool.Status(c.Key).State != etcdpool.StateIdle {
		testutil.EventuallyEqual(c.t, "the pool to reconnect", func() bool { return c.Pool.Status(c.Key).State.Up() }, true)
	}
	if len(c.Pool.Status(c.Key).Members) == 0 {
		return
	}
	c.await("the pool to reconnect", func(ctx context.Context, m *testutil.Member) error {
		if c.broken[c.links([]string{m.Node})[0]] {
			return nil
		}
		client, err := c.Pool.EtcdMember(ctx, c.Key, m.Node)
		if err == nil {
			_, err = client.Status(ctx, m.Node)
		}
		return err
	})
}

func (c *Cluster) await(what string, check func(context.Context, *testutil.Member) error) {
	c.t.Helper()
	ctx, cancel := c.bounded()
	defer cancel()
	testutil.Eventually(c.t, what, func() error {
		for _, m := range c.etcd.Members() {
			if !m.Running() {
				continue
			}
			if err := check(ctx, m); err != nil {
				return fmt.Errorf("%s: %w", m.Node, err)
			}
		}
		return nil
	})
}
