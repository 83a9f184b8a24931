package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// libraryLogs has what client-go and controller-runtime log by themselves.
var libraryLogs testutil.Logs

func TestMain(m *testing.M) {
	logger := libraryLogs.Logger(0)
	klog.SetLogger(logger)
	log.SetLogger(logger)
	testutil.Main(m)
}

// short is the timeout of tests that wait for one to pass. Their healthy calls must
// beat it, so a test that keeps the CPUs busy, as a crowd does, is not parallel.
const short = 2 * time.Second

// fixture is a pool and one cluster. No Secret is watched: publish stands in
// for the watch, and secrets.Set alone is a change whose event was lost.
type fixture struct {
	*testutil.Cluster
	t       *testing.T
	secrets *testutil.SecretStore
	logs    *testutil.Logs
	pool    *etcdpool.Pool
}

type option = func(*etcdpool.Options)

func members(n int) testutil.ClusterOptions {
	return testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: n, SkipReconfigCheck: true}, NoEtcd: n == 0}
}

func newFixture(t *testing.T, cluster testutil.ClusterOptions, options ...option) *fixture {
	t.Helper()
	c := testutil.NewTestCluster(t, cluster)
	f := &fixture{Cluster: c, t: t, secrets: testutil.NewSecretStore(c.Secrets()...), logs: &testutil.Logs{}}
	f.pool = newPool(t, f.secrets, f.logs.Logger(0), append([]option{func(o *etcdpool.Options) {
		o.Profile.Route = etcdpool.PortForward{Selector: c.Selector()}
	}}, options...)...)
	return f
}

func newPool(t *testing.T, secrets client.Reader, logger logr.Logger, options ...option) *etcdpool.Pool {
	t.Helper()
	o := etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: secrets},
		Logger:      logger,
		QPS:         -1,
		Breaker:     breaker.Options{MinBackoff: 100 * time.Millisecond, MaxBackoff: 400 * time.Millisecond},
	}
	for _, apply := range options {
		apply(&o)
	}
	pool, err := etcdpool.New(o)
	testutil.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// impatient gives a dial longer than a probe, since its handshakes share the CPUs with
// the servers that other packages' tests are starting.
func impatient(o *etcdpool.Options) { o.DialTimeout, o.ProbeTimeout = 2*short, short }

// noTrials leaves a breaker open until something other than time closes it.
func noTrials(o *etcdpool.Options) {
	o.Breaker = breaker.Options{MinBackoff: time.Hour, MaxBackoff: time.Hour}
}

func (f *fixture) publish(secrets ...*corev1.Secret) {
	f.secrets.Set(secrets...)
	for _, secret := range secrets {
		f.pool.SecretChanged(client.ObjectKeyFromObject(secret))
	}
}

func (f *fixture) kubeconfig(k testutil.Kubeconfig) *corev1.Secret {
	return testutil.KubeconfigSecret(f.Key, k)
}

func (f *fixture) live() client.Client {
	f.t.Helper()
	c, err := f.pool.LiveClient(f.t.Context(), f.Key)
	testutil.NoError(f.t, err)
	return c
}

func (f *fixture) etcd() *etcdpool.EtcdClient {
	f.t.Helper()
	c, err := f.pool.Etcd(f.t.Context(), f.Key)
	testutil.NoError(f.t, err)
	return c
}

func (f *fixture) member(i int) *etcdpool.EtcdClient {
	f.t.Helper()
	c, err := f.pool.EtcdMember(f.t.Context(), f.Key, f.Node(i).Name)
	testutil.NoError(f.t, err)
	return c
}

// allMembers connects to every member.
func (f *fixture) allMembers() (clients []*etcdpool.EtcdClient) {
	f.t.Helper()
	for i := range f.Nodes() {
		clients = append(clients, f.member(i))
	}
	return clients
}

func (f *fixture) status() etcdpool.Status { return f.pool.Status(f.Key) }

func (f *fixture) awaitState(want etcdpool.State) {
	f.t.Helper()
	testutil.EventuallyEqual(f.t, "the cluster's state", func() etcdpool.State { return f.status().State }, want)
}

func (f *fixture) awaitMemberState(i int, want etcdpool.State) {
	f.t.Helper()
	testutil.EventuallyEqual(f.t, "the member's state", func() etcdpool.State { return f.status().Members[i].State }, want)
}

// settledSockets waits until a head start's spare sockets have closed, and returns
// how many the pool has ever opened.
func (f *fixture) settledSockets() int {
	f.t.Helper()
	testutil.EventuallyEqual(f.t, "sockets", f.Relay().Open, 1+len(f.Nodes()))
	return f.Relay().Accepted()
}

// cutOff makes the API server unreachable, and with it all tunnels.
func (f *fixture) cutOff() {
	f.Relay().Refuse()
	f.Relay().Cut()
}

func (f *fixture) leader() int {
	f.t.Helper()
	leader, err := f.Etcd.Leader(f.t.Context())
	testutil.NoError(f.t, err)
	for i, n := range f.Nodes() {
		if n.Member == leader {
			return i
		}
	}
	f.t.Fatal("the leader has no node")
	return 0
}

func readAPI(ctx context.Context, c client.Reader) error {
	return c.Get(ctx, types.NamespacedName{Name: "default"}, &corev1.Namespace{})
}

func readEtcd(ctx context.Context, c *etcdpool.EtcdClient) error {
	_, err := c.Get(ctx, "key")
	return err
}

// hasReason checks that err is a connection error with a reason, and that its
// message has all of parts.
func hasReason(err error, want remoteerr.Reason, parts ...string) error {
	failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err)
	if !ok || failure.Reason != want || failure.RetryAfter <= 0 || failure.Name == "" {
		return fmt.Errorf("want a complete connection error with the reason %s, got: %w", want, err)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			return fmt.Errorf("want %q in: %w", part, err)
		}
	}
	return nil
}

func wantReason(t *testing.T, err error, want remoteerr.Reason, parts ...string) remoteerr.RemoteClusterConnectionError {
	t.Helper()
	testutil.NoError(t, hasReason(err, want, parts...))
	failure, _ := remoteerr.Find(err)
	return *failure
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// errOf drops a call's result.
func errOf[T any](_ T, err error) error { return err }

// clientGoroutines counts those of the pool and of the client side of its libraries.
func clientGoroutines() *testutil.Goroutines {
	return testutil.GoroutineBaseline(testutil.CoreFrames(
		"transport.(*http2Client)", "transport.NewHTTP2Client", "grpcsync.", "http2ClientConn", "http2clientStream",
		"client-go/tools/cache", "controller-runtime/pkg/cache", "pkg/watch.", "etcd/client/v3.")...)
}
