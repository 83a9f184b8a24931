package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// ClusterLabel is on a cluster's Nodes and pods, with [Cluster.ID] as its value.
const ClusterLabel = "testutil/cluster"

var clustersCreated atomic.Int64

// ClusterOptions describes a cluster.
type ClusterOptions struct {
	// APIServer may be shared, and must outlive the cluster. NewCluster starts one
	// for the cluster alone if it is nil; NewTestCluster takes the shared one.
	APIServer *APIServer
	// Key defaults to the cluster's ID in the namespace "default".
	Key types.NamespacedName
	// Etcd describes the members. NodePrefix defaults to "<ID>-cp".
	Etcd EtcdOptions
	// NoEtcd leaves out etcd, its Secret, the Nodes and the pods.
	NoEtcd bool
	// Front puts a [Front] of the cluster's own between its relays and the API
	// server, for tests that revoke tokens or rotate the API server's CA.
	Front bool
	// Plane, if set, takes the place of APIServer and Etcd, and must outlive the
	// cluster. The relays lead to its balancer.
	Plane *ControlPlane
}

// A Cluster is one workload cluster as an operator sees it: an API server behind
// a relay, and etcd members that run as pods on Nodes.
//
// Clusters that share an API server see each other's objects, so parallel tests
// find their pods by Selector. Close deletes the pods, so the plain selector
// component=etcd serves a test that is not parallel or has its own API server.
type Cluster struct {
	// ID is unique in this process.
	ID string
	// Key names the cluster in the management cluster.
	Key types.NamespacedName
	// User is who the kubeconfig authenticates as, in MastersGroup. It is unique,
	// so that API.Count can tell clusters apart.
	User string
	API  *APIServer
	// Etcd is nil with NoEtcd. It is not where API stores its objects, but on a Plane.
	Etcd *Etcd
	// Front is nil unless it was asked for.
	Front *Front

	ownsAPI bool
	plane   *ControlPlane
	client  *KeyPair

	mu     sync.Mutex
	relays []*Relay // the last is the current one
	nodes  []*Node
}

// NewCluster starts a cluster and waits until all of it serves.
func NewCluster(ctx context.Context, opts ClusterOptions) (*Cluster, error) {
	if opts.Plane != nil {
		opts.APIServer = opts.Plane.Servers[0]
	}
	id := fmt.Sprintf("c%d", clustersCreated.Add(1))
	c := &Cluster{
		ID:      id,
		Key:     cmp.Or(opts.Key, types.NamespacedName{Namespace: metav1.NamespaceDefault, Name: id}),
		User:    id + "-admin",
		API:     opts.APIServer,
		ownsAPI: opts.APIServer == nil,
		plane:   opts.Plane,
	}
	if err := c.create(ctx, opts); err != nil {
		return nil, errors.Join(fmt.Errorf("start cluster %s: %w", c.Key, err), c.Close())
	}
	return c, nil
}

func (c *Cluster) create(ctx context.Context, opts ClusterOptions) (err error) {
	if c.ownsAPI {
		if c.API, err = NewAPIServer(ctx, APIServerOptions{}); err != nil {
			return err
		}
	}
	if c.client, err = c.API.CA.Client(c.User, MastersGroup); err != nil {
		return err
	}
	if opts.Front {
		if c.Front, err = c.API.NewFront(c.API.CA); err != nil {
			return err
		}
	}
	if _, err := c.MoveEndpoint(); err != nil || opts.NoEtcd {
		return err
	}
	opts.Etcd.NodePrefix = cmp.Or(opts.Etcd.NodePrefix, c.ID+"-cp")
	if c.plane != nil {
		c.Etcd = c.plane.Etcd
	} else if c.Etcd, err = NewEtcd(ctx, opts.Etcd); err != nil {
		return err
	}
	for _, m := range c.Etcd.Members() {
		if _, err := c.AddNode(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

// core acts as an administrator. On a Plane it outlasts any one server.
func (c *Cluster) core() typedcorev1.CoreV1Interface {
	if c.plane != nil {
		return c.plane.client.CoreV1()
	}
	return c.API.Client.CoreV1()
}

// serves reports whether any API server is running, or on its way.
func (c *Cluster) serves() bool {
	if c.plane != nil {
		return c.plane.serves()
	}
	return c.API.process.Load() != nil
}

// Selector returns the label selector of this cluster's etcd pods alone.
func (c *Cluster) Selector() string { return "component=etcd," + c.NodeSelector() }

// NodeSelector returns the label selector of this cluster's Nodes alone.
func (c *Cluster) NodeSelector() string { return ClusterLabel + "=" + c.ID }

// Relay returns the relay at the cluster's current endpoint.
func (c *Cluster) Relay() *Relay {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.relays[len(c.relays)-1]
}

// MoveEndpoint starts a new relay to the API server and makes it the one that
// Relay, Kubeconfig and Secrets name. The old one works on until the caller
// breaks it; the cluster closes both.
func (c *Cluster) MoveEndpoint() (*Relay, error) {
	target := c.API.Addr()
	if c.Front != nil {
		target = c.Front.Addr()
	} else if c.plane != nil {
		target = c.plane.Balancer.Addr()
	}
	relay, err := NewRelay(target)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.relays = append(c.relays, relay)
	return relay, nil
}

// Kubeconfig returns the current endpoint, the API server's CA and User's client
// certificate.
func (c *Cluster) Kubeconfig() Kubeconfig {
	return Kubeconfig{Server: c.Relay().URL(), CA: c.API.CA.CertPEM, Client: c.client}
}

// TokenKubeconfig is Kubeconfig with a new token for User in place of the
// certificate.
func (c *Cluster) TokenKubeconfig() Kubeconfig {
	k := c.Kubeconfig()
	k.Client, k.Token = nil, c.API.IssueToken(c.User, MastersGroup)
	return k
}

// KubeconfigSecret returns <cluster>-kubeconfig, holding Kubeconfig.
func (c *Cluster) KubeconfigSecret() *corev1.Secret { return KubeconfigSecret(c.Key, c.Kubeconfig()) }

// EtcdSecret returns <cluster>-etcd, holding etcd's CA and its key.
func (c *Cluster) EtcdSecret() *corev1.Secret {
	ca := c.Etcd.CA()
	return TLSSecret(c.Key, "etcd", ca.CertPEM, ca.KeyPEM)
}

// Secrets returns KubeconfigSecret and, unless there is no etcd, EtcdSecret. The
// cluster stores them nowhere: that is up to the caller.
func (c *Cluster) Secrets() []*corev1.Secret {
	if c.Etcd == nil {
		return []*corev1.Secret{c.KubeconfigSecret()}
	}
	return []*corev1.Secret{c.KubeconfigSecret(), c.EtcdSecret()}
}

// Nodes returns the nodes, oldest first.
func (c *Cluster) Nodes() []*Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.nodes)
}

// Node returns Nodes()[i].
func (c *Cluster) Node(i int) *Node { return c.Nodes()[i] }

// Close deletes the cluster's Nodes and pods, unless the API server is stopped,
// and stops all that the cluster started. It may be called again.
func (c *Cluster) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	c.mu.Lock()
	relays := c.relays
	c.mu.Unlock()
	for _, relay := range relays {
		relay.Close()
	}
	var errs []error
	for _, n := range c.Nodes() {
		errs = append(errs, c.dropNode(ctx, n))
	}
	if c.Etcd != nil && c.plane == nil {
		c.Etcd.Close()
	}
	if c.Front != nil {
		c.Front.Close()
	}
	if c.ownsAPI && c.API != nil {
		c.API.Close()
	}
	return errors.Join(errs...)
}
