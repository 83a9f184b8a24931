package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Route is the way to a cluster's etcd members: a [PortForward] or a [Direct].
type Route interface {
	validate(kubeconfig.Policy) error
	// resolve writes the route into the profile that the driver uses, whose Loader is set. The route must have passed
	// validate.
	resolve(into *cluster.Profile)
}

// PortForward reaches each member through the API server, at a pod on the
// member's node. It follows the pods as they come and go. The kubeconfig's user
// must be allowed to list and watch them, and to get and create
// pods/portforward.
//
// The tunnels carry plain HTTP if [kubeconfig.Policy.AllowInsecureEtcd] is set and the layout has no EtcdCA.
//
// Of several pods on a node it takes etcd-<node>, unless ByPod is set. Otherwise it prefers, in order, etcd or a proxy
// to anything else, a static, DaemonSet or StatefulSet pod, a running one, and the newest. It ignores a Job's pods. A
// tunnel names its pod in gRPC, and in TLS too unless ServerName is set.
type PortForward struct {
	// Namespace defaults to "kube-system".
	Namespace string
	// Selector is a label selector. Default: "component=etcd".
	Selector string
	// ByPod makes each pod a member, as in a StatefulSet, so that several members can share a node. The pod's name then
	// takes the place of the node's wherever this module takes, gives or prints a "node": in [Pool.EtcdNodes],
	// [Pool.EtcdMember], errors, metrics, a Fallback's endpoints, and etcdadmin's MemberOn and RemoveNode. Give each
	// etcd its pod's name as --name, so that etcdadmin can also find a member whose pod is gone.
	//
	// A pod that is made again under the same name is dialled afresh at once. Pods that are on no node, a Job's pods and
	// proxies are never members. Of the other pods that Selector finds, only the first of these kinds that exists counts:
	//   - the pods of StatefulSets that run etcd. Once there have been some, no other kind counts, even while they are gone;
	//   - pods that run etcd, to judge by a container's name, image, command or --listen-client-urls;
	//   - pods that belong to a StatefulSet or declare Port.
	//
	// Default: each node has one member, which is named after the node.
	ByPod bool
	// Port defaults to 2379.
	Port int
	// ServerName, if set, must be in each member's certificate. By default only the certificate's chain is verified,
	// because the API server has already chosen the peer.
	ServerName string
	// Fallback, if set, gives direct addresses for members to which no tunnel opens. No tunnel opens while etcd has no
	// quorum, so a new pool needs a Fallback to inspect etcd or take a snapshot in that state. Set each endpoint's Node
	// to the node of the member's pod or, with ByPod, to the pod's name. An endpoint that matches no pod is used only
	// while the API server is down or the pods cannot be listed. Default: none.
	//
	// A member is dialled at its address when its tunnel fails or has taken half of DialTimeout, and goes back to a tunnel
	// at the next routine trial. A new pool first waits for its dial to the API server to fail. List no address that a
	// firewall rejects, since a refusal usually counts as the member being down.
	Fallback *Direct
}

func (p PortForward) withDefaults() PortForward {
	p.Namespace = cmp.Or(p.Namespace, "kube-system")
	p.Selector = cmp.Or(p.Selector, "component=etcd")
	p.Port = cmp.Or(p.Port, 2379)
	return p
}

func (p PortForward) validate(policy kubeconfig.Policy) error {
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
		return errors.New("fallback: it cannot discover, since the pods name the members: list each member's address")
	}
	if p.Fallback != nil {
		if err := p.Fallback.validate(policy); err != nil {
			return fmt.Errorf("fallback: %w", err)
		}
	}
	return nil
}

func (p PortForward) resolve(into *cluster.Profile) {
	p = p.withDefaults()
	plain := into.Loader.Policy.AllowInsecureEtcd && !hasEtcdCA(into.Loader)
	into.Route = state.PodRoute{Namespace: p.Namespace, Selector: p.Selector, ByPod: p.ByPod, Port: p.Port, ServerName: p.ServerName, Plain: plain}
	if p.Fallback != nil {
		into.Fallback, _ = p.Fallback.endpoints() // It has been validated.
		into.DirectDial = p.Fallback.Dial
		requireCAFor(into.Fallback, &into.Loader)
	}
}

func hasEtcdCA(loader kubeconfig.Loader) bool { return !reflect.ValueOf(loader.Layout.EtcdCA).IsZero() }

func usesTLS(endpoints state.DirectRoute) bool {
	return slices.ContainsFunc(endpoints, func(e state.Endpoint) bool { return !e.Plain })
}

func usesHTTP(endpoints state.DirectRoute) bool {
	return slices.ContainsFunc(endpoints, func(e state.Endpoint) bool { return e.Plain })
}

// requireCAFor has the loader refuse a layout with no CA, if some endpoint must be verified.
func requireCAFor(endpoints state.DirectRoute, loader *kubeconfig.Loader) {
	if usesTLS(endpoints) && !hasEtcdCA(*loader) {
		loader.Policy.AllowInsecureEtcd = false
	}
}

// Direct reaches external or hosted etcd at its own addresses. It needs no
// kubeconfig, and ignores the environment's proxy settings.
type Direct struct {
	// Endpoints lists each member once. With Discover, it may list any addresses that lead to some member.
	Endpoints []Endpoint
	// Discover has the pool also reach each member at its own client URL, from etcd's member list. Use it when one
	// Service or load balancer is in front of several members. A discovered member's node is the "host:port" of its
	// URL. The URL must have the Endpoints' scheme, the member's certificate is verified like any other, and the member
	// must answer with the IDs that the list gave. Discover must not be set in a [PortForward]'s Fallback.
	//
	// The pool tries up to eight of a member's URLs that no other member has, and the member counts as down only if all
	// refuse. It skips link-local addresses, and loopback ones unless an endpoint is on loopback too. That also holds for
	// what a name resolves to, unless Dial is set. A member that has no usable URL cannot be asked, unless an endpoint
	// leads to it.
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
	// Address is "host:port" or "https://host:port". With [kubeconfig.Policy.AllowInsecureEtcd] it may be
	// "http://host:port". If all addresses are, no CA and no client certificate is read.
	Address string
	// Node is the member's name in [Pool.EtcdNodes]. Default: "host:port".
	Node string
}

func (d Direct) validate(policy kubeconfig.Policy) error {
	endpoints, err := d.endpoints()
	switch {
	case usesHTTP(endpoints) && !policy.AllowInsecureEtcd:
		plain := slices.IndexFunc(endpoints, func(e state.Endpoint) bool { return e.Plain })
		return fmt.Errorf("endpoint %d: it is http://, and by default etcd is reached over TLS only: use https://, or set Policy.AllowInsecureEtcd", plain)
	case usesHTTP(endpoints) && usesTLS(endpoints) && d.Discover:
		return errors.New("with Discover, the endpoints must be all http:// or all https://")
	}
	return err
}

func (d Direct) endpoints() (state.DirectRoute, error) {
	var endpoints state.DirectRoute
	taken := map[string]bool{}
	for i, e := range d.Endpoints {
		address, plain := strings.CutPrefix(strings.TrimSuffix(strings.TrimSpace(e.Address), "/"), "http://")
		if !plain {
			address = strings.TrimPrefix(address, "https://")
		}
		host, err := hostOf(address)
		if err != nil {
			return nil, fmt.Errorf("endpoint %d: %w", i, err)
		}
		node := cmp.Or(e.Node, address)
		if taken[node] {
			return nil, fmt.Errorf("endpoint %d: %q is listed twice", i, node)
		}
		taken[node] = true
		endpoints = append(endpoints, state.Endpoint{Node: node, Address: address, ServerName: cmp.Or(d.ServerName, host), Plain: plain, Lists: d.Discover})
	}
	return endpoints, nil
}

func hostOf(address string) (string, error) {
	switch {
	case strings.Contains(address, "@"):
		return "", errors.New("the address holds a user name: give it as the layout's EtcdUser")
	case strings.Contains(address, "://"):
		return "", fmt.Errorf("%q is not an https or http address", address)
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
	plain := usesHTTP(endpoints) && !usesTLS(endpoints)
	if loader := &into.Loader; plain {
		loader.Layout = kubeconfig.Layout{Kubeconfig: loader.Layout.Kubeconfig, EtcdUser: loader.Layout.EtcdUser, EtcdPassword: loader.Layout.EtcdPassword}
		loader.Certificate.Signer = nil
	}
	requireCAFor(endpoints, &into.Loader)
	if d.Discover {
		onThisHost := slices.ContainsFunc(endpoints, func(e state.Endpoint) bool {
			host, _ := hostOf(e.Address)
			return etcdconn.IsLoopback(host)
		})
		into.Route = state.MemberListRoute{Seeds: endpoints, ServerName: d.ServerName, Loopback: onThisHost, Plain: plain}
	}
}
