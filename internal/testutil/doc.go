// Package testutil is the loopback rig for tests, the demo and benchmarks: real
// etcd, the real kube-apiserver, and switches that break the links between them.
// It imports no other package of this module.
//
// A [Cluster] puts the parts together. Each arrow is a TCP connection:
//
//	client → Cluster.Relay() → APIServer → Kubelet.Relay → Kubelet → Member.Relay → Member
//
// A package's tests share one API server:
//
//	func TestMain(m *testing.M) { testutil.Main(m) }
//
//	func TestOutage(t *testing.T) {
//		t.Parallel()
//		c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 3}})
//		secrets := testutil.NewSecretStore(c.Secrets()...)
//		// Read c.Key's credentials from secrets; find its pods by c.Selector().
//		c.Relay().Freeze()
//		testutil.Eventually(t, "the outage is noticed", check)
//	}
//
// The NewTest functions fail the test on error and clean up with it. The plain
// constructors return errors and leave Close to the caller. Their contexts bound
// start-up only.
//
// Switches and accessors are safe for concurrent use. Calls that change the shape
// of one Etcd or Cluster (add, remove, replace, restore, close) must not overlap.
package testutil
