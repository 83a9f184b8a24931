//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// perMachine bounds the making or replacing of one machine, and a recovery. It is well below Cluster API's resync
// period of 10 minutes, so a controller that nothing wakes fails the test.
const perMachine = 5 * time.Minute

func (l *life) create(t *testing.T) {
	l.management.create(t, "cluster.yaml")
	// The first API server starts long after this, so the programs never reach it but through the relay.
	l.connect(l.pointAt(t, l.relay))
	l.awaitWhole(t, perMachine)
	l.timeUnavailability()
	l.writer = startWriter(l.ctx, l.workload.ConfigMaps(metav1.NamespaceDefault))
}

func (l *life) scaleUp(t *testing.T) {
	l.change(t, `{"replicas": 3}`)
	l.awaitWhole(t, 2*perMachine)
}

func (l *life) upgrade(t *testing.T) {
	l.change(t, `{"version": "v1.34.3"}`)
	l.awaitWhole(t, 3*perMachine)
}

// crash cuts the power of etcd's leader, and leaves the rest to a MachineHealthCheck.
func (l *life) crash(t *testing.T) {
	l.management.create(t, "healthcheck.yaml")
	// The programs come to rest first, so that no reconcile that is left over happens to find the crash.
	time.Sleep(30 * time.Second)
	before := l.provider.nodes()
	i := slices.IndexFunc(before, func(n node) bool { return testutil.Must(n.askEtcd(l.ctx)).leads })
	if i < 0 {
		t.Fatal("etcd has no leader")
	}
	machine := client.ObjectKey{Namespace: key.Namespace, Name: l.provider.machineOn(before[i])}
	crashed := time.Now()
	l.provider.switchOff(l.ctx, machine.Name)

	noticed := l.await(t, perMachine, "the crash is noticed", func(ctx context.Context) error {
		m := &clusterv1.Machine{}
		if err := l.management.Get(ctx, machine, m); err != nil {
			return client.IgnoreNotFound(err)
		}
		if meta.IsStatusConditionTrue(m.Status.Conditions, controlplanev1.KubeadmControlPlaneMachineEtcdMemberHealthyCondition) {
			return errors.New("the dead member is said to be healthy")
		}
		return nil
	})
	// Kubernetes takes 50 s to call the Node unreachable, which wakes the stock program.
	if took := noticed.Sub(crashed); *programs == "pool" && took > 40*time.Second {
		t.Errorf("the crash was noticed after %v, so not by the pool", took)
	}
	whole := l.awaitWhole(t, 2*perMachine)
	l.figures.note("After the crash, the member was said to be healthy for %.1f s, and the cluster was whole after %.0f s.",
		noticed.Sub(crashed).Seconds(), whole.Sub(crashed).Seconds())
	l.wantNodes(t, append(slices.Delete(slices.Clone(before), i, i+1), slices.Max(before)+1))
}

// move changes the kubeconfig's address while the old one still answers, and then closes the old one.
func (l *life) move(t *testing.T) {
	const notice = 30 * time.Second
	before, old := l.provider.nodes(), l.relay
	l.relay = l.spare
	l.pointAt(t, l.relay)
	time.Sleep(notice)
	l.figures.note("%v after the kubeconfig changed, %d connections were open to the old address.", notice, old.Open())
	if *programs == "pool" && old.Open() > 0 {
		t.Errorf("%d connections to the old address are still open", old.Open())
	}

	old.Refuse()
	old.Cut()
	l.orderLabel(t, "moved")
	l.figures.note("After the old address closed, the controllers were at work again in %.1f s.", l.awaitLabel(t, "moved").Seconds())
	l.wantNodes(t, before)
}

// cut makes the cluster silent to the programs for two minutes. Halfway through, they get work that needs it.
func (l *life) cut(t *testing.T) {
	before := l.provider.nodes()
	l.relay.Freeze()
	time.Sleep(time.Minute)
	l.orderLabel(t, "cut")
	time.Sleep(time.Minute)
	kcp := &controlplanev1.KubeadmControlPlane{}
	testutil.NoError(t, l.management.Get(l.ctx, key, kcp))
	if holds(kcp, controlplanev1.KubeadmControlPlaneEtcdClusterHealthyCondition) == nil {
		t.Error("etcd was found healthy while it could not be reached")
	}

	l.relay.Heal()
	l.relay.Delay(roundTrip / 2)
	l.figures.note("After the cut ended, the controllers were at work again in %.1f s.", l.awaitLabel(t, "cut").Seconds())
	l.wantNodes(t, before)
}

// label is one that Cluster API copies from a Machine to its Node.
const label = clusterv1.ManagedNodeLabelDomain + "/stage"

// orderLabel asks for a change that needs no new machine, and does need both programs to reach the cluster: the core
// to label the Nodes, and KubeadmControlPlane to ask etcd again.
func (l *life) orderLabel(t *testing.T, value string) {
	l.change(t, fmt.Sprintf(`{"machineTemplate": {"metadata": {"labels": {%q: %q}}}}`, label, value))
}

// awaitLabel returns how long it took until both programs had done what orderLabel asked.
func (l *life) awaitLabel(t *testing.T, value string) time.Duration {
	began := time.Now()
	l.await(t, perMachine, "the Nodes have the label", func(ctx context.Context) error {
		nodes, err := l.workload.Nodes().List(ctx, metav1.ListOptions{LabelSelector: label + "!=" + value})
		if err == nil && len(nodes.Items) > 0 {
			return fmt.Errorf("%d Nodes lack the label", len(nodes.Items))
		}
		return err
	})
	return l.awaitWhole(t, perMachine).Sub(began)
}

// wantNodes fails the test if a machine was replaced that should not have been.
func (l *life) wantNodes(t *testing.T, want []node) {
	t.Helper()
	if got := l.provider.nodes(); !slices.Equal(got, want) {
		t.Errorf("the nodes are %v, want %v", namesOf(got), namesOf(want))
	}
}

func (l *life) delete(t *testing.T) {
	written := l.writer.stop()
	testutil.NoError(t, l.writer.checkNothingLost(l.ctx))
	l.figures.note("The writer had %d writes acknowledged, and lost none.", written)
	l.writer = nil
	if *programs == "pool" {
		l.wantPoolsInUse(t)
	}
	testutil.NoError(t, l.management.Delete(l.ctx, &clusterv1.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}))
	l.await(t, perMachine, "the cluster's objects are gone", func(ctx context.Context) error {
		for _, list := range []client.ObjectList{&clusterv1.MachineList{}, &clusterv1.ClusterList{}, &corev1.SecretList{}} {
			if err := l.management.List(ctx, list, client.InNamespace(key.Namespace)); err != nil {
				return err
			}
			if meta.LenList(list) > 0 {
				return fmt.Errorf("the %T has %d items", list, meta.LenList(list))
			}
		}
		return nil
	})
	l.wantNodes(t, nil)
	if *programs == "pool" {
		l.await(t, time.Minute, "nothing of the cluster is left in the programs", func(context.Context) error { return l.checkNothingLeft(t) })
	}
}

// wantPoolsInUse fails the test unless each program has done its work through a pool.
func (l *life) wantPoolsInUse(t *testing.T) {
	for _, p := range l.management.programs {
		if !slices.Contains(p.seriesOf(t, key.Name), "etcdpool_connection_state") {
			t.Errorf("the cluster is in no pool in %s", p.name)
		}
	}
	// KubeadmControlPlane's own etcd client opens two on each pass, and over 200 in a life.
	if tunnels := tunnelsOpened(); tunnels > 100 {
		t.Errorf("%d tunnels were opened", tunnels)
	}
}

// checkNothingLeft succeeds if no program has a connection, a metric or a goroutine for the cluster.
func (l *life) checkNothingLeft(t *testing.T) error {
	if open := l.relay.Open(); open > 0 {
		return fmt.Errorf("%d connections are open", open)
	}
	for _, p := range l.management.programs {
		if series := p.seriesOf(t, key.Name); len(series) > 0 {
			return fmt.Errorf("%s has series in %v", p.name, series)
		}
		if stacks := p.poolStacks(t); len(stacks) > p.idleGoroutines {
			return fmt.Errorf("the pool in %s has %d goroutines, and had %d before the cluster was made:\n%s",
				p.name, len(stacks), p.idleGoroutines, strings.Join(stacks, "\n\n"))
		}
	}
	return nil
}
