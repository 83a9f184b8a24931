package pooltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Machine is a control-plane machine, as its infrastructure provider sees it.
type Machine struct {
	// Node is the name of its node, and of its etcd member.
	Node string
	// PeerURL is the URL by which to add its member.
	PeerURL string
	// Started is set once the machine has been told to run etcd, and stays set.
	Started bool
	// Dead is set once the machine is switched off for good, as by [Cluster.Crash].
	Dead bool
}

type machine struct {
	member *testutil.Member
	node   *testutil.Node // nil without an API server

	// These fields change only while both Cluster.busy and Cluster.mu are held.
	started, dead, cut bool

	// These fields matter only with Options.Pods, and are guarded by Cluster.busy.
	pod     *podRun // nil while there is none
	stopped bool    // by a switch, so that the kubelet leaves the member down
}

// Machines returns the machines, sorted by node. Any goroutine may call it.
func (c *Cluster) Machines() []Machine {
	c.mu.Lock()
	defer c.mu.Unlock()
	var machines []Machine
	for _, m := range c.machines {
		machines = append(machines, Machine{Node: m.member.Node, PeerURL: m.member.PeerURL(), Started: m.started, Dead: m.dead})
	}
	slices.SortFunc(machines, func(a, b Machine) int { return strings.Compare(a.Node, b.Node) })
	return machines
}

// CreateMachine adds a machine that has a Node and has never started etcd, unless a machine of
// that name exists. etcd knows nothing of the new machine: add its PeerURL as a learner, and then
// call [Cluster.StartMachine].
func (c *Cluster) CreateMachine(ctx context.Context, node string) error {
	return c.provide(ctx, "create", node, func(ctx context.Context) error {
		_, err := c.create(ctx, node)
		return err
	})
}

// StartMachine starts a machine's etcd with a value for --initial-cluster, as from [etcdadmin.Report.InitialCluster],
// and creates its etcd pod. It fails if etcd refuses that value. It does nothing if the machine has started already,
// and it does not wait for anything to catch up.
//
// With Options.Empty, the first machine that is started founds the cluster, from a value such as "cp-1=" and its PeerURL.
// Any other machines that this value lists are founders too.
//
// In a stacked cluster the machine's API server starts too, some seconds after the machine's member has been promoted.
func (c *Cluster) StartMachine(ctx context.Context, node, initialCluster string) error {
	return c.provide(ctx, "start", node, func(ctx context.Context) error {
		m := c.find(node)
		switch {
		case c.options.Pods:
			return errPodsOnly
		case m == nil:
			return errors.New("there is no such machine: create it first")
		case m.dead:
			return errors.New("it is dead")
		case m.started:
			return nil
		}
		if err := c.checkStorage(); err != nil {
			return err
		}
		if m.member.ID() == 0 {
			if err := c.launch(ctx, m, initialCluster); err != nil {
				return err
			}
		}
		if c.options.Auth && !c.authOn && c.etcd.Quorate() {
			if err := c.requirePassword(ctx); err != nil {
				return err
			}
		}
		return c.expose(ctx, m)
	})
}

// launch starts a machine's etcd for the first time, as a founder or as a member that has been added.
func (c *Cluster) launch(ctx context.Context, m *machine, initialCluster string) error {
	founders := cmp.Or(c.founders, initialCluster)
	isFounder := c.founders == "" || strings.Contains(founders+",", "="+m.member.PeerURL()+",")
	if !c.options.Empty || !isFounder {
		return m.member.Launch(ctx, initialCluster)
	}
	if initialCluster == "" {
		return fmt.Errorf("a founder needs an initial cluster, such as %s=%s", m.member.Name, m.member.PeerURL())
	}
	if err := m.member.Run(testutil.Flags{InitialCluster: initialCluster}); err != nil {
		return err
	}
	c.founders = founders
	return nil
}

// RestartMember stops a machine's etcd, if it runs, and starts it again with its data. It changes nothing else: the pod
// stays, and so does every fault but a stop. It does not wait until the member serves, which suits the function that
// [etcdadmin.Admin.Restart] takes.
func (c *Cluster) RestartMember(ctx context.Context, node string) error {
	return c.provide(ctx, "restart", node, func(context.Context) error {
		c.noteRemovals()
		switch m := c.find(node); {
		case m == nil:
			return errors.New("there is no such machine")
		case m.dead:
			return errors.New("it is dead")
		case !m.started:
			return errors.New("it has never started")
		case c.removed[m]:
			return errors.New("its member has been removed from etcd")
		case !c.options.Pods:
			return m.member.Relaunch()
		case m.pod == nil:
			return errors.New("it has no pod")
		default:
			m.member.Stop()
			m.stopped = false
			m.startContainer()
			return m.pod.failure
		}
	})
}

// DeleteMachine switches a machine off without letting its member hand over etcd's leadership, and deletes the machine
// with its pod and its Node. It does nothing if there is no machine of that name. Like a cloud provider, it leaves
// etcd's member list alone. After an error the machine is Dead, and can be deleted again.
func (c *Cluster) DeleteMachine(ctx context.Context, node string) error {
	return c.provide(ctx, "delete", node, func(ctx context.Context) error {
		if c.options.Pods {
			return errPodsOnly
		}
		m := c.find(node)
		if m == nil {
			return nil
		}
		c.switchOff(m)
		if err := c.checkStorage(); err != nil {
			return err
		}
		if m.node == nil {
			c.etcd.Discard(m.member)
		} else if err := c.kube.RemoveNode(ctx, m.node); err != nil {
			return err
		}
		c.change(func() { c.machines = slices.DeleteFunc(c.machines, func(other *machine) bool { return other == m }) })
		c.reroute()
		return nil
	})
}

// AddNode adds a machine whose member is a running voter, as "kubeadm join" does.
// It needs a quorum, and etcd makes it wait until the members have been connected
// for 5 s. For a node that never starts, use [Cluster.CreateMachine].
func (c *Cluster) AddNode(node string) {
	c.t.Helper()
	defer c.beginSwitch()()
	if c.options.Pods {
		c.t.Fatalf("pooltest: AddNode: %v", errPodsOnly)
	}
	if c.find(node) != nil {
		c.t.Fatalf("pooltest: there is a node %q already", node)
	}
	if !c.etcd.Quorate() {
		c.t.Fatal("pooltest: AddNode needs a quorum: call it before the members are stopped")
	}
	ctx, cancel := bounded(context.Background())
	defer cancel()
	m, err := c.create(ctx, node)
	testutil.NoError(c.t, err)
	testutil.NoError(c.t, c.etcd.Join(ctx, m.member))
	testutil.NoError(c.t, c.expose(ctx, m))
	c.await("the member to learn that it votes", func(_ context.Context, other *machine) error {
		if other == m && !m.member.Votes() {
			return errNotYet
		}
		return nil
	})
	c.awaitPool()
}

// Crash switches a machine off for good: its etcd, its kubelet and, in a stacked cluster, its API server. If its member
// is the leader, the member does not hand over the leadership first. The machine's pod and its Node stay. If the other
// members have a quorum it waits until they have a leader.
func (c *Cluster) Crash(node string) {
	c.t.Helper()
	defer c.beginSwitch()()
	c.switchOff(c.mustFind(node))
	c.awaitElection()
}

// provide runs one of the methods that stand in for an infrastructure provider, while it holds c.busy.
func (c *Cluster) provide(ctx context.Context, verb, node string, do func(context.Context) error) (err error) {
	ctx, cancel := bounded(ctx)
	defer cancel()
	select {
	case c.busy <- struct{}{}:
		defer func() { <-c.busy }()
		if err = ctx.Err(); err == nil {
			err = do(ctx)
		}
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("pooltest: %s the machine %q of %s: %w", verb, node, c.Key, err)
	}
	return nil
}

// checkStorage fails if the cluster is stacked and its etcd has no quorum, so that the API servers cannot write Nodes
// or pods. A call that waited for the API servers would hold c.busy, and so block the switch that could restore the
// quorum. The check passes if no machine is left alive, as there are then no objects to write.
func (c *Cluster) checkStorage() error {
	if c.plane != nil && !c.etcd.Quorate() && slices.ContainsFunc(c.machines, func(m *machine) bool { return m.started && !m.dead }) {
		return errors.New("the API servers' etcd has no quorum")
	}
	return nil
}

func (c *Cluster) create(ctx context.Context, node string) (m *machine, err error) {
	if c.options.Pods {
		return nil, errPodsOnly
	}
	if err := c.checkStorage(); err != nil {
		return nil, err
	}
	if m = c.find(node); m == nil {
		if m, err = c.prepare(node); err != nil {
			return nil, err
		}
	}
	if m.node == nil || m.started || m.dead {
		return m, nil
	}
	return m, client.IgnoreAlreadyExists(m.node.Register(ctx))
}

// prepare adds a machine of which neither etcd nor the API server knows.
func (c *Cluster) prepare(node string) (m *machine, err error) {
	if problems := validation.IsDNS1123Subdomain(node); len(problems) > 0 {
		return nil, fmt.Errorf("%q cannot be a node's name: %s", node, problems[0])
	}
	m = &machine{}
	if m.member, err = c.etcd.PrepareOn(node); err != nil {
		return nil, err
	}
	if c.kube != nil {
		if m.node, err = c.kube.NewNode(m.member); err != nil {
			c.etcd.Discard(m.member)
			return nil, err
		}
	}
	for _, strike := range c.everywhere {
		strike(m)
	}
	c.change(func() { c.machines = append(c.machines, m) })
	return m, nil
}

// expose lets pools find a member that has been launched: it marks the machine as started and, if there is an API
// server, creates the machine's Node and etcd pod. It can be called again after it has failed halfway.
func (c *Cluster) expose(ctx context.Context, m *machine) error {
	if n := m.node; n != nil {
		if err := client.IgnoreAlreadyExists(n.Register(ctx)); err != nil {
			return err
		}
		if err := client.IgnoreNotFound(n.DeletePod(ctx, n.Pod)); err != nil {
			return err
		}
		if err := n.CreateEtcdPod(ctx); err != nil {
			return err
		}
	}
	if c.plane != nil {
		c.plane.Enlist(m.member)
	}
	c.change(func() { m.started = true })
	c.reroute()
	return nil
}

func (c *Cluster) switchOff(m *machine) {
	c.noteRemovals()
	c.change(func() { m.dead = true })
	if m.node != nil {
		m.node.Kubelet.Stop()
	}
	if c.plane != nil {
		c.plane.Dismiss(m.member)
	}
	m.member.Crash()
}

// reroute tells the pools that the machines have changed. With an API server it does nothing, because a pool learns of
// the change from etcd's pods.
func (c *Cluster) reroute() {
	if c.kube == nil {
		c.fleet.refresh(c.Key)
	}
}

func (c *Cluster) change(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}

// find returns nil if there is no machine with that node.
func (c *Cluster) find(node string) *machine {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.machines {
		if m.member.Node == node {
			return m
		}
	}
	return nil
}

func (c *Cluster) mustFind(node string) *machine {
	c.t.Helper()
	m := c.find(node)
	if m == nil {
		c.t.Fatalf("pooltest: there is no node %q; the nodes are %v", node, c.Nodes())
	}
	return m
}
