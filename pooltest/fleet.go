package pooltest

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// fleet is a pool and the clusters that it can reach.
type fleet struct {
	pool    *etcdpool.Pool
	secrets *testutil.SecretStore

	mu       sync.Mutex
	clusters []*Cluster
}

func newFleet(t testing.TB, o etcdpool.Options) *fleet {
	t.Helper()
	f := &fleet{secrets: testutil.NewSecretStore()}
	o.Credentials, o.Profile, o.ProfileFor = kubeconfig.Secrets{Reader: f.secrets}, etcdpool.Kubeadm(), f.profileFor
	o.Breaker.MinBackoff = cmp.Or(o.Breaker.MinBackoff, 50*time.Millisecond)
	o.Breaker.MaxBackoff = cmp.Or(o.Breaker.MaxBackoff, 5*o.Breaker.MinBackoff)
	var err error
	f.pool, err = etcdpool.New(o)
	testutil.NoError(t, err)
	t.Cleanup(f.pool.Close)
	return f
}

func (f *fleet) profileFor(_ context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
	if c := f.cluster(key); c != nil && c.kube == nil {
		return c.directProfile(), nil
	}
	return etcdpool.Kubeadm(), nil
}

func (f *fleet) add(c *Cluster) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.clusters = append(f.clusters, c)
}

// cluster returns the cluster with this key, or nil if there is none.
func (f *fleet) cluster(key types.NamespacedName) *Cluster {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range f.clusters {
		if c.Key == key {
			return c
		}
	}
	return nil
}

func (f *fleet) nextKey() types.NamespacedName {
	key := types.NamespacedName{Namespace: "default", Name: "test"}
	for n := 2; f.cluster(key) != nil; n++ {
		key.Name = fmt.Sprintf("test-%d", n)
	}
	return key
}

// directProfile returns the profile of a cluster with no API server. It gives the members made-up addresses, so
// that MoveEndpoint can change them, and so that the pool sees a different error for a link that is cut than
// for a member that is down.
func (c *Cluster) directProfile() etcdpool.Profile {
	c.mu.Lock()
	defer c.mu.Unlock()
	route := etcdpool.Direct{ServerName: "localhost", Dial: c.dial}
	for _, m := range c.machines {
		if m.started {
			route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: m.member.Node, Address: c.address(m)})
		}
	}
	return etcdpool.Profile{Route: route, Layout: func(key types.NamespacedName) kubeconfig.Layout {
		layout := kubeconfig.ClusterAPILayout(key)
		layout.Kubeconfig = kubeconfig.Item{}
		return layout
	}}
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
