package pooltest

import (
	"context"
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
	defer c.beginSwitch()()
	c.noteRemovals()
	c.mustFind(node).stop()
	c.awaitElection()
}

// LoseQuorum stops just enough voters to lose the quorum, newest first, and waits until the remaining members know
// that they have no leader.
func (c *Cluster) LoseQuorum() {
	c.t.Helper()
	defer c.beginSwitch()()
	c.noteRemovals()
	for _, m := range slices.Backward(c.machines) {
		if c.etcd.MajorityRuns() && m.member.Votes() {
			m.stop()
		}
	}
	c.awaitStatus("the leader to be missed", func(status *pb.StatusResponse) bool { return status.GetLeader() == 0 })
}

func (m *machine) stop() {
	m.stopped = m.pod != nil
	m.member.Stop()
}

// Cut closes the pool's connections to these nodes and makes new ones fail,
// while etcd runs on. With no nodes it cuts off the whole cluster.
func (c *Cluster) Cut(nodes ...string) {
	c.t.Helper()
	defer c.beginSwitch()()
	c.breakLinks(nodes, func(link *testutil.Relay, to *machine) {
		if to != nil {
			c.change(func() { to.cut = true })
		}
		link.Refuse()
		link.Cut()
	})
}

// Freeze makes the pool's connections to these nodes silent, including those that it opens later. With no nodes it
// freezes the connections to the whole cluster. Calls then last until a timeout, so consider setting shorter
// timeouts in Options.Pool.
func (c *Cluster) Freeze(nodes ...string) {
	c.t.Helper()
	defer c.beginSwitch()()
	c.breakLinks(nodes, func(link *testutil.Relay, _ *machine) { link.Freeze() })
}

// breakLinks applies a fault to the relays on the way to nodes or, if there are no nodes, on the way to the whole
// cluster. fault's second argument is the machine behind the relay, or nil for the API server's relay.
func (c *Cluster) breakLinks(nodes []string, fault func(link *testutil.Relay, to *machine)) {
	c.t.Helper()
	strike := func(m *machine) {
		c.broken[m.link()] = true
		fault(m.link(), m)
	}
	switch {
	case len(nodes) > 0:
		for _, node := range nodes {
			strike(c.mustFind(node))
		}
	case c.kube != nil:
		c.broken[c.kube.Relay()] = true
		fault(c.kube.Relay(), nil)
	default:
		c.everywhere = append(c.everywhere, strike)
		for _, m := range c.machines {
			strike(m)
		}
	}
}

// Heal mends all links, disks and partitions, and starts the members that StopMember or LoseQuorum
// stopped, unless they have been removed. It leaves alarms and dead machines as
// they are.
func (c *Cluster) Heal() {
	c.t.Helper()
	defer c.beginSwitch()()
	c.mendLinks()
	c.etcd.HealMembers()
	c.noteRemovals()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	for _, m := range c.machines {
		switch {
		case !m.started || m.dead || c.removed[m]:
		case !c.options.Pods:
			testutil.NoError(c.t, m.member.Start(ctx))
		case m.stopped:
			m.stopped = false
			m.startContainer()
		}
	}
	if c.etcd.Quorate() {
		c.Leader()
		c.awaitCatchUp()
		c.awaitPool()
	}
}

// RaiseAlarm activates an alarm for a node's member, as etcd would itself.
// Writes fail until it is disarmed. It needs a quorum.
func (c *Cluster) RaiseAlarm(node string, alarm etcdadmin.AlarmType) {
	c.t.Helper()
	defer c.beginSwitch()()
	kind, id := pb.AlarmType_value[string(alarm)], c.MemberID(node)
	if kind == 0 {
		c.t.Fatalf("pooltest: etcd has no alarm %q", alarm)
	}
	if id == 0 {
		c.t.Fatalf("pooltest: the member of %s has never started, so it can have no alarm", node)
	}
	if !c.etcd.Quorate() {
		c.t.Fatal("pooltest: RaiseAlarm needs a quorum: call it before the members are stopped")
	}
	ctx, cancel := bounded(context.Background())
	defer cancel()
	_, err := pb.NewMaintenanceClient(c.mustFind(c.Leader()).member.Admin().ActiveConnection()).Alarm(ctx,
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: id, Alarm: pb.AlarmType(kind)})
	testutil.NoError(c.t, err)
	c.awaitStatus("the alarm to spread", func(status *pb.StatusResponse) bool {
		return slices.ContainsFunc(status.GetErrors(), func(text string) bool {
			return strings.Contains(text, string(alarm)) && strings.Contains(text, strconv.FormatUint(id, 10))
		})
	})
}

// RotateCA replaces etcd's CA as an administrator would: the Secret gets both
// CAs, the members restart one at a time, and the Secret drops the old one.
// Members that restart without a quorum answer nothing until Heal.
func (c *Cluster) RotateCA() {
	c.t.Helper()
	defer c.beginSwitch()()
	if c.options.PlainHTTP {
		c.t.Fatal("pooltest: RotateCA needs TLS, and Options.PlainHTTP is set")
	}
	c.noteRemovals()
	old := c.etcd.CA()
	next, err := testutil.NewCA(testutil.CertOptions{})
	testutil.NoError(c.t, err)
	c.store(testutil.TLSSecret(c.Key, "etcd", testutil.Bundle(old, next), old.KeyPEM))
	ctx, cancel := bounded(context.Background())
	defer cancel()
	for _, m := range c.machines {
		m.member.SetCAs(next, old, next)
		if m.member.Running() && !c.removed[m] {
			testutil.NoError(c.t, m.member.Restart(ctx))
		}
	}
	c.etcd.SetCA(next)
	c.store(testutil.TLSSecret(c.Key, "etcd", next.CertPEM, next.KeyPEM))
	if c.etcd.Quorate() {
		c.Leader()
		c.awaitPool()
	}
}

// MoveEndpoint gives the API server a new address in the kubeconfig. If there is no API server, it gives
// each member a new address in the route. The old addresses take no new connections, and the new
// addresses are neither cut nor frozen. The links from an API server to single nodes stay as they are,
// even if they are cut or frozen.
func (c *Cluster) MoveEndpoint() {
	c.t.Helper()
	defer c.beginSwitch()()
	if c.kube != nil {
		old := c.kube.Relay()
		_, err := c.kube.MoveEndpoint()
		testutil.NoError(c.t, err)
		old.Refuse()
		c.store(c.kube.KubeconfigSecret())
	} else {
		c.change(func() { c.moves, c.moved = c.moves+1, false })
		c.mendLinks()
		c.reroute()
	}
	hasAddress := c.kube != nil || slices.ContainsFunc(c.machines, func(m *machine) bool { return m.started })
	if hasAddress && c.Pool.Status(c.Key).State != etcdpool.StateIdle {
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

func (c *Cluster) mendLinks() {
	if c.kube != nil {
		c.kube.Relay().Heal()
	}
	for _, m := range c.machines {
		m.link().Heal()
		c.change(func() { m.cut = false })
	}
	clear(c.broken)
	c.everywhere = nil
}

// link returns the relay on the way to this machine alone.
func (m *machine) link() *testutil.Relay {
	if m.node != nil {
		return m.node.Kubelet.Relay
	}
	return m.member.Relay
}

// noteRemovals records which members were removed from etcd. Only a running member can tell that, so call noteRemovals
// before stopping any member.
func (c *Cluster) noteRemovals() {
	for _, m := range c.machines {
		if m.member.Removed() {
			c.removed[m] = true
		}
	}
}
