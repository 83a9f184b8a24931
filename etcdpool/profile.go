package etcdpool

import (
	"context"
	"net"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Profile describes one kind of cluster: where its credentials are and how it
// is reached. The zero value is [Kubeadm].
type Profile struct {
	// Layout names a cluster's Secrets and keys. Default:
	// [kubeconfig.ClusterAPILayout].
	Layout func(cluster types.NamespacedName) kubeconfig.Layout
	// Route leads to the etcd members. Default: the zero [PortForward].
	Route Route
	// NoEtcd is for clusters whose etcd is out of reach, such as a cloud's.
	// The etcd getters then fail with the reason NotManaged.
	NoEtcd bool
	// Certificate shapes the etcd client certificate, if the pool mints it.
	Certificate kubeconfig.CertificateOptions
	// Policy says what a kubeconfig may do beyond carrying credentials.
	Policy kubeconfig.Policy
	// Dial, if set, opens every socket to the API server or its proxy, those
	// of tunnels included. It must return when ctx ends, and the connection
	// must outlive ctx.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Kubeadm is the profile of Cluster API's kubeadm control plane: its Secrets,
// and a port-forward to each static etcd pod.
func Kubeadm() Profile { return Profile{} }

func (p *Profile) layout(cluster types.NamespacedName) kubeconfig.Layout {
	if p.Layout == nil {
		return kubeconfig.ClusterAPILayout(cluster)
	}
	return p.Layout(cluster)
}

func (p *Profile) route() Route {
	if p.Route == nil {
		return PortForward{}
	}
	return p.Route
}
