package testutil

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// EtcdPort is the port of a pod that leads to its node's member.
const EtcdPort = 2379

// A Node is a control-plane machine: a Node object, its kubelet, an etcd member
// and the member's pod.
type Node struct {
	Name    string
	Pod     string // etcd-<Name>, in kube-system
	Member  *Member
	Kubelet *Kubelet

	cluster *Cluster
}

// AddNode gives a member, usually one from [Etcd.Prepare], its Node, kubelet and
// pod. It neither starts the member nor tells etcd of it.
func (c *Cluster) AddNode(ctx context.Context, m *Member) (*Node, error) {
	n, err := c.NewNode(m)
	if err != nil {
		return nil, err
	}
	if err := n.Register(ctx); err != nil {
		n.forget() // The name may be another's.
		return nil, err
	}
	return n, n.CreateEtcdPod(ctx)
}

// NewNode gives a member a kubelet, and tells the API server nothing.
func (c *Cluster) NewNode(m *Member) (*Node, error) {
	kubelet, err := NewKubelet()
	if err != nil {
		return nil, err
	}
	n := &Node{Name: m.Node, Pod: "etcd-" + m.Node, Member: m, Kubelet: kubelet, cluster: c}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes = append(c.nodes, n)
	return n, nil
}

// Register creates the Node object.
func (n *Node) Register(ctx context.Context) error {
	if _, err := n.cluster.core().Nodes().Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{
			ClusterLabel:                            n.cluster.ID,
			"node-role.kubernetes.io/control-plane": "",
		}},
		Status: corev1.NodeStatus{
			Addresses:       []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: loopback}},
			DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: n.Kubelet.Port()}},
			Conditions:      []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}, metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("create Node %s: %w", n.Name, err)
	}
	return nil
}

// CreateEtcdPod creates the member's pod, with kubeadm's name and labels.
func (n *Node) CreateEtcdPod(ctx context.Context) error {
	return n.CreatePod(ctx, n.Pod, map[string]string{"component": "etcd", "tier": "control-plane"})
}

func (n *Node) forget() {
	c := n.cluster
	c.mu.Lock()
	c.nodes = slices.DeleteFunc(c.nodes, func(other *Node) bool { return other == n })
	c.mu.Unlock()
	n.Kubelet.Close()
}

// RemoveNode deletes a Node and its pods, and discards its member. It leaves
// etcd's own member list alone.
func (c *Cluster) RemoveNode(ctx context.Context, n *Node) error {
	err := c.dropNode(ctx, n)
	c.Etcd.Discard(n.Member)
	return err
}

// AddMember grows the cluster by a running voter with its node and pod.
func (c *Cluster) AddMember(ctx context.Context) (*Node, error) {
	m, err := c.Etcd.Prepare()
	if err != nil {
		return nil, err
	}
	if err := c.Etcd.Join(ctx, m); err != nil {
		return nil, err
	}
	return c.AddNode(ctx, m)
}

// RemoveMember removes a node's member from etcd, if it is still listed, and
// then calls RemoveNode.
func (c *Cluster) RemoveMember(ctx context.Context, n *Node) error {
	if err := poll(ctx, func(ctx context.Context) error {
		_, err := c.Etcd.Admin().MemberRemove(ctx, n.Member.ID())
		if errors.Is(err, rpctypes.ErrMemberNotFound) {
			return nil
		}
		return err
	}); err != nil {
		return fmt.Errorf("remove etcd member %s: %w", n.Member.Name, err)
	}
	return c.RemoveNode(ctx, n)
}

func (c *Cluster) dropNode(ctx context.Context, n *Node) error {
	defer n.forget()
	if !c.serves() {
		return nil
	}
	core := c.core()
	if err := errors.Join(
		core.Pods(metav1.NamespaceSystem).DeleteCollection(ctx, *metav1.NewDeleteOptions(0),
			metav1.ListOptions{LabelSelector: c.NodeSelector(), FieldSelector: "spec.nodeName=" + n.Name}),
		client.IgnoreNotFound(core.Nodes().Delete(ctx, n.Name, metav1.DeleteOptions{})),
	); err != nil {
		return fmt.Errorf("delete Node %s and its pods: %w", n.Name, err)
	}
	return nil
}

// CreatePod creates a running pod on the node, in kube-system, whose EtcdPort
// leads to the node's member. It carries ClusterLabel besides labels.
func (n *Node) CreatePod(ctx context.Context, name string, labels map[string]string) error {
	n.Kubelet.Route(name, EtcdPort, n.Member.Relay.Addr())
	all := map[string]string{ClusterLabel: n.cluster.ID}
	maps.Copy(all, labels)
	pods := n.cluster.core().Pods(metav1.NamespaceSystem)
	pod, err := pods.Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: all},
		Spec: corev1.PodSpec{
			NodeName:    n.Name,
			HostNetwork: true,
			Containers:  []corev1.Container{{Name: "etcd", Image: "etcd"}},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return fmt.Errorf("create pod %s: %w", name, err)
	}
	pod.Status.Phase = corev1.PodRunning
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	if _, err := pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{}); err != nil {
		return fmt.Errorf("mark pod %s as running: %w", name, err)
	}
	return nil
}

// DeletePod deletes a pod in kube-system at once. Tunnels to it stay open.
func (n *Node) DeletePod(ctx context.Context, name string) error {
	return n.cluster.core().Pods(metav1.NamespaceSystem).Delete(ctx, name, *metav1.NewDeleteOptions(0))
}
