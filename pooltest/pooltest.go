// Package pooltest gives a test a real pool on a real, embedded etcd cluster,
// with switches for the faults that an operator must survive.
//
// Everything runs on loopback and ends with the test. For etcd alone it needs
// nothing but Go. With [Options.APIServer] it also runs kube-apiserver, and
// reaches etcd through port-forwards as in production.
//
// A switch that breaks something returns when it is broken, and one that mends
// or changes something returns when the pool works again, so tests need no
// sleeps. Switches add up, and none waits for what another has broken.
// A switch that fails ends the test: call them from the test's own goroutine.
package pooltest

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Options describe a cluster. The zero value is three members and no API server.
type Options struct {
	// Members is 1 to 5. They are on the nodes "cp-1", "cp-2" and so on.
	Members int
	// APIServer adds a kube-apiserver, with a Node and an etcd pod for each
	// member. It takes a few seconds to start, and is looked for in the
	// directory $KUBEBUILDER_ASSETS, as envtest does, and then on the PATH. It
	// keeps its objects in an etcd of its own, which the switches leave alone.
	// The stand-in kubelets log broken tunnels through klog.
	APIServer bool
	// Pool configures the pool. Its Credentials, Profile and ProfileFor are the
	// kit's, and its backoff defaults to a test's pace.
	Pool etcdpool.Options
}

// Cluster is a running cluster and a pool on it.
type Cluster struct {
	// Pool knows the cluster as Key.
	Pool *etcdpool.Pool
	Key  types.NamespacedName

	t       testing.TB
	etcd    *testutil.Etcd
	kube    *testutil.Cluster // nil without an API server
	secrets *testutil.SecretStore
	ca      *testutil.CA
	removed map[*testutil.Member]bool
	broken  map[*testutil.Relay]bool // cut or frozen

	// Without an API server, the pool's dials consult these.
	mu    sync.Mutex
	moves int
	moved bool            // a dial has used an address of the latest move
	cut   map[string]bool // by node
}

// New starts a cluster, and a pool that has not connected yet.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := &Cluster{
		t: t, Key: types.NamespacedName{Namespace: "default", Name: "test"}, secrets: testutil.NewSecretStore(),
		removed: map[*testutil.Member]bool{}, broken: map[*testutil.Relay]bool{}, cut: map[string]bool{},
	}
	members := testutil.EtcdOptions{Members: cmp.Or(options.Members, 3), NodePrefix: "cp"}
	o := options.Pool
	o.Credentials, o.Profile, o.ProfileFor = kubeconfig.Secrets{Reader: c.secrets}, etcdpool.Kubeadm(), nil
	if options.APIServer {
		server := testutil.NewTestAPIServer(t, testutil.APIServerOptions{})
		c.kube = testutil.NewTestCluster(t, testutil.ClusterOptions{APIServer: server, Key: c.Key, Etcd: members})
		c.etcd = c.kube.Etcd
		c.secrets.Set(c.kube.KubeconfigSecret())
	} else {
		c.etcd = testutil.NewTestEtcd(t, members)
		o.ProfileFor = c.directProfile
	}
	c.ca = c.etcd.CA()
	c.secrets.Set(testutil.TLSSecret(c.Key, "etcd", c.ca.CertPEM, c.ca.KeyPEM))

	o.Breaker.MinBackoff = cmp.Or(o.Breaker.MinBackoff, 50*time.Millisecond)
	o.Breaker.MaxBackoff = cmp.Or(o.Breaker.MaxBackoff, 5*o.Breaker.MinBackoff)
	var err error
	c.Pool, err = etcdpool.New(o)
	testutil.NoError(t, err)
	t.Cleanup(c.Pool.Close)
	return c
}

// directProfile gives the members made-up addresses, so that they can move, and
// so that a link that is cut differs from a member that is down.
func (c *Cluster) directProfile(_ context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	route := etcdpool.Direct{ServerName: "localhost", Dial: c.dial}
	for _, m := range c.etcd.Members() {
		if key == c.Key {
			route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: m.Node, Address: c.address(m)})
		}
	}
	return etcdpool.Profile{Route: route, Layout: func(key types.NamespacedName) kubeconfig.Layout {
		layout := kubeconfig.ClusterAPILayout(key)
		layout.Kubeconfig = kubeconfig.Item{}
		return layout
	}}, nil
}

// address needs c.mu to be held.
func (c *Cluster) address(m *testutil.Member) string {
	return fmt.Sprintf("%s.%d.invalid:2379", m.Node, c.moves)
}

func (c *Cluster) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if target := c.resolve(address); target != "" {
		// The refusal of a link that was cut meanwhile must not look like etcd's.
		if conn, err := new(net.Dialer).DialContext(ctx, network, target); err == nil || c.resolve(address) != "" {
			return conn, err
		}
	}
	return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.EHOSTUNREACH}
}

// resolve returns "" for an address that is out of date or cut off.
func (c *Cluster) resolve(address string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.etcd.Members() {
		if c.address(m) == address && !c.cut[m.Node] {
			c.moved = true
			return m.Relay.Addr()
		}
	}
	return ""
}

// Nodes returns the names of the members' nodes, sorted.
func (c *Cluster) Nodes() []string {
	var nodes []string
	for _, m := range c.etcd.Members() {
		nodes = append(nodes, m.Node)
	}
	return nodes
}

// MemberID returns the ID of a node's member.
func (c *Cluster) MemberID(node string) uint64 {
	c.t.Helper()
	return c.member(node).ID()
}

// Leader waits until the running members agree on a leader, and returns its node.
func (c *Cluster) Leader() string {
	c.t.Helper()
	ctx, cancel := c.bounded()
	defer cancel()
	leader, err := c.etcd.Leader(ctx)
	testutil.NoError(c.t, err)
	return leader.Node
}

// Etcd returns a client that bypasses the pool and all broken links, for
// setting up and checking. Do not close it.
func (c *Cluster) Etcd() *clientv3.Client { return c.etcd.Admin() }

// RESTConfig returns an administrator's way to the API server that bypasses the
// pool and all broken links.
func (c *Cluster) RESTConfig() *rest.Config {
	c.t.Helper()
	if c.kube == nil {
		c.t.Fatal("pooltest: RESTConfig needs Options.APIServer")
	}
	return c.kube.API.AdminConfig()
}

// Secrets returns copies of the cluster's Secrets as they are now, in Cluster
// API's layout. With an API server, they let a pool of your own reach the
// cluster, such as one from kcpadapter.NewPool.
func (c *Cluster) Secrets() []corev1.Secret {
	c.t.Helper()
	var list corev1.SecretList
	testutil.NoError(c.t, c.secrets.List(context.Background(), &list))
	for i := range list.Items {
		list.Items[i].ResourceVersion, list.Items[i].UID = "", ""
	}
	return list.Items
}

func (c *Cluster) member(node string) *testutil.Member {
	c.t.Helper()
	for _, m := range c.etcd.Members() {
		if m.Node == node {
			return m
		}
	}
	c.t.Fatalf("pooltest: there is no node %q; the nodes are %v", node, c.Nodes())
	return nil
}

func (c *Cluster) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), time.Minute)
}
