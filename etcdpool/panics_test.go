package etcdpool_test

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

type panickingTransport struct {
	next http.RoundTripper
	trap func()
}

func (p panickingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	p.trap()
	return p.next.RoundTrip(req)
}

func TestAPanicInAHookIsItsClustersError(t *testing.T) {
	t.Parallel()
	dial := func(trap func()) func(context.Context, string, string) (net.Conn, error) {
		return func(ctx context.Context, network, address string) (net.Conn, error) {
			trap()
			return new(net.Dialer).DialContext(ctx, network, address)
		}
	}
	for name, install := range map[string]func(*etcdpool.Options, *testutil.Cluster, func()){
		"ProfileFor": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			profile := o.Profile
			o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) { trap(); return profile, nil }
		},
		"Layout": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			o.Profile.Layout = func(key types.NamespacedName) kubeconfig.Layout { trap(); return kubeconfig.ClusterAPILayout(key) }
		},
		"Source": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			source := o.Credentials
			o.Credentials = kubeconfig.SourceFunc(func(ctx context.Context, r kubeconfig.Request) (map[string][]byte, error) {
				trap()
				return source.Read(ctx, r)
			})
		},
		"Dial": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) { o.Profile.Dial = dial(trap) },
		"Direct.Dial": func(o *etcdpool.Options, c *testutil.Cluster, trap func()) {
			o.Profile.Route = etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: c.Node(0).Member.Relay.Addr()}}, Dial: dial(trap)}
		},
		"WrapTransport": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			o.WrapTransport = func(next http.RoundTripper) http.RoundTripper { trap(); return next }
		},
		"its RoundTrip": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			o.WrapTransport = func(next http.RoundTripper) http.RoundTripper { return panickingTransport{next, trap} }
		},
		"an interceptor": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			o.EtcdDialOptions = []grpc.DialOption{grpc.WithUnaryInterceptor(
				func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
					trap()
					return next(ctx, method, request, reply, conn, options...)
				})}
		},
		"a transform": func(o *etcdpool.Options, _ *testutil.Cluster, trap func()) {
			o.Cache.DefaultTransform = func(object any) (any, error) { trap(); return object, nil }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var mended atomic.Bool
			c, logs := testutil.NewTestCluster(t, members(1)), &testutil.Logs{}
			pool := newPool(t, testutil.NewSecretStore(c.Secrets()...), logs.Logger(0), func(o *etcdpool.Options) {
				o.Profile.Route = etcdpool.PortForward{Selector: c.Selector()}
				install(o, c, func() {
					if !mended.Load() {
						panic("a field is missing")
					}
				})
			})
			use := func() error {
				cached, err := pool.Client(t.Context(), c.Key)
				if err == nil {
					err = cached.List(t.Context(), &corev1.NodeList{})
				}
				if err == nil {
					err = errOf(pool.Etcd(t.Context(), c.Key))
				}
				return err
			}
			wantPanic(t, use())
			mended.Store(true)
			testutil.Eventually(t, "the cluster works", use)
		})
	}
}

func TestAPanicInASignerIsItsClustersError(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.Profile.Certificate.Signer = func(context.Context, kubeconfig.SigningRequest) ([]byte, error) { panic("a field is missing") }
	})
	wantPanic(t, errOf(f.pool.Etcd(t.Context(), f.Key)))
	testutil.NoError(t, readAPI(t.Context(), f.live()))
}

func TestAPanicInAStreamInterceptorEndsTheWatch(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithStreamInterceptor(
			func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, grpc.Streamer, ...grpc.CallOption) (grpc.ClientStream, error) {
				panic("a field is missing")
			})}
	})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	last := <-f.etcd().Watch(ctx, "key")
	wantPanic(t, last.Err())
}

func wantPanic(t *testing.T, err error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "panicked: a field is missing") || !strings.Contains(err.Error(), "panics_test.go") {
		t.Fatalf("want the panic and its stack, got %v", err)
	}
}
