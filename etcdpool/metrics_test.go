package etcdpool_test

import (
	"context"
	"net/http"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// scrape returns the series whose text, as in name{a=b,c=d,}, has all of parts.
func scrape(registry prometheus.Gatherer, parts ...string) (series int, sum float64) {
	for _, family := range testutil.Must(registry.Gather()) {
	next:
		for _, m := range family.GetMetric() {
			text := family.GetName() + "{"
			for _, label := range m.GetLabel() {
				text += label.GetName() + "=" + label.GetValue() + ","
			}
			for _, part := range parts {
				if !strings.Contains(text, part) {
					continue next
				}
			}
			series++
			sum += m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return series, sum
}

func TestMetricsFollowAClusterAndGoWithIt(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewPedanticRegistry()
	f := newFixture(t, members(1), noTrials, func(o *etcdpool.Options) { o.Metrics = registry })
	await := func(want float64, parts ...string) {
		t.Helper()
		testutil.EventuallyEqual(t, strings.Join(parts, " "), func() float64 { _, sum := scrape(registry, parts...); return sum }, want)
	}
	etcd := f.etcd()
	testutil.NoError(t, readEtcd(t.Context(), etcd))
	await(1, "etcdpool_connection_state{", "cluster_name="+f.Key.Name+",", "state=Connected,", "target=APIServer,", "pool=default,")
	await(1, "etcdpool_connection_state{", "node="+f.Node(0).Name+",", "state=Connected,", "target=Etcd,")
	await(2, "etcdpool_dials_total{", "result=success,")
	await(2, "etcdpool_dial_duration_seconds{")
	await(1, "etcdpool_call_duration_seconds{", "target=Etcd,")
	await(1, "etcdpool_credential_refreshes_total{", "trigger=first-use,")
	await(float64(f.Kubeconfig().Client.Cert.NotAfter.Unix()), "etcdpool_credential_expiry_timestamp_seconds{", "credential=api-client-certificate,")
	await(0, "etcdpool_breaker_open{")
	for _, counter := range [][]string{
		{"etcdpool_shed_calls_total{"}, {"trigger=requested,"}, {"reason=Refused,", "target=Etcd,"}, {"result=failure,", "target=APIServer,"},
	} {
		n, sum := scrape(registry, counter...)
		wantEqual(t, counter[0]+" exists at 0", n == 1 && sum == 0, true)
	}

	f.publish(f.KubeconfigSecret())
	await(1, "trigger=secret-changed,")
	f.pool.Refresh(f.Key)
	await(1, "trigger=requested,")
	f.Node(0).Member.Stop()
	testutil.EventuallyEqual(t, "a failed call", func() bool { return readEtcd(t.Context(), etcd) != nil }, true)
	await(1, "etcdpool_breaker_open{", "target=Etcd,")
	await(1, "etcdpool_failures_total{", "reason=Refused,", "target=Etcd,")
	testutil.EventuallyEqual(t, "a re-read", func() bool { _, sum := scrape(registry, "trigger=failure,"); return sum > 0 }, true)

	// The manual and the alert rules name exactly the metrics that exist.
	manual, alerts := string(testutil.Must(os.ReadFile("../docs/metrics.md"))), string(testutil.Must(os.ReadFile("../docs/alerts.yaml")))
	for _, family := range testutil.Must(registry.Gather()) {
		wantEqual(t, family.GetName()+" is documented", strings.Contains(manual, "`"+family.GetName()+"`"), true)
	}
	for _, match := range regexp.MustCompile(`(etcdpool_\w+?)(_bucket)?\b`).FindAllStringSubmatch(manual+alerts, -1) {
		n, _ := scrape(registry, match[1]+"{")
		wantEqual(t, match[1]+" exists, or is etcdadmin's", n > 0 || strings.HasPrefix(match[1], "etcdpool_etcd_"), true)
	}

	f.pool.Forget(f.Key)
	n, _ := scrape(registry, "cluster_name=")
	wantEqual(t, "series of the cluster", n, 0)
	f.pool.Close()
	n, _ = scrape(registry)
	wantEqual(t, "series of the pool", n, 0)
}

func TestPoolsShareARegistry(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewPedanticRegistry()
	f := newFixture(t, members(0))
	for _, name := range []string{"", "", "mine"} {
		pool := newPool(t, f.secrets, logr.Discard(), func(o *etcdpool.Options) { o.Metrics, o.MetricsName = registry, name })
		testutil.Must(pool.LiveClient(t.Context(), f.Key))
	}
	for _, name := range []string{"default", "default-2", "mine"} {
		n, _ := scrape(registry, "etcdpool_connection_state{", "pool="+name+",")
		wantEqual(t, "series of "+name, n, 1)
	}
	_, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: f.secrets}, Metrics: registry, MetricsName: "mine"})
	if err == nil || !strings.Contains(err.Error(), "another Options.MetricsName") {
		t.Errorf("got %v", err)
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestTracingHooksSeeCallsWithTheCallersContext(t *testing.T) {
	t.Parallel()
	type spanKey struct{}
	var traced, tunnels atomic.Int32
	note := func(ctx context.Context) {
		if ctx.Value(spanKey{}) != nil {
			traced.Add(1)
		}
	}
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
			return roundTripFunc(func(req *http.Request) (*http.Response, error) {
				if note(req.Context()); strings.HasSuffix(req.URL.Path, "/portforward") {
					tunnels.Add(1)
				}
				return next.RoundTrip(req)
			})
		}
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
				note(ctx)
				return next(ctx, method, request, reply, conn, options...)
			})}
	})
	ctx := context.WithValue(t.Context(), spanKey{}, true)
	testutil.NoError(t, readAPI(ctx, f.live()))
	testutil.NoError(t, readEtcd(ctx, f.etcd()))
	// The first call for a kind makes a request for discovery too.
	wantEqual(t, "traced requests and tunnels", [2]int32{traced.Load(), tunnels.Load()}, [2]int32{3, 1})
}
