package etcdpool_test

import (
	"context"
	"path"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// hostedEtcd is a pool on a direct route to an etcd, with no API server. It
// presents the certificate of the user "operator".
type hostedEtcd struct {
	*testutil.Etcd
	t    *testing.T
	key  types.NamespacedName
	pool *etcdpool.Pool
}

func newHostedEtcd(t *testing.T, e *testutil.Etcd, addresses []string, options ...option) *hostedEtcd {
	t.Helper()
	key, pair := types.NamespacedName{Namespace: "default", Name: "hosted"}, testutil.Must(e.CA().Client("operator"))
	secrets := testutil.NewSecretStore(
		testutil.TLSSecret(key, "etcd", e.CA().CertPEM, nil), testutil.TLSSecret(key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
	options = append(options, func(o *etcdpool.Options) { o.Profile.Route = directTo(addresses...) })
	return &hostedEtcd{Etcd: e, t: t, key: key, pool: newPool(t, secrets, logr.Discard(), options...)}
}

func (h *hostedEtcd) anyVoter() *etcdpool.EtcdClient {
	h.t.Helper()
	c, err := h.pool.Etcd(h.t.Context(), h.key)
	testutil.NoError(h.t, err)
	return c
}

func (h *hostedEtcd) named(m *testutil.Member) *etcdpool.EtcdClient {
	h.t.Helper()
	c, err := h.pool.EtcdMember(h.t.Context(), h.key, m.Relay.Addr())
	testutil.NoError(h.t, err)
	return c
}

// enableEtcdAuth lets the user "operator" use the key "key" and no other. The
// rig's admin clients keep all rights.
func enableEtcdAuth(t *testing.T, e *testutil.Etcd) {
	t.Helper()
	ctx, admin := t.Context(), e.Admin()
	testutil.Must(admin.RoleAdd(ctx, "root"))
	testutil.Must(admin.RoleAdd(ctx, "one-key"))
	testutil.Must(admin.RoleGrantPermission(ctx, "one-key", "key", "", clientv3.PermissionType(clientv3.PermReadWrite)))
	for user, role := range map[string]string{"root": "root", e.AdminUser(): "root", "operator": "one-key"} {
		testutil.Must(admin.UserAddWithOptions(ctx, user, "", &clientv3.UserAddOptions{NoPassword: true}))
		testutil.Must(admin.UserGrantRole(ctx, user, role))
	}
	testutil.Must(admin.AuthEnable(ctx))
}

// etcdTap counts the pool's calls to etcd by method, and can answer callers'
// calls in etcd's place.
type etcdTap struct {
	mu     sync.Mutex
	counts map[string]int
}

type tappedKey struct{}

// answeredBy returns a context whose calls get answer's error, unless it is nil.
func answeredBy(ctx context.Context, answer func() error) context.Context {
	return context.WithValue(ctx, tappedKey{}, answer)
}

func (tap *etcdTap) install(o *etcdpool.Options) {
	tap.counts = map[string]int{}
	o.EtcdDialOptions = append(o.EtcdDialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			tap.mu.Lock()
			tap.counts[path.Base(method)]++
			tap.mu.Unlock()
			if answer, ok := ctx.Value(tappedKey{}).(func() error); ok {
				if err := answer(); err != nil {
					return err
				}
			}
			return invoke(ctx, method, request, reply, conn, options...)
		}))
}

func (tap *etcdTap) count(method string) int {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	return tap.counts[method]
}

// showLeader connects to all members, and has the pool learn who leads.
func (f *fixture) showLeader() {
	f.t.Helper()
	for _, member := range f.allMembers() {
		testutil.Must(member.Status(f.t.Context(), ""))
	}
}
