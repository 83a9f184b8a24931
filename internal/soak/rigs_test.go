//go:build soak

package soak

import (
	"slices"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// nodeCount is how many nodes a cluster has between steps.
const nodeCount = 3

// rig is one layout of a cluster, and the faults that can befall it.
type rig struct {
	start  func(*testing.T) site
	faults []fault
}

var rigs = map[string]rig{
	"standalone": {startStandalone, slices.Concat(commonFaults, standaloneFaults)},
	"stacked":    {startStacked, slices.Concat(commonFaults, stackedFaults)},
}

// site is a running cluster, and the ways to it.
type site struct {
	*testutil.Cluster
	plane     *testutil.ControlPlane // nil unless stacked
	gateway   *gateway
	endpoints []endpoint
}

// endpoint is an address that the kubeconfig can name.
type endpoint struct {
	name  string
	relay *testutil.Relay
}

// startStandalone starts one API server behind a gateway. It has an etcd of its
// own, so it outlasts the members' faults.
func startStandalone(t *testing.T) site {
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{
		APIServer: testutil.NewTestAPIServer(t, testutil.APIServerOptions{}),
		Etcd:      testutil.EtcdOptions{Members: nodeCount},
		Front:     true,
	})
	first := c.Relay()
	return site{Cluster: c, gateway: newGateway(c.Front), endpoints: []endpoint{
		{"the gateway", first}, {"the gateway's other address", testutil.Must(c.MoveEndpoint())},
	}}
}

var standaloneFaults = []fault{
	{"the API server restarts", "API server", 1, func(w *world, _ step) func() { return w.stopServer(w.API) }},
}

// startStacked starts kubeadm's layout. The endpoint moves between its balancer
// and two gateways before that.
func startStacked(t *testing.T) site {
	plane := testutil.NewTestControlPlane(t, testutil.EtcdOptions{Members: nodeCount, SkipReconfigCheck: true})
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Plane: plane})
	// With the servers gone first, nobody tries to delete Nodes without a quorum.
	t.Cleanup(plane.Close)
	http2, http1 := testutil.Must(plane.NewFront()), testutil.Must(plane.NewFront())
	t.Cleanup(http2.Close)
	t.Cleanup(http1.Close)
	http1.SpeakOnlyHTTP1()
	return site{Cluster: c, plane: plane, gateway: newGateway(http2, http1), endpoints: []endpoint{
		{"the HTTP/2 gateway", testutil.NewTestRelay(t, http2.Addr())},
		{"the balancer", c.Relay()},
		{"the HTTP/1.1 gateway", testutil.NewTestRelay(t, http1.Addr())},
	}}
}

// servers returns the API servers, running or not.
func (s site) servers() []*testutil.APIServer {
	if s.plane == nil {
		return []*testutil.APIServer{s.API}
	}
	var servers []*testutil.APIServer
	for _, m := range s.Etcd.Members() {
		if server := s.plane.ServerOn(m); server != nil {
			servers = append(servers, server)
		}
	}
	return servers
}
