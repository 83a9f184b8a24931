package etcdpool_test

import (
	"context"
	"crypto/tls"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// nameEcho answers a status request with the names by which it was called, in TLS and in gRPC.
type nameEcho struct {
	pb.UnimplementedMaintenanceServer
}

func (*nameEcho) Status(ctx context.Context, _ *pb.StatusRequest) (*pb.StatusResponse, error) {
	caller, _ := peer.FromContext(ctx)
	inTLS := caller.AuthInfo.(credentials.TLSInfo).State.ServerName
	return &pb.StatusResponse{Version: inTLS + " " + metadata.ValueFromIncomingContext(ctx, ":authority")[0]}, nil
}

// Members that share a listener are told apart by these names, as in Cluster API's in-memory provider.
func TestAConnectionNamesItsMember(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, members(1))
	node, listener := c.Node(0), testutil.Listen(t)
	// The certificate does not have the pod's name, and nor does kubeadm's.
	certificate := testutil.Must(c.Etcd.CA().Server("etcd.example")).TLS()
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{certificate}})))
	pb.RegisterMaintenanceServer(server, &nameEcho{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	address := listener.Addr().String()
	node.Kubelet.Route(node.Pod, testutil.EtcdPort, address)

	for name, tc := range map[string]struct {
		route         etcdpool.Route
		inTLS, inGRPC string
	}{
		"a tunnel":               {etcdpool.PortForward{Selector: c.Selector()}, node.Pod, node.Pod},
		"a tunnel with a name":   {etcdpool.PortForward{Selector: c.Selector(), ServerName: "etcd.example"}, "etcd.example", node.Pod},
		"an address with a name": {etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Node: node.Name, Address: address}}, ServerName: "etcd.example"}, "etcd.example", address},
	} {
		t.Run(name, func(t *testing.T) {
			pool := testutil.Must(etcdpool.New(etcdpool.Options{
				Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}, Profile: etcdpool.Profile{Route: tc.route},
			}))
			defer pool.Close()
			member, err := pool.EtcdMember(t.Context(), c.Key, node.Name)
			testutil.NoError(t, err)
			status, err := member.Status(t.Context(), node.Name)
			testutil.NoError(t, err)
			wantEqual(t, "the names", status.Version, tc.inTLS+" "+tc.inGRPC)
		})
	}
}
