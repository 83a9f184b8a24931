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

// Cluster is a running cluster and a pool on it.
type Cluster struct {
	// Pool knows the cluster as Key.
	Pool *etcdpool.Pool
	Key  types.NamespacedName

	t       testing.TB
	options Options
	fleet   *fleet
	etcd    *testutil.Etcd
	kube    *testutil.Cluster      // nil without an API server
	plane   *testutil.ControlPlane // nil unless stacked

	// busy is a lock: it holds a token while a switch or a provider's method, such as CreateMachine, runs. It guards
	// the fields from here to mu, and is taken before mu.
	busy       chan struct{}
	removed    map[*machine]bool
	broken     map[*testutil.Relay]bool // cut or frozen
	management []client.Client
	// everywhere has the faults that were applied to the whole of a cluster with no API server. They are
	// applied to each new machine too.
	everywhere []func(*machine)
	// founders is the --initial-cluster of the first machine that was started in an empty cluster.
	founders string
	// password is root's, with Options.Auth. authOn is set once etcd asks for it.
	password string
	authOn   bool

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
	options.mustBeValid(t)
	return start(t, newFleet(t, options.Pool), options)
}

// Another starts a further cluster that shares c's Pool, and nothing else.
func (c *Cluster) Another(options Options) *Cluster {
	c.t.Helper()
	if !reflect.ValueOf(options.Pool).IsZero() {
		c.t.Fatal("pooltest: Another shares the first cluster's pool: give Options.Pool to New")
	}
	options.mustBeValid(c.t)
	return start(c.t, c.fleet, options)
}

func start(t testing.TB, f *fleet, options Options) *Cluster {
	t.Helper()
	c := &Cluster{
		Pool: f.pool, Key: cmp.Or(options.Key, f.nextKey()), t: t, options: options, fleet: f, busy: make(chan struct{}, 1),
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
	if !options.PlainHTTP {
		c.store(testutil.TLSSecret(c.Key, "etcd", c.etcd.CA().CertPEM, c.etcd.CA().KeyPEM))
	}
	if options.Auth {
		c.startAuth()
	}
	if options.Pods {
		c.startKubelet()
	}
	f.add(c)
	// Cleanups run in reverse order, so the pool forgets the cluster before the cluster's servers stop.
	t.Cleanup(func() { c.Pool.Forget(c.Key) })
	return c
}

func (c *Cluster) startServers(options Options) {
	c.t.Helper()
	members := testutil.EtcdOptions{
		Members: cmp.Or(options.Members, 3), NodePrefix: "cp", Empty: options.Empty || options.Pods, Plain: options.PlainHTTP,
		PeerRelays: true, RootAdmin: true,
	}
	switch {
	case options.Stacked:
		c.plane = testutil.NewTestControlPlane(c.t, members)
		c.kube = testutil.NewTestCluster(c.t, testutil.ClusterOptions{Plane: c.plane, Key: c.Key})
		c.etcd = c.kube.Etcd
		// Cleanups run in reverse order. Stop the API servers first, so that a later cleanup does not try to delete
		// Nodes through them while etcd has no quorum.
		c.t.Cleanup(c.plane.Close)
	case options.APIServer, options.Pods:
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

// Leader waits until the running members agree on a leader, and returns its node. It does not ask those that a grey
// fault holds back, such as the minority of a partition.
func (c *Cluster) Leader() string {
	c.t.Helper()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	leader, err := c.etcd.Leader(ctx)
	testutil.NoError(c.t, err)
	return leader.Node
}

// Etcd returns a client that bypasses the pool and all broken links, for
// setting up and checking. If authentication is on, it acts as root, whoever chose the password. Do not close it.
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
