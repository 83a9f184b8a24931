package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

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
	// Policy lists the risks that the credentials may take.
	Policy kubeconfig.Policy
	// InCluster says that this is the cluster that the operator runs in. Its API server is then reached at the
	// in-cluster address, bypassing any load balancer and proxy, but still with the kubeconfig's credentials and CA.
	InCluster bool
	// Dial, if set, opens every socket to the API server or its proxy, including the sockets of tunnels. It must return
	// when ctx ends, and the connection must outlive ctx. Over HTTP/1, a connection whose Close is slow delays the
	// cluster's calls.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Kubeadm is the profile of Cluster API's kubeadm control plane: its Secrets,
// and a port-forward to each static etcd pod.
func Kubeadm() Profile { return Profile{} }

// RKE2 is the profile of Cluster API's RKE2 control plane. The client
// certificate is minted from the server CA in <cluster>-etcd, and members must
// have a certificate for "localhost".
func RKE2() Profile {
	return Profile{Layout: mintOnly, Route: PortForward{ServerName: "localhost"}}
}

// K3s is the profile of Cluster API's k3s control plane with embedded etcd,
// which is reached through the pods labelled app=etcd-proxy. The client
// certificate is minted from the server CA in <cluster>-etcd.
func K3s() Profile {
	return Profile{Layout: mintOnly, Route: PortForward{Selector: "app=etcd-proxy"}}
}

func mintOnly(cluster types.NamespacedName) kubeconfig.Layout {
	layout := kubeconfig.ClusterAPILayout(cluster)
	layout.EtcdClientCert, layout.EtcdClientKey = kubeconfig.Item{}, kubeconfig.Item{}
	return layout
}

func (p *Profile) validate() error {
	if err := p.route().validate(p.Policy); err != nil {
		return fmt.Errorf("its Route: %w", err)
	}
	if p.InCluster && p.server() == "" {
		return errors.New("InCluster is set, and KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not: this process is not in a pod")
	}
	return nil
}

// server returns the address that replaces the kubeconfig's, if any.
func (p *Profile) server() string {
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if !p.InCluster || host == "" || port == "" {
		return ""
	}
	return "https://" + net.JoinHostPort(host, port)
}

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
