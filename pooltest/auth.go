package pooltest

import (
	"context"
	"crypto/rand"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// RotatePassword gives root a new password in etcd, which ends root's logins, and then in the Secret. It needs
// Options.Auth and a quorum.
func (c *Cluster) RotatePassword() {
	c.t.Helper()
	defer c.beginSwitch()()
	if !c.options.Auth {
		c.t.Fatal("pooltest: RotatePassword needs Options.Auth")
	}
	if !c.etcd.Quorate() {
		c.t.Fatal("pooltest: RotatePassword needs a quorum: call it before the members are stopped")
	}
	c.startAuth()
	c.awaitPool()
}

// startAuth makes a new password, and gives it to etcd, if that has a quorum, and then to the pools.
func (c *Cluster) startAuth() {
	c.t.Helper()
	c.password = rand.Text()
	if c.etcd.Quorate() {
		ctx, cancel := bounded(context.Background())
		defer cancel()
		testutil.NoError(c.t, c.requirePassword(ctx))
		c.awaitCatchUp()
	}
	user, password := c.loginItems()
	c.store(&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: user.Secret.Namespace, Name: user.Secret.Name},
		Type:       corev1.SecretTypeBasicAuth,
		Data:       map[string][]byte{user.Key: []byte("root"), password.Key: []byte(c.password)},
	})
}

func (c *Cluster) requirePassword(ctx context.Context) error {
	err := c.etcd.RequirePassword(ctx, c.password)
	c.authOn = err == nil
	return err
}

func (c *Cluster) loginItems() (user, password kubeconfig.Item) {
	secret := types.NamespacedName{Namespace: c.Key.Namespace, Name: c.Key.Name + "-etcd-auth"}
	return kubeconfig.Item{Secret: secret, Key: corev1.BasicAuthUsernameKey}, kubeconfig.Item{Secret: secret, Key: corev1.BasicAuthPasswordKey}
}
