package pooltest

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Secrets returns copies of the cluster's Secrets as they are now, in Cluster
// API's layout. With an API server, they let a pool of your own reach the
// cluster; [Cluster.Publish] keeps them up to date for it.
func (c *Cluster) Secrets() (secrets []corev1.Secret) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.secrets)) {
		secrets = append(secrets, *c.secrets[name].DeepCopy())
	}
	return secrets
}

// Publish writes the cluster's Secrets to a management cluster, such as that of
// [NewManagement] or envtest, and again whenever a switch changes them. It creates
// their namespace if need be. A manager there reaches the cluster as Key, with
// kcpadapter.NewPool and no options. It needs Options.APIServer or Stacked.
//
// Faults strike that manager's pool as they do c.Pool, but switches do not wait for it.
func (c *Cluster) Publish(management *rest.Config) {
	c.t.Helper()
	defer c.beginSwitch()()
	if c.kube == nil {
		c.t.Fatal("pooltest: Publish needs Options.APIServer or Options.Stacked")
	}
	to := connect(c.t, management)
	ctx, cancel := bounded(context.Background())
	defer cancel()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.Key.Namespace}}
	testutil.NoError(c.t, client.IgnoreAlreadyExists(to.Create(ctx, namespace)))
	c.management = append(c.management, to)
	for _, secret := range c.Secrets() {
		c.write(to, &secret)
	}
}

// store gives a new or changed Secret to the pool, and to the management clusters.
func (c *Cluster) store(secret *corev1.Secret) {
	c.t.Helper()
	c.change(func() { c.secrets[secret.Name] = secret })
	c.fleet.secrets.Set(secret)
	c.Pool.Refresh(c.Key)
	for _, to := range c.management {
		c.write(to, secret)
	}
}

// write leaves alone what others have added to the Secret, such as owners.
func (c *Cluster) write(to client.Client, secret *corev1.Secret) {
	c.t.Helper()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	err := to.Patch(ctx, secret.DeepCopy(), client.Merge)
	if apierrors.IsNotFound(err) {
		err = to.Create(ctx, secret.DeepCopy())
	}
	testutil.NoError(c.t, err)
}
