package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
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
	if err := p.route().validate(); err != nil {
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

// Route is the way to a cluster's etcd members: a [PortForward] or a [Direct].
type Route interface {
	validate() error
	// resolve writes the route into the profile that the driver uses. The route must have passed validate.
	resolve(into *cluster.Profile)
}

// PortForward reaches each member through the API server, at a pod on the
// member's node. It follows the pods as they come and go. The kubeconfig's user
// must be allowed to list and watch them, and to get and create
// pods/portforward.
type PortForward struct {
	// Namespace defaults to "kube-system".
	Namespace string
	// Selector is a label selector. Default: "component=etcd".
	Selector string
	// Port defaults to 2379.
	Port int
	// ServerName, if set, must be in each member's certificate. By default only the certificate's chain is verified,
	// because the API server has already chosen the peer.
	ServerName string
	// Fallback, if set, gives direct addresses for members to which no tunnel opens. No tunnel opens while etcd has no
	// quorum, so a new pool needs a Fallback to inspect etcd or take a snapshot in that state. Set each endpoint's Node
	// to the node of the member's pod. An endpoint that matches no pod is used only while the API server is down or the
	// pods cannot be listed. Default: none.
	Fallback *Direct
}

func (p PortForward) withDefaults() PortForward {
	p.Namespace = cmp.Or(p.Namespace, "kube-system")
	p.Selector = cmp.Or(p.Selector, "component=etcd")
	p.Port = cmp.Or(p.Port, 2379)
	return p
}

func (p PortForward) validate() error {
	p = p.withDefaults()
	if problems := validation.IsDNS1123Label(p.Namespace); len(problems) > 0 {
		return fmt.Errorf("invalid namespace %q: %s", p.Namespace, problems[0])
	}
	if _, err := labels.Parse(p.Selector); err != nil {
		return fmt.Errorf("invalid selector %q: %w", p.Selector, err)
	}
	if p.Port < 1 || p.Port > math.MaxUint16 {
		return fmt.Errorf("invalid port %d", p.Port)
	}
	if p.Fallback != nil && p.Fallback.Discover {
		return errors.New("fallback: it cannot discover, since the pods name the members: list each node's address")
	}
	if p.Fallback != nil {
		if err := p.Fallback.validate(); err != nil {
			return fmt.Errorf("fallback: %w", err)
		}
	}
	return nil
}

func (p PortForward) resolve(into *cluster.Profile) {
	p = p.withDefaults()
	into.Route = state.PodRoute{Namespace: p.Namespace, Selector: p.Selector, Port: p.Port, ServerName: p.ServerName}
	if p.Fallback != nil {
		into.Fallback, _ = p.Fallback.endpoints() // It has been validated.
		into.DirectDial = p.Fallback.Dial
	}
}

// Direct reaches external or hosted etcd at its own addresses. It needs no
// kubeconfig, and ignores the environment's proxy settings.
type Direct struct {
	// Endpoints lists each member once. With Discover, it may list any addresses that lead to some member.
	Endpoints []Endpoint
	// Discover has the pool also reach each member at its own client URL, from etcd's member list. Use it when one
	// Service or load balancer is in front of several members. A discovered member's node is the "host:port" of its
	// URL. The URL must be https, the member's certificate is verified like any other, and the member must answer with
	// the IDs that the list gave. Discover must not be set in a [PortForward]'s Fallback.
	Discover bool
	// ServerName is the name that each member's certificate must have.
	// Default: the host in its address.
	ServerName string
	// Dial, if set, opens the sockets, for example through a bastion. It must
	// return when ctx ends, and the connection must outlive ctx.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Endpoint is one member's address.
type Endpoint struct {
	// Address is "host:port" or "https://host:port".
	Address string
	// Node is the member's name in [Pool.EtcdNodes]. Default: "host:port".
	Node string
}

func (d Direct) validate() error {
	_, err := d.endpoints()
	return err
}

func (d Direct) endpoints() (state.DirectRoute, error) {
	var endpoints state.DirectRoute
	taken := map[string]bool{}
	for i, e := range d.Endpoints {
		address := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(e.Address), "https://"), "/")
		host, err := hostOf(address)
		if err != nil {
			return nil, fmt.Errorf("endpoint %d: %w", i, err)
		}
		node := cmp.Or(e.Node, address)
		if taken[node] {
			return nil, fmt.Errorf("endpoint %d: %q is listed twice", i, node)
		}
		taken[node] = true
		endpoints = append(endpoints, state.Endpoint{Node: node, Address: address, ServerName: cmp.Or(d.ServerName, host), Lists: d.Discover})
	}
	return endpoints, nil
}

func hostOf(address string) (string, error) {
	switch {
	case strings.Contains(address, "@"):
		return "", errors.New("the address holds a user name: etcd is reached with a client certificate")
	case strings.Contains(address, "://"):
		return "", fmt.Errorf("%q is not an https address: etcd is reached over TLS only", address)
	}
	host, port, err := net.SplitHostPort(address)
	if number, _ := strconv.ParseUint(port, 10, 16); err != nil || host == "" || number == 0 {
		return "", fmt.Errorf("%q is not host:port, such as etcd-0.example.com:2379", address)
	}
	return host, nil
}

func (d Direct) resolve(into *cluster.Profile) {
	endpoints, _ := d.endpoints() // It has been validated.
	into.Route, into.DirectDial = endpoints, d.Dial
	if d.Discover {
		onThisHost := slices.ContainsFunc(endpoints, func(e state.Endpoint) bool {
			host, _ := hostOf(e.Address)
			return etcdconn.IsLoopback(host)
		})
		into.Route = state.MemberListRoute{Seeds: endpoints, ServerName: d.ServerName, Loopback: onThisHost}
	}
}
