package pooltest

import (
	"reflect"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// Options describe a cluster. The zero value is three members with mutual TLS, and no API server. An option that would
// have no effect beside the others ends the test.
type Options struct {
	// Members is 1 to 5. They are on the nodes "cp-1", "cp-2" and so on. Default: 3.
	Members int
	// APIServer adds a kube-apiserver, with a Node and an etcd pod for each
	// member. It takes a few seconds to start, and is looked for in the
	// directory $KUBEBUILDER_ASSETS, as envtest does, and then on the PATH. It
	// keeps its objects in an etcd of its own, which the switches leave alone.
	// The stand-in kubelets log broken tunnels through klog.
	APIServer bool
	// Pool configures the pool. Its Credentials, Profile and ProfileFor must be zero, since this package sets them. Its
	// backoff has shorter defaults, to suit a test.
	Pool etcdpool.Options
	// Stacked takes the place of APIServer, with kubeadm's layout. Each machine runs a kube-apiserver that uses only that
	// machine's etcd member, and a balancer in front of the servers checks /readyz. So a fault in etcd is a
	// fault in the API servers too.
	Stacked bool
	// Key names the cluster. Default: default/test, and for those from
	// [Cluster.Another] default/test-2 and so on.
	Key types.NamespacedName
	// Empty starts the cluster with no machine and no member. [Cluster.StartMachine] then founds it.
	Empty bool
	// Auth turns etcd's authentication on, in an empty cluster as soon as it has a quorum. The Secret <name>-etcd-auth
	// has the keys "username", which is root, and "password". Over TLS a client needs a certificate as well.
	Auth bool
	// PlainHTTP has the members serve their clients with no TLS. The cluster then has no Secret <name>-etcd.
	PlainHTTP bool
	// Pods is for an operator that runs etcd in pods of its own. It implies APIServer and Empty, and needs PlainHTTP.
	//
	// A stand-in kubelet runs a member for each pod in Key's namespace that has a container with the command etcd, and
	// restarts it when it exits. The pod must advertise [Cluster.PeerURL]. Its data lasts as long as the
	// PersistentVolumeClaim that holds it, or else the pod. A flag that the stand-in cannot honour fails the test.
	//
	// Wherever this package takes or gives a node, it is then the pod's name. c.Pool has no password, so once the
	// operator has turned authentication on, use [Cluster.Etcd].
	//
	// The stand-in honours --name, --data-dir, --initial-advertise-peer-urls and the --initial-cluster flags. It takes
	// the other URL flags, and uses loopback in their place. Further flags, $(VARIABLES), ETCD_ variables, init
	// containers and nodeName fail the test. It runs no image, probe or other container: every member is the etcd of
	// your go.mod, and a pod is ready while its member runs. A deleted pod's member runs on for 0.3 s.
	Pods bool
}

func (o Options) mustBeValid(t testing.TB) {
	t.Helper()
	const ownPool = " would be replaced: make a pool of your own, with Cluster.ProfileFor and Cluster.Credentials"
	for _, rule := range []struct {
		broken  bool
		message string
	}{
		{o.Pool.Credentials != nil, "Options.Pool.Credentials" + ownPool},
		{!reflect.ValueOf(o.Pool.Profile).IsZero(), "Options.Pool.Profile" + ownPool},
		{o.Pool.ProfileFor != nil, "Options.Pool.ProfileFor" + ownPool},
		{o.Members < 0 || o.Members > 5, "Options.Members must be 1 to 5, or 0 for three; for none, set Options.Empty"},
		{o.Empty && o.Members != 0, "Options.Empty starts no member: leave out Options.Members"},
		{o.Pods && o.Members != 0, "Options.Pods leaves the members to your pods: leave out Options.Members"},
		{o.Pods && o.Stacked, "Options.Pods has one API server, with an etcd of its own: leave out Options.Stacked"},
		{o.Pods && o.Auth, "Options.Pods leaves authentication to the code under test: leave out Options.Auth"},
		{o.Pods && !o.PlainHTTP, "Options.Pods cannot mount a pod's certificates: set Options.PlainHTTP"},
		{o.Stacked && o.APIServer, "Options.Stacked has API servers of its own: leave out Options.APIServer"},
		{o.Stacked && o.Empty, "Options.Stacked needs a member to keep the Nodes in: use Options.APIServer with Options.Empty"},
		{o.Stacked && o.PlainHTTP, "Options.Stacked uses TLS, as kubeadm does: use Options.APIServer with Options.PlainHTTP"},
	} {
		if rule.broken {
			t.Fatal("pooltest: " + rule.message)
		}
	}
}
