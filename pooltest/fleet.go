package pooltest

import (
	"cmp"
	"context"
	"fmt"
	"sync"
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
	notified []*etcdpool.Pool // the user's own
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
	if c := f.cluster(key); c != nil {
		return c.profile(), nil
	}
	return etcdpool.Kubeadm(), nil
}

// refresh has all pools read a cluster's profile and Secrets again.
func (f *fleet) refresh(key types.NamespacedName) {
	f.mu.Lock()
	pools := append([]*etcdpool.Pool{f.pool}, f.notified...)
	f.mu.Unlock()
	for _, pool := range pools {
		pool.Refresh(key)
	}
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
