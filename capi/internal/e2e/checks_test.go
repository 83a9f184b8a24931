//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
)

// await repeats check until it succeeds, and returns when that was. It logs each new reason for waiting.
func (l *life) await(t *testing.T, limit time.Duration, what string, check func(context.Context) error) time.Time {
	t.Helper()
	ctx, cancel := context.WithTimeoutCause(l.ctx, limit, fmt.Errorf("%v have passed", limit))
	defer cancel()
	for reason := ""; ; {
		err := check(ctx)
		if err == nil {
			return time.Now()
		}
		if ctx.Err() == nil && err.Error() != reason {
			reason = err.Error()
			t.Logf("%s %.400q", time.Now().Format(time.TimeOnly), reason)
		}
		select {
		case <-ctx.Done():
			t.Fatalf("gave up waiting until %s, since %v\nlast seen: %s", what, context.Cause(ctx), reason)
		case <-time.After(500 * time.Millisecond):
		}
	}
}

// awaitWhole waits until KubeadmControlPlane says that the cluster is as asked for, and the cluster agrees.
func (l *life) awaitWhole(t *testing.T, limit time.Duration) time.Time {
	t.Helper()
	return l.await(t, limit, "the cluster is whole", func(ctx context.Context) error {
		kcp := &controlplanev1.KubeadmControlPlane{}
		if err := l.management.Get(ctx, key, kcp); err != nil {
			return err
		}
		if err := saysWhole(kcp); err != nil {
			return err
		}
		return l.checkNodes(ctx, int(*kcp.Spec.Replicas), kcp.Spec.Version)
	})
}

func saysWhole(kcp *controlplanev1.KubeadmControlPlane) error {
	for _, condition := range []string{
		controlplanev1.KubeadmControlPlaneEtcdClusterHealthyCondition,
		controlplanev1.KubeadmControlPlaneControlPlaneComponentsHealthyCondition,
		controlplanev1.KubeadmControlPlaneAvailableCondition,
	} {
		if err := holds(kcp, condition); err != nil {
			return err
		}
	}
	s := kcp.Status
	all, ready, current := ptr.Deref(s.Replicas, 0), ptr.Deref(s.ReadyReplicas, 0), ptr.Deref(s.UpToDateReplicas, 0)
	if want := *kcp.Spec.Replicas; all != want || ready != want || current != want {
		return fmt.Errorf("of %d machines, %d are ready and %d up to date", all, ready, current)
	}
	return nil
}

// holds succeeds if KubeadmControlPlane has found a condition true since its spec last changed.
func holds(kcp *controlplanev1.KubeadmControlPlane, condition string) error {
	switch c := meta.FindStatusCondition(kcp.Status.Conditions, condition); {
	case c == nil || c.ObservedGeneration != kcp.Generation:
		return fmt.Errorf("%s is not yet known for this generation", condition)
	case c.Status != metav1.ConditionTrue:
		return fmt.Errorf("%s is %s: %s", condition, c.Status, c.Message)
	default:
		return nil
	}
}

// etcdOf has the etcd that each release's kubeadm installs.
var etcdOf = map[string]string{"v1.33.4": "3.5.21", "v1.34.3": "3.6.5"}

// checkNodes succeeds if the running nodes, the Nodes and etcd's members are the same, and all have the right version.
func (l *life) checkNodes(ctx context.Context, replicas int, version string) error {
	nodes := l.provider.nodes()
	want := namesOf(nodes)
	if len(nodes) != replicas {
		return fmt.Errorf("the running nodes are %v", want)
	}
	list, err := l.workload.Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	var registered []string
	for _, n := range list.Items {
		if n.Status.NodeInfo.KubeletVersion != version {
			return fmt.Errorf("%s has the kubelet %s", n.Name, n.Status.NodeInfo.KubeletVersion)
		}
		registered = append(registered, n.Name)
	}
	if !slices.Equal(registered, want) {
		return fmt.Errorf("the Nodes are %v, and %v are running", registered, want)
	}
	for _, n := range nodes {
		etcd, err := n.askEtcd(ctx)
		if err != nil {
			return fmt.Errorf("etcd on %s: %w", n.name(), err)
		}
		if etcd.version != etcdOf[version] || !slices.Equal(etcd.voters, want) || etcd.learners > 0 {
			return fmt.Errorf("etcd on %s says %+v, and %v are running", n.name(), etcd, want)
		}
	}
	return nil
}
