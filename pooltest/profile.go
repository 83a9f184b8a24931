package pooltest

import (
	"context"
	"fmt"
	"net"
	"syscall"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// ProfileFor is the ProfileFor of c.Pool, for the options of a pool of your own. It knows c and the clusters from
// [Cluster.Another]. With no API server the profile lists the machines that have started, so pass your pool to
// [Cluster.Notify] too. Any goroutine may call it.
func (c *Cluster) ProfileFor(ctx context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
	return c.fleet.profileFor(ctx, key)
}

// Credentials returns the source from which c.Pool reads its Secrets, for a pool of your own that has no management
// cluster. With one, use [Cluster.Publish].
func (c *Cluster) Credentials() kubeconfig.Source { return kubeconfig.Secrets{Reader: c.fleet.secrets} }

// Notify has a pool of your own refreshed whenever [Cluster.ProfileFor] or [Cluster.Credentials] gives a new answer.
// Faults affect that pool as they do c.Pool, but switches wait only for c.Pool.
func (c *Cluster) Notify(pool *etcdpool.Pool) {
	c.t.Helper()
	if pool == nil {
		c.t.Fatal("pooltest: Notify needs a pool")
	}
	c.fleet.mu.Lock()
	defer c.fleet.mu.Unlock()
	c.fleet.notified = append(c.fleet.notified, pool)
}

func (c *Cluster) profile() etcdpool.Profile {
	profile := etcdpool.Profile{Layout: c.layout, Policy: kubeconfig.Policy{AllowInsecureEtcd: c.options.PlainHTTP}}
	if c.kube == nil {
		profile.Route = c.directRoute()
	} else if c.options.Pods {
		// An empty selector stands for the default, so this one asks for the lack of a label that no pod has.
		profile.Route = etcdpool.PortForward{Namespace: c.Key.Namespace, Selector: "!pooltest.invalid/none", ByPod: true}
	}
	return profile
}

func (c *Cluster) layout(key types.NamespacedName) kubeconfig.Layout {
	layout := kubeconfig.ClusterAPILayout(key)
	if c.options.PlainHTTP {
		layout = kubeconfig.Layout{Kubeconfig: layout.Kubeconfig}
	}
	if c.kube == nil {
		layout.Kubeconfig = kubeconfig.Item{}
	}
	if c.options.Auth {
		layout.EtcdUser, layout.EtcdPassword = c.loginItems()
	}
	return layout
}

// directRoute returns the route of a cluster with no API server. It gives the members made-up addresses, so
// that MoveEndpoint can change them, and so that the pool sees a different error for a link that is cut than
// for a member that is down.
func (c *Cluster) directRoute() etcdpool.Direct {
	c.mu.Lock()
	defer c.mu.Unlock()
	route, scheme := etcdpool.Direct{ServerName: "localhost", Dial: c.dial}, "https://"
	if c.options.PlainHTTP {
		route.ServerName, scheme = "", "http://"
	}
	for _, m := range c.machines {
		if m.started {
			route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: m.member.Node, Address: scheme + c.address(m)})
		}
	}
	return route
}

// address returns a machine's current made-up address. The caller must hold c.mu.
func (c *Cluster) address(m *machine) string {
	return fmt.Sprintf("%s.%d.invalid:2379", m.member.Node, c.moves)
}

func (c *Cluster) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if target := c.resolve(address); target != "" {
		// If the link was cut during the dial, report an unreachable host: a refusal would mean that etcd is down.
		if conn, err := new(net.Dialer).DialContext(ctx, network, target); err == nil || c.resolve(address) != "" {
			return conn, err
		}
	}
	return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.EHOSTUNREACH}
}

// resolve returns the address of the relay that a made-up address stands for. It returns "" if MoveEndpoint has
// replaced the made-up address, or if the machine is cut off or dead.
func (c *Cluster) resolve(address string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.machines {
		if c.address(m) == address && !m.cut && !m.dead {
			c.moved = true
			return m.member.Relay.Addr()
		}
	}
	return ""
}
