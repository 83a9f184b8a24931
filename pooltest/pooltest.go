package pooltest

import (
	"cmp"
	"context"
	"reflect"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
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
	// Pool configures the pool. This package replaces its Credentials, Profile and ProfileFor. Its backoff has shorter
	// defaults, to suit a test.
	Pool etcdpool.Options
	// Stacked is like APIServer, but in kubeadm's layout. Each machine runs a kube-apiserver that uses only that
	// machine's etcd member, and a balancer in front of the servers checks /readyz. So a fault in etcd is a
	// fault in the API servers too.
	Stacked bool
	// Key names the cluster. Default: default/test, and for those from
	// [Cluster.Another] default/test-2 and so on.
	Key types.NamespacedName
}

// Cluster is a running cluster and a pool on it.
type Cluster struct {
	// Pool knows the cluster as Key.
	Pool *etcdpool.Pool
	Key  types.NamespacedName

	t     testing.TB
	fleet *fleet
	etcd  *testutil.Etcd
	kube  *testutil.Cluster      // nil without an API server
	plane *testutil.ControlPlane // nil unless stacked

	// busy is a lock: it holds a token while a switch or a provider's method, such as CreateMachine, runs. It guards
	// the fields from here to mu, and is taken before mu.
	busy       chan struct{}
	removed    map[*machine]bool
	broken     map[*testutil.Relay]bool // cut or frozen
	management []client.Client
	// everywhere has the faults that were applied to the whole of a cluster with no API server. They are
	// applied to each new machine too.
	everywhere []func(*machine)

	mu       sync.Mutex
	machines []*machine // oldest first
	secrets  map[string]*corev1.Secret
	// moves counts the calls of MoveEndpoint on a cluster with no API server, and is part of the members' made-up
	// addresses. moved is set once the pool has dialled an address that the latest of those calls gave out.
	moves int
	moved bool
}

// New starts a cluster, and a pool that has not connected yet.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	return start(t, newFleet(t, options.Pool), options)
}

// Another starts a further cluster that shares c's Pool, and nothing else.
func (c *Cluster) Another(options Options) *Cluster {
	c.t.Helper()
	if !reflect.ValueOf(options.Pool).IsZero() {
		c.t.Fatal("pooltest: Another shares the first cluster's pool: give Options.Pool to New")
	}
	return start(c.t, c.fleet, options)
}

func start(t testing.TB, f *fleet, options Options) *Cluster {
	t.Helper()
	c := &Cluster{
		Pool: f.pool, Key: cmp.Or(options.Key, f.nextKey()), t: t, fleet: f, busy: make(chan struct{}, 1),
		removed: map[*machine]bool{}, broken: map[*testutil.Relay]bool{}, secrets: map[string]*corev1.Secret{},
	}
	if c.Key.Namespace == "" || c.Key.Name == "" {
		t.Fatalf("pooltest: the key %q needs both a namespace and a name", c.Key)
	}
	if f.cluster(c.Key) != nil {
		t.Fatalf("pooltest: the pool has a cluster %s already", c.Key)
	}
	c.startServers(options)
	for i, member := range c.etcd.Members() {
		m := &machine{member: member, started: true}
		if c.kube != nil {
			m.node = c.kube.Node(i)
		}
		c.machines = append(c.machines, m)
	}
	if c.kube != nil {
		c.store(c.kube.KubeconfigSecret())
	}
	c.store(testutil.TLSSecret(c.Key, "etcd", c.etcd.CA().CertPEM, c.etcd.CA().KeyPEM))
	f.add(c)
	// Cleanups run in reverse order, so the pool forgets the cluster before the cluster's servers stop.
	t.Cleanup(func() { c.Pool.Forget(c.Key) })
	return c
}

func (c *Cluster) startServers(options Options) {
	c.t.Helper()
	members := testutil.EtcdOptions{Members: cmp.Or(options.Members, 3), NodePrefix: "cp"}
	switch {
	case options.Stacked:
		c.plane = testutil.NewTestControlPlane(c.t, members)
		c.kube = testutil.NewTestCluster(c.t, testutil.ClusterOptions{Plane: c.plane, Key: c.Key})
		c.etcd = c.kube.Etcd
		// Cleanups run in reverse order. Stop the API servers first, so that a later cleanup does not try to delete
		// Nodes through them while etcd has no quorum.
		c.t.Cleanup(c.plane.Close)
	case options.APIServer:
		server := testutil.NewTestAPIServer(c.t, testutil.APIServerOptions{})
		c.kube = testutil.NewTestCluster(c.t, testutil.ClusterOptions{APIServer: server, Key: c.Key, Etcd: members})
		c.etcd = c.kube.Etcd
	default:
		c.etcd = testutil.NewTestEtcd(c.t, members)
	}
}

// Nodes returns the names of the machines' nodes, sorted.
func (c *Cluster) Nodes() []string {
	var nodes []string
	for _, m := range c.Machines() {
		nodes = append(nodes, m.Node)
	}
	return nodes
}

// MemberID returns the ID of a node's member, or 0 if it has never started.
func (c *Cluster) MemberID(node string) uint64 {
	c.t.Helper()
	return c.mustFind(node).member.ID()
}

// Leader waits until the running members agree on a leader, and returns its node.
func (c *Cluster) Leader() string {
	c.t.Helper()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	leader, err := c.etcd.Leader(ctx)
	testutil.NoError(c.t, err)
	return leader.Node
}

// Etcd returns a client that bypasses the pool and all broken links, for
// setting up and checking. Do not close it.
func (c *Cluster) Etcd() *clientv3.Client { return c.etcd.Admin() }

// RESTConfig returns an administrator's config for the API server, which bypasses the
// pool and all broken links. In a stacked cluster, each request goes to an API server
// whose etcd member is running.
func (c *Cluster) RESTConfig() *rest.Config {
	c.t.Helper()
	if c.kube == nil {
		c.t.Fatal("pooltest: RESTConfig needs Options.APIServer")
	}
	if c.plane != nil {
		return c.plane.AdminConfig()
	}
	return c.kube.API.AdminConfig()
}

// patience bounds every wait. It is reached only when something is broken.
const patience = time.Minute

func bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, patience)
}

// beginSwitch waits until it holds c.busy. Defer the function that it returns, which releases c.busy.
func (c *Cluster) beginSwitch() (end func()) {
	c.busy <- struct{}{}
	return func() { <-c.busy }
}
