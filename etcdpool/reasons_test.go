package etcdpool_test

import (
	"context"
	"crypto/x509"
	"errors"
	"net/http"
	"net/http/httptest"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func newCA() *testutil.CA { return testutil.Must(testutil.NewCA(testutil.CertOptions{})) }

func is(target error) func(error) bool { return func(err error) bool { return errors.Is(err, target) } }

func unknownAuthority(err error) bool {
	_, ok := errors.AsType[x509.UnknownAuthorityError](err)
	return ok
}

// serve puts a handler where the fixture's API server was.
func (f *fixture) serve(handler http.HandlerFunc) { f.serveWith(true, handler) }

func (f *fixture) serveWith(http2 bool, handler http.HandlerFunc) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = http2
	server.TLS = testutil.Must(f.API.CA.ClientTLS())
	server.TLS.Certificates[0] = testutil.Must(f.API.CA.Server()).TLS()
	server.StartTLS()
	f.t.Cleanup(server.Close)
	f.Relay().Retarget(server.Listener.Addr().String())
}

func TestAPIFaultsHaveTheirOwnReasons(t *testing.T) {
	t.Parallel()
	edit := func(change func(*fixture, *testutil.Kubeconfig)) func(*fixture) {
		return func(f *fixture) {
			k := f.Kubeconfig()
			change(f, &k)
			f.secrets.Set(f.kubeconfig(k))
		}
	}
	for name, tc := range map[string]struct {
		fault  func(*fixture)
		reason remoteerr.Reason
		says   string
		cause  func(error) bool
	}{
		"wrong CA": {
			edit(func(_ *fixture, k *testutil.Kubeconfig) { k.CA = newCA().CertPEM }),
			remoteerr.Untrusted, "-kubeconfig", unknownAuthority,
		},
		"client certificate from another CA": {
			edit(func(_ *fixture, k *testutil.Kubeconfig) { k.Client = testutil.Must(newCA().Client("stranger")) }),
			remoteerr.Unauthorized, "-kubeconfig", apierrors.IsUnauthorized,
		},
		"unknown token": {
			edit(func(_ *fixture, k *testutil.Kubeconfig) { k.Client, k.Token = nil, "nobody-knows-this" }),
			remoteerr.Unauthorized, "401 Unauthorized", apierrors.IsUnauthorized,
		},
		"closed port": {func(f *fixture) { f.Relay().Refuse() }, remoteerr.Refused, "connection refused", is(syscall.ECONNREFUSED)},
		"silent peer": {func(f *fixture) { f.Relay().Freeze() }, remoteerr.Timeout, "no connection within 4s", is(context.DeadlineExceeded)},
		"gateway with no backend": {
			func(f *fixture) {
				f.serve(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no backend", http.StatusBadGateway) })
			},
			remoteerr.Unreachable, "502 Bad Gateway", is(remoteerr.ErrConnection),
		},
		"some other web server": {
			func(f *fixture) { f.serve(http.NotFound) },
			remoteerr.Unreachable, "not as a Kubernetes API server", is(remoteerr.ErrConnection),
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(0), impatient)
			tc.fault(f)
			for _, err := range []error{errOf(f.pool.LiveClient(t.Context(), f.Key)), errOf(f.pool.EtcdNodes(t.Context(), f.Key))} {
				failure := wantReason(t, err, tc.reason, f.Key.String())
				wantEqual(t, "target", failure.Target, remoteerr.APIServer)
				if !tc.cause(err) {
					t.Errorf("the cause cannot be found in: %v", err)
				}
			}
			wantReason(t, f.status().Err, tc.reason, tc.says)
		})
	}
}

func TestEtcdFaultsHaveTheirOwnReasons(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		fault  func(*fixture)
		reason remoteerr.Reason
		says   string
	}{
		"wrong CA": {func(f *fixture) {
			ca := newCA()
			f.secrets.Set(testutil.TLSSecret(f.Key, "etcd", ca.CertPEM, ca.KeyPEM))
		}, remoteerr.Untrusted, "unknown authority"},
		"rejected client certificate": {func(f *fixture) {
			pair := testutil.Must(newCA().Client("stranger"))
			f.secrets.Set(testutil.TLSSecret(f.Key, "etcd", f.Etcd.CA().CertPEM, nil),
				testutil.TLSSecret(f.Key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
		}, remoteerr.Unauthorized, "remote error: tls:"},
		"missing pod": {func(f *fixture) {
			testutil.NoError(f.t, f.Node(0).DeletePod(f.t.Context(), f.Node(0).Pod))
			testutil.Eventually(f.t, "the pod to go", func() error { return hasReason(errOf(f.pool.Etcd(f.t.Context(), f.Key)), remoteerr.Unreachable) })
		}, remoteerr.TunnelFailed, "no etcd pod"},
		"dead kubelet":                     {func(f *fixture) { f.Node(0).Kubelet.Stop() }, remoteerr.TunnelFailed, "connection refused"},
		"silent kubelet":                   {func(f *fixture) { f.Node(0).Kubelet.Relay.Freeze() }, remoteerr.Timeout, "upgrade"},
		"etcd down behind a live kubelet":  {func(f *fixture) { f.Node(0).Member.Stop() }, remoteerr.Refused, "connection refused"},
		"etcd silent behind a live tunnel": {func(f *fixture) { f.Node(0).Member.Relay.Freeze() }, remoteerr.Timeout, "TLS handshake with etcd"},
		"no etcd Secret":                   {func(f *fixture) { f.secrets.Delete(f.EtcdSecret()) }, remoteerr.CredentialsMissing, "-etcd"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1), impatient)
			tc.fault(f)
			err := errOf(f.pool.EtcdMember(t.Context(), f.Key, f.Node(0).Name))
			failure := wantReason(t, err, tc.reason, tc.says)
			wantEqual(t, "target", failure.Target, remoteerr.Etcd)
			wantEqual(t, "node", failure.Node, f.Node(0).Name)
			// The API server is not to blame.
			testutil.NoError(t, readAPI(t.Context(), f.live()))
			wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
		})
	}
}

func TestAnswersAndCancellationPassThrough(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	live, etcd := f.live(), f.etcd()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for name, tc := range map[string]struct {
		call func() error
		is   func(error) bool
	}{
		"NotFound": {func() error {
			return live.Get(t.Context(), types.NamespacedName{Name: "absent"}, &corev1.Namespace{})
		}, apierrors.IsNotFound},
		"AlreadyExists": {func() error {
			return live.Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "default"}})
		}, apierrors.IsAlreadyExists},
		"unknown lease":       {func() error { return errOf(etcd.Revoke(t.Context(), 42)) }, is(rpctypes.ErrLeaseNotFound)},
		"cancelled API call":  {func() error { return readAPI(cancelled, live) }, is(context.Canceled)},
		"cancelled etcd call": {func() error { return readEtcd(cancelled, etcd) }, is(context.Canceled)},
	} {
		for range 5 {
			if err := tc.call(); !tc.is(err) || errors.Is(err, remoteerr.ErrConnection) {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
	status := f.status()
	wantEqual(t, "failures", status.Failures+status.Members[0].Failures, 0)
}

func TestShortDeadlinesAreTypedAndTripNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	live, etcd := f.live(), f.etcd()
	testutil.NoError(t, readAPI(t.Context(), live))
	f.Relay().Delay(200 * time.Millisecond)
	for range 5 {
		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { return readAPI(ctx, live) },
			func(ctx context.Context) error { return readEtcd(ctx, etcd) },
		} {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			err := call(ctx)
			cancel()
			wantReason(t, err, remoteerr.Timeout, "the caller's deadline")
			wantEqual(t, "matches DeadlineExceeded", errors.Is(err, context.DeadlineExceeded), true)
		}
	}
	testutil.NoError(t, errors.Join(readAPI(t.Context(), live), readEtcd(t.Context(), etcd)))
	wantEqual(t, "tunnels", f.Node(0).Kubelet.Tunnels().WebSocket, 1)
}

func TestForbiddenTripsNoBreaker(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	k := f.Kubeconfig()
	k.Client = testutil.Must(f.API.CA.Client("powerless"))
	f.secrets.Set(f.kubeconfig(k))
	for range 5 {
		if err := f.live().List(t.Context(), &corev1.NodeList{}, client.Limit(1)); !apierrors.IsForbidden(err) || errors.Is(err, remoteerr.ErrConnection) {
			t.Fatalf("got %v, want a plain Forbidden", err)
		}
	}
	wantReason(t, errOf(f.pool.Etcd(t.Context(), f.Key)), remoteerr.TunnelFailed, "forbidden", "pods")
	wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
}
