//go:build etcdproc

package compat

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Every password in these tests begins with secretMark.
const secretMark = "s3cr3t-"

var loginSecret = types.NamespacedName{Namespace: key.Namespace, Name: "login"}

// guarded is a cluster whose user "operator" has a password, with a pool that logs in. The pool's client certificate
// is that of a user who may do nothing.
type guarded struct {
	*site
	secrets  *testutil.SecretStore
	logs     testutil.Logs
	registry *prometheus.Registry
	// logins counts the requests for a token.
	logins atomic.Int64

	mu   sync.Mutex
	errs []error
}

func newGuarded(t *testing.T, options etcdproc.Options) *guarded {
	options.Flags = append(options.Flags, "--bcrypt-cost", "4")
	g := &guarded{site: &site{Cluster: etcdproc.New(t, options), t: t}, registry: prometheus.NewRegistry()}
	g.MoveLeader(g.Member(0))
	ctx, root := t.Context(), g.Member(0).Admin
	testutil.Must(root.RoleAdd(ctx, "root"))
	for _, user := range []string{"root", "operator"} {
		testutil.Must(root.UserAdd(ctx, user, secretMark+"1"))
		testutil.Must(root.UserGrantRole(ctx, user, "root"))
	}
	g.secrets = g.Secrets(key, "stranger")
	g.secrets.Set(loginOf(secretMark + "1\n"))
	return g
}

func loginOf(password string) *corev1.Secret {
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: loginSecret.Namespace, Name: loginSecret.Name},
		Data:       map[string][]byte{"username": []byte("operator"), "password": []byte(password)},
	}
}

func withLogin(cluster types.NamespacedName) kubeconfig.Layout {
	layout := kubeconfig.ClusterAPILayout(cluster)
	layout.EtcdUser, layout.EtcdPassword = kubeconfig.Item{Secret: loginSecret, Key: "username"}, kubeconfig.Item{Secret: loginSecret, Key: "password"}
	return layout
}

func (g *guarded) connect(profile etcdpool.Profile) {
	count := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		if _, isLogin := request.(*pb.AuthenticateRequest); isLogin {
			g.logins.Add(1)
		}
		return invoke(ctx, method, request, reply, conn, options...)
	}
	g.pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: g.secrets}, Profile: profile, Logger: g.logs.Logger(10), Metrics: g.registry,
		EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(count)},
	}))
	g.t.Cleanup(g.pool.Close)
	g.t.Cleanup(g.wantNoPasswordShown) // While the pool still has its series.
	g.admin = etcdadmin.New(g.pool, etcdadmin.WithMetrics(g.registry))
}

func (g *guarded) storePassword(password string) {
	g.secrets.Set(loginOf(password))
	g.pool.SecretChanged(loginSecret)
}

// note keeps an error for wantNoPasswordShown.
func (g *guarded) note(err error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.errs = append(g.errs, err)
	return err
}

func (g *guarded) wantNoPasswordShown() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if shown := fmt.Sprintf("%+v %#v %s %+v %v", g.errs, g.errs, g.logs.String(), g.pool.Status(key), testutil.Must(g.registry.Gather())); strings.Contains(shown, secretMark) {
		g.t.Errorf("a password is in: %s", shown)
	}
}

// session is a client with a watch and a keep-alive, which must last through everything.
type session struct {
	*guarded
	etcd     *etcdpool.EtcdClient
	events   clientv3.WatchChan
	renewals <-chan *clientv3.LeaseKeepAliveResponse
	lease    clientv3.LeaseID
	puts     int64
}

func (g *guarded) openSession() *session {
	ctx := g.t.Context()
	s := &session{guarded: g, etcd: testutil.Must(g.pool.Etcd(ctx, key))}
	s.events = s.etcd.Watch(ctx, "counter", clientv3.WithRev(1))
	s.lease = testutil.Must(s.etcd.Grant(ctx, 9)).ID
	// A lease on a key makes newer releases check the token at each renewal.
	testutil.Must(s.etcd.Put(ctx, "leased", "", clientv3.WithLease(s.lease)))
	s.renewals = testutil.Must(s.etcd.KeepAlive(ctx, s.lease))
	return s
}

// wantWorking makes one call of each kind. first is the kind that meets the token first.
func (s *session) wantWorking(when string, first int) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 20*time.Second)
	defer cancel()
	calls := []func() error{
		s.putAndWatch,
		func() error {
			_, err := s.admin.Snapshot(ctx, key, io.Discard)
			return err
		},
		func() error {
			_, err := s.etcd.KeepAliveOnce(ctx, s.lease)
			return err
		},
		func() error { // A new watch on the stream that is open already.
			if response := <-s.etcd.Watch(ctx, "leased", clientv3.WithRev(1)); len(response.Events) == 0 {
				return fmt.Errorf("a new watch gave no event: %w", response.Err())
			}
			return nil
		},
	}
	for i := range calls {
		if err := s.note(calls[(first+i)%len(calls)]()); err != nil {
			s.t.Fatalf("%s: %v", when, err)
		}
	}
}

// wantRenewing waits for a renewal. A second keep-alive of the lease brings that on sooner.
func (s *session) wantRenewing(when string) {
	s.t.Helper()
	for len(s.renewals) > 0 {
		<-s.renewals
	}
	testutil.Must(s.etcd.KeepAlive(s.t.Context(), s.lease))
	if <-s.renewals == nil {
		s.t.Fatalf("%s: the keep-alive has ended", when)
	}
}

func (s *session) putAndWatch() error {
	if _, err := s.etcd.Put(s.t.Context(), "counter", ""); err != nil {
		return err
	}
	s.puts++
	// The version counts how often etcd has applied a put.
	if response := <-s.events; len(response.Events) != 1 || response.Events[0].Kv.Version != s.puts {
		return fmt.Errorf("after put %d the watch gave %v: %w", s.puts, response.Events, response.Err())
	}
	return nil
}

func TestALoginLastsThroughExpiryRestartsAndANewPassword(t *testing.T) {
	t.Parallel()
	const tokenLife = 3 * time.Second
	signingKey := filepath.Join(t.TempDir(), "key")
	testutil.NoError(t, os.WriteFile(signingKey, []byte(rand.Text()), 0o600))
	for name, flags := range map[string][]string{
		"simple": {"--auth-token-ttl", fmt.Sprint(tokenLife.Seconds())},
		"JWT":    {"--auth-token", fmt.Sprintf("jwt,priv-key=%s,sign-method=HS256,ttl=%v", signingKey, tokenLife)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, g := t.Context(), newGuarded(t, etcdproc.Options{Flags: flags})
			root := g.Member(0).Admin
			g.connect(etcdpool.Profile{Route: routeTo(g.Members()...), Layout: withLogin})
			g.awaitHealthy(3)
			testutil.Must(root.AuthEnable(ctx))
			g.awaitHealthy(3)
			s := g.openSession()
			s.wantWorking("once authentication is on", 0)

			before := g.logins.Load()
			var callers sync.WaitGroup
			for range 50 {
				callers.Go(func() { testutil.Must(s.etcd.Get(ctx, "counter")) })
			}
			callers.Wait()
			if logins := g.logins.Load() - before; logins > 3 {
				t.Errorf("50 calls made %d logins", logins)
			}

			// A simple token expires only while it is unused, so ask a follower, which has no keep-alive.
			follower := testutil.Must(g.pool.EtcdMember(ctx, key, g.Member(1).Node))
			testutil.Must(follower.Get(ctx, "counter"))
			before = g.logins.Load()
			time.Sleep(tokenLife + 1500*time.Millisecond) // etcd looks for expired tokens once a second.
			testutil.Must(follower.Put(ctx, "once", ""))
			if version := testutil.Must(root.Get(ctx, "once")).Kvs[0].Version; version != 1 || g.logins.Load() == before {
				t.Errorf("after the expiry, a put was applied %d times, with %d logins", version, g.logins.Load()-before)
			}
			s.wantWorking("after the token's expiry", 3)
			s.wantRenewing("after the token's expiry")

			// Setting the same password again ends all tokens at once, so each kind of call can be the first to notice.
			for first := range 4 {
				testutil.Must(root.UserChangePassword(ctx, "operator", secretMark+"1"))
				s.wantWorking(fmt.Sprint("with a lapsed token for call ", first), first)
			}

			g.reinstall(g.Member(0), g.Member(0).Program())
			s.wantWorking("after the leader's restart", 0)
			s.wantRenewing("after the leader's restart")

			// The Secret changes first. That is a bad update until etcd follows.
			g.storePassword(secretMark + "2")
			testutil.EventuallyEqual(t, "the refresh fails", func() remoteerr.Reason { return remoteerr.Classify(g.pool.Status(key).RefreshErr) }, remoteerr.Unauthorized)
			s.wantWorking("with a password that is not valid yet", 0)
			testutil.Must(root.UserChangePassword(ctx, "operator", secretMark+"2"))
			g.settle(g.Members()...)
			s.wantWorking("once etcd has the new password", 0)

			// etcd changes first.
			testutil.Must(root.UserChangePassword(ctx, "operator", secretMark+"3"))
			g.settle(g.Members()...)
			_, err := s.etcd.Put(ctx, "counter", "")
			if failure, ok := remoteerr.Find(g.note(err)); !ok || failure.Reason != remoteerr.Unauthorized || failure.MaybeSent || !strings.Contains(err.Error(), "default/login") {
				t.Errorf("with the old password: got %v", err)
			}
			g.storePassword(secretMark + "3")
			g.awaitHealthy(3)
			s.wantWorking("once the Secret has the new password", 0)
			s.wantRenewing("once the Secret has the new password")
		})
	}
}

func TestALoginServesALearnerAndOutlastsTheQuorum(t *testing.T) {
	t.Parallel()
	ctx, g := t.Context(), newGuarded(t, etcdproc.Options{Members: 2, Flags: unguarded, Election: 500 * time.Millisecond})
	g.AddLearner(g.Prepare(""), g.Member(0))
	testutil.Must(g.Member(0).Admin.AuthEnable(ctx))
	g.connect(etcdpool.Profile{Route: routeTo(g.Members()...), Layout: withLogin})
	g.awaitHealthy(3)

	// With no quorum etcd gives no token, and cannot check a password.
	survivor := g.Member(0)
	g.Member(1).Kill()
	g.await("the quorum is lost", func(r etcdadmin.Report) bool { return r.QuorumIsLost() && entryOf(r, survivor).Leader == 0 })
	survivor.Relay.Cut()
	member := testutil.Must(g.pool.EtcdMember(ctx, key, survivor.Node))
	testutil.Must(member.Get(ctx, "key", clientv3.WithSerializable()))
	g.storePassword(secretMark + "wrong")
	testutil.Eventually(t, "the new password is held back", func() error {
		if err := g.pool.Status(key).RefreshErr; err == nil || !strings.Contains(err.Error(), "cannot check the new password") {
			return errors.Join(errors.New("it is not"), err)
		}
		return nil
	})
	if result, _ := g.snapshot(); result.Linearizable {
		t.Errorf("got %+v with no quorum", result)
	}
}

func TestAUsersOwnLimitsHoldBesideARootCertificate(t *testing.T) {
	t.Parallel()
	ctx, g := t.Context(), newGuarded(t, etcdproc.Options{Members: 1})
	root := g.Member(0).Admin
	testutil.Must(root.UserRevokeRole(ctx, "operator", "root"))
	testutil.Must(root.AuthEnable(ctx))
	g.secrets = g.Secrets(key, "root")
	g.secrets.Set(loginOf(secretMark + "1"))
	g.connect(etcdpool.Profile{Route: routeTo(g.Members()...), Layout: withLogin})

	etcd := testutil.Must(g.pool.Etcd(ctx, key))
	_, err := etcd.Put(ctx, "key", "")
	response := <-etcd.Watch(ctx, "key")
	if !errors.Is(err, rpctypes.ErrPermissionDenied) || !response.Canceled || !strings.Contains(response.Err().Error(), "permission denied") || g.logins.Load() != 1 {
		t.Errorf("got %v and %v, after %d logins", err, response.Err(), g.logins.Load())
	}
}

func TestAnEtcdWithNoClientCertificates(t *testing.T) {
	t.Parallel()
	plain := testutil.ClosedAddr(t)
	ctx, g := t.Context(), newGuarded(t, etcdproc.Options{Members: 1, Configure: func(m *etcdproc.Member) {
		m.Flags = []string{
			"--client-cert-auth=false", "--trusted-ca-file=",
			"--listen-client-urls", m.Admin.Endpoints()[0] + ",http://" + plain, "--advertise-client-urls", m.Relay.URL() + ",http://" + plain,
		}
	}})
	secure, seed := g.Member(0).Relay.Addr(), testutil.NewTestRelay(t, plain).Addr()
	all := withLogin(key)
	caOnly, passwordOnly := kubeconfig.Layout{EtcdCA: all.EtcdCA}, kubeconfig.Layout{EtcdUser: all.EtcdUser, EtcdPassword: all.EtcdPassword}
	caAndPassword, missingCertificate := passwordOnly, caOnly
	caAndPassword.EtcdCA = all.EtcdCA
	missingCertificate.EtcdClientCert = kubeconfig.Item{Secret: types.NamespacedName{Namespace: "default", Name: "missing"}, Key: "tls.crt"}
	missingCertificate.EtcdClientKey = missingCertificate.EtcdClientCert

	type row struct {
		name, address     string
		layout            kubeconfig.Layout
		allowed, discover bool
		// want is in the error, or is empty if the write must work.
		want string
	}
	try := func(rows []row) {
		for _, row := range rows {
			pool, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: g.secrets}, Profile: etcdpool.Profile{
				Route:  etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: row.address}}, Discover: row.discover},
				Layout: func(types.NamespacedName) kubeconfig.Layout { return row.layout },
				Policy: kubeconfig.Policy{AllowInsecureEtcd: row.allowed},
			}})
			if err == nil {
				g.pool = pool
				t.Cleanup(pool.Close)
				t.Cleanup(g.wantNoPasswordShown)
				err = putAndInspect(ctx, pool, row.discover, plain)
			}
			if (g.note(err) == nil) != (row.want == "") || err != nil && !strings.Contains(err.Error(), row.want) {
				t.Errorf("%s: got %v, want %q", row.name, err, row.want)
			}
		}
	}
	try([]row{
		{name: "plain", address: "http://" + plain, allowed: true},
		{name: "plain, with a layout for TLS", address: "http://" + plain, layout: missingCertificate, allowed: true},
		{name: "plain, discovered", address: "http://" + seed, allowed: true, discover: true},
		{name: "plain, not allowed", address: "http://" + plain, want: "AllowInsecureEtcd"},
		{name: "plain to TLS", address: "http://" + secure, allowed: true, want: "expects TLS"},
		{name: "TLS to plain", address: plain, layout: all, want: "plain HTTP, which needs Policy.AllowInsecureEtcd"},
		{name: "TLS to plain does not fall back", address: plain, layout: caOnly, allowed: true, want: "no TLS answer"},
		{name: "no CA does not mean plain", address: plain, allowed: true, want: "no etcd CA"},
		{name: "no certificate", address: secure, layout: caOnly, allowed: true},
		{name: "no certificate, not allowed", address: secure, layout: caOnly, want: "AllowInsecureEtcd"},
		{name: "a missing certificate does not fall back", address: secure, layout: missingCertificate, allowed: true, want: "default/missing"},
		{name: "a password with authentication off", address: secure, layout: caAndPassword},
	})
	// That last pool learns that authentication is on from a snapshot, which older releases refuse in other words.
	anonymous := testutil.Must(g.pool.Etcd(ctx, key))
	testutil.Must(g.Member(0).Admin.AuthEnable(ctx))
	testutil.NoError(t, testutil.Must(anonymous.SnapshotWithVersion(ctx)).Snapshot.Close())
	try([]row{
		{name: "a password over TLS", address: secure, layout: caAndPassword},
		{name: "a password over plain", address: "http://" + plain, layout: passwordOnly, allowed: true},
		{name: "no password", address: secure, layout: caOnly, allowed: true, want: "user name is empty"},
	})
}

// putAndInspect also checks that a route that discovers has found the address, and no other.
func putAndInspect(ctx context.Context, pool *etcdpool.Pool, discovers bool, address string) error {
	etcd, err := pool.Etcd(ctx, key)
	if err == nil {
		_, err = etcd.Put(ctx, "key", "")
	}
	if err != nil {
		return err
	}
	r, err := etcdadmin.New(pool).Inspect(ctx, key)
	if err == nil && (r.Members[0].Health != etcdadmin.Healthy || len(r.Disagreements) > 0 || discovers && r.Members[0].Node != address) {
		return fmt.Errorf("got %+v", r)
	}
	return err
}
