//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// cluster is the control plane that hack/e2e has started. The tests look at it
// through this type, and not through the pool that they are testing.
type cluster struct {
	// nodes lacks those whose members have been removed.
	nodes []*node
}

// node has an etcd member and an API server that uses that member alone.
type node struct {
	name, address string
	// files is the node's /etc/kubernetes.
	files string
	// api goes straight to the node's API server, past the balancer.
	api kubernetes.Interface
}

func openCluster(t *testing.T) *cluster {
	dir := os.Getenv("E2E_DIR")
	if dir == "" {
		t.Fatal("these tests run inside a cluster of their own: use make e2e")
	}
	c := &cluster{}
	for i := 1; i <= 3; i++ {
		n := &node{name: fmt.Sprintf("cp-%d", i), address: fmt.Sprintf("10.88.0.%d", 10+i)}
		n.files = filepath.Join(dir, "state", n.name, "etc/kubernetes")
		config, err := clientcmd.BuildConfigFromFlags("https://"+n.address+":6443", filepath.Join(n.files, "super-admin.conf"))
		must(t, "read the kubeconfig", err)
		config.Timeout, config.QPS = 5*time.Second, -1
		n.api, err = kubernetes.NewForConfig(config)
		must(t, "make a client", err)
		c.nodes = append(c.nodes, n)
	}
	return c
}

func (c *cluster) node(t *testing.T, name string) *node {
	t.Helper()
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == name })
	if i < 0 {
		t.Fatalf("there is no node %q", name)
	}
	return c.nodes[i]
}

// other returns the first node that has none of the names.
func (c *cluster) other(names ...string) *node {
	return c.nodes[slices.IndexFunc(c.nodes, func(n *node) bool { return !slices.Contains(names, n.name) })]
}

func (c *cluster) drop(gone *node) {
	c.nodes = slices.DeleteFunc(c.nodes, func(n *node) bool { return n == gone })
}

// checkWhole succeeds if every node is ready and the balancer uses them all.
func (c *cluster) checkWhole(ctx context.Context) error {
	servers, err := balancedServers()
	if err != nil {
		return fmt.Errorf("ask the balancer: %w", err)
	}
	for _, n := range c.nodes {
		if servers[n.name].state != "UP" {
			return fmt.Errorf("the balancer has %s as %q", n.name, servers[n.name].state)
		}
	}
	for _, n := range c.nodes {
		if err := n.checkReady(ctx); err != nil {
			return fmt.Errorf("%s: %w", n.name, err)
		}
	}
	return nil
}

func (n *node) checkReady(ctx context.Context) error {
	if err := n.api.CoreV1().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
		return err
	}
	for _, component := range []string{"etcd", "kube-apiserver"} {
		pod, err := n.api.CoreV1().Pods(metav1.NamespaceSystem).Get(ctx, component+"-"+n.name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		ready := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
		if !ready {
			return fmt.Errorf("the pod %s is not ready", pod.Name)
		}
	}
	// An API server has a connection to etcd for each kind, and after an outage each
	// waits out a backoff of its own. So ask for every kind that the cases use.
	core := n.api.CoreV1()
	_, namespaces := core.Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	_, nodes := core.Nodes().Get(ctx, n.name, metav1.GetOptions{})
	_, accounts := core.ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "none", metav1.GetOptions{})
	return errors.Join(namespaces, nodes, client.IgnoreNotFound(accounts))
}

// createAccount makes a ServiceAccount with a new name. The tests use that kind
// because the pool caches it, and nothing else in this cluster writes it.
func (n *node) createAccount(t *testing.T) *corev1.ServiceAccount {
	t.Helper()
	var created *corev1.ServiceAccount
	// A write fails during an election.
	eventually(t, patience, n.name+" takes a write", func(ctx context.Context) (err error) {
		created, err = n.api.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Create(ctx, newAccount(), metav1.CreateOptions{})
		return err
	})
	return created
}

func newAccount() *corev1.ServiceAccount {
	return &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, GenerateName: "e2e-"}}
}
