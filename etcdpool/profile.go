package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Profile describes one kind of cluster: where its credentials are and how it
// is reached. The zero value is [Kubeadm].
type Profile struct {
	// Layout names a cluster's Secrets and keys. Default:
	// [kubeconfig.ClusterAPILayout].
	Layout func(cluster types.NamespacedName) kubeconfig.Layout
	// RESTConfig, if set, reaches the API server in place of the layout's kubeconfig, which is then not read. Use it for
	// the operator's own cluster, or for a config from a ClusterProfile. The pool never changes it, and you must not
	// change it while the pool has it: return another from [Options.ProfileFor].
	//
	// It is trusted, so never build it from what a tenant can write. Its files, exec plugin, auth provider, Proxy, Dial
	// and WrapTransport all work, for tunnels and commands too. Only Insecure and an http:// Host need
	// Policy.AllowInsecure. A Host with no scheme means https. A config with a Transport is refused, and so is one beside
	// InCluster, or with a Dial beside the profile's. Its rate limits, Timeout, UserAgent, content types and warning
	// handlers are ignored: see [Options].
	//
	// The pool notices a change to the token, certificate, key or CA file within about a second. It keeps the
	// credentials in use while a file is missing or half written, and says so in Status.RefreshErr.
	//
	// Configs are compared by content, so a new but equal config opens no connection. Proxy is called at each refresh,
	// and compared by its answer. Dial and WrapTransport are compared by their code. So a closure that only captures
	// other values replaces no working connection, and is used from the next connection on.
	RESTConfig *rest.Config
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
	//
	// The address is KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT. The kubeconfig's server, proxy-url and
	// tls-server-name are ignored.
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
	if err := p.validateRESTConfig(); err != nil {
		return err
	}
	if p.InCluster && p.server() == "" {
		return errors.New("InCluster is set, and KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not: this process is not in a pod")
	}
	return nil
}

// validateRESTConfig refuses what no content of the config's files could make work.
func (p *Profile) validateRESTConfig() error {
	switch config := p.RESTConfig; {
	case config == nil:
		return nil
	case config.Transport != nil:
		return errors.New("its RESTConfig has a Transport, which cannot carry a tunnel: use the config's Dial or WrapTransport instead")
	case config.Host == "":
		return errors.New("its RESTConfig has no Host: set that to https://host:port")
	case p.InCluster:
		return errors.New("it has both InCluster and a RESTConfig, which has its own address: leave InCluster unset")
	case p.Dial != nil && config.Dial != nil:
		return errors.New("both it and its RESTConfig have a Dial: set only one")
	default:
		return nil
	}
}

// files returns the paths of the files that the RESTConfig names.
func (p *Profile) files() []string {
	config := p.RESTConfig
	if config == nil {
		return nil
	}
	return slices.DeleteFunc([]string{config.BearerTokenFile, config.CAFile, config.CertFile, config.KeyFile}, func(path string) bool { return path == "" })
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
	layoutOf := p.Layout
	if layoutOf == nil {
		layoutOf = kubeconfig.ClusterAPILayout
	}
	layout := layoutOf(cluster)
	if p.RESTConfig != nil {
		layout.Kubeconfig = kubeconfig.Item{}
	}
	return layout
}

func (p *Profile) route() Route {
	if p.Route == nil {
		return PortForward{}
	}
	return p.Route
}
