//go:build real

package realworld

import (
	"context"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// An operator is a pool that reaches a site by one route. It keeps its clients
// and its watches from the start of a test to the end.
type operator struct {
	site    *site
	route   string
	gateway gateway
	secrets *testutil.SecretStore
	// user is who the latest kubeconfig authenticates as. token is empty if it has a certificate.
	user, token string

	pool         *etcdpool.Pool
	admin        *etcdadmin.Admin
	live, cached client.Client
	etcd         *etcdpool.EtcdClient
	seen         *witness
}

// newOperator makes a pool behind a gateway, and does not use it yet.
func (s *site) newOperator(t *testing.T, route string, g gateway, changes ...func(*etcdpool.Options)) *operator {
	o := &operator{site: s, route: route, gateway: g}
	o.secrets = testutil.NewSecretStore(o.newKubeconfig(s.API.CA), s.EtcdSecret())
	logs := &testutil.Logs{}
	options := etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: o.secrets}, Logger: logs.Logger(0)}
	for _, change := range changes {
		change(&options)
	}
	o.pool = testutil.Must(etcdpool.New(options))
	o.admin = etcdadmin.New(o.pool)
	t.Cleanup(func() {
		o.pool.Close()
		if t.Failed() {
			t.Logf("the pool behind %s logged:\n%s", route, logs)
		}
	})
	return o
}

// join starts a route's gateway, and behind it an operator with default options, clients and watches.
func (s *site) join(t *testing.T, r route) {
	o := s.newOperator(t, r.name, r.start(t, s.Relay().Addr(), s.API.CA))
	var err error
	o.live, err = o.pool.LiveClient(t.Context(), s.Key)
	testutil.NoError(t, err)
	o.cached, err = o.pool.Client(t.Context(), s.Key)
	testutil.NoError(t, err)
	o.etcd, err = o.pool.Etcd(t.Context(), s.Key)
	testutil.NoError(t, err)
	o.seen = o.watch(t)
	s.operators = append(s.operators, o)
}

// newKubeconfig returns the Secret for a new user, with a certificate from issuer if the gateway lets one through.
func (o *operator) newKubeconfig(issuer *testutil.CA) *corev1.Secret {
	k := o.gateway.way
	o.user = o.route + "-" + newName()
	if o.gateway.endsTLS {
		o.token = o.site.API.IssueToken(o.user, testutil.MastersGroup)
		k.Token = o.token
	} else {
		k.Client = testutil.Must(issuer.Client(o.user, testutil.MastersGroup))
	}
	return testutil.KubeconfigSecret(o.site.Key, k)
}

// publish changes a Secret, and tells the pool as a watch on Secrets would.
func (o *operator) publish(secret *corev1.Secret) {
	o.secrets.Set(secret)
	o.pool.SecretChanged(client.ObjectKeyFromObject(secret))
}

func (o *operator) status() etcdpool.Status { return o.pool.Status(o.site.Key) }

func (o *operator) pod() types.NamespacedName {
	return types.NamespacedName{Namespace: metav1.NamespaceSystem, Name: o.site.Node(0).Pod}
}

func (o *operator) exec(ctx context.Context, options etcdpool.ExecOptions) error {
	return o.pool.Exec(ctx, o.site.Key, o.pod(), options)
}

// echo runs a brief command, whose runs are counted under name.
func (o *operator) echo(ctx context.Context, name string) error {
	return o.exec(ctx, etcdpool.ExecOptions{Command: []string{"echo", name}})
}

// background starts a command, waits until it runs, and returns a function that waits for its result.
func (o *operator) background(ctx context.Context, t *testing.T, options etcdpool.ExecOptions) (result func() error) {
	t.Helper()
	name, done := newName(), make(chan error, 1)
	options.Command = append(options.Command, name)
	go func() { done <- o.exec(ctx, options) }()
	testutil.Eventually(t, "the command runs", func() error {
		if len(done) > 0 {
			t.Fatalf("the command has ended: %v", <-done)
		}
		if runs := o.site.runsOf(name); runs != 1 {
			return fmt.Errorf("it has started %d times", runs)
		}
		return nil
	})
	return func() error { return <-done }
}

func (o *operator) accounts(t *testing.T) typedcorev1.ServiceAccountInterface {
	t.Helper()
	clientset, err := o.pool.Clientset(t.Context(), o.site.Key)
	testutil.NoError(t, err)
	return clientset.CoreV1().ServiceAccounts(metav1.NamespaceDefault)
}

func readAccount(ctx context.Context, from client.Reader, name string) error {
	return from.Get(ctx, client.ObjectKeyFromObject(account(name)), &corev1.ServiceAccount{})
}

// awaitHealthy waits until the pool is connected to the API server and to every member.
func (o *operator) awaitHealthy(t *testing.T) {
	t.Helper()
	testutil.Eventually(t, "the pool is connected", func() error {
		status := o.status()
		if status.State != etcdpool.StateConnected || len(status.Members) != len(o.site.Nodes()) {
			return fmt.Errorf("it is %s, with %d members: %w", status.State, len(status.Members), status.Err)
		}
		for _, m := range status.Members {
			if m.State != etcdpool.StateConnected {
				return fmt.Errorf("%s is %s: %w", m.Node, m.State, m.Err)
			}
		}
		return nil
	})
}
