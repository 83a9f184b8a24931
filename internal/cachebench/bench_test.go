package cachebench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	testutil.Main(m)
}

// site is a server of its own, 50 ms from a pool with default options.
type site struct {
	*testutil.Cluster
	b      *testing.B
	cached client.Client
}

func newSite(b *testing.B) site {
	c := testutil.NewTestCluster(b, testutil.ClusterOptions{APIServer: testutil.NewTestAPIServer(b, testutil.APIServerOptions{}), NoEtcd: true})
	c.Relay().Delay(25 * time.Millisecond)
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}}))
	b.Cleanup(pool.Close)
	return site{Cluster: c, b: b, cached: testutil.Must(pool.Client(b.Context(), c.Key))}
}

// repeat calls f until the benchmark ends.
func (s site) repeat(pause time.Duration, f func(ctx context.Context, n int)) {
	ctx := s.b.Context()
	var running sync.WaitGroup
	s.b.Cleanup(running.Wait)
	running.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			f(ctx, n)
			task.Pause(ctx, pause, nil)
		}
	})
}

func (s site) create(manifest string, args ...any) {
	object := &unstructured.Unstructured{}
	testutil.NoError(s.b, yaml.Unmarshal(fmt.Appendf(nil, manifest, args...), &object.Object))
	testutil.NoError(s.b, testutil.Must(client.New(s.API.AdminConfig(), client.Options{})).Create(s.b.Context(), object))
}

// aggregate registers a stand-in for an aggregated API that has no watch and no versions, as metrics-server has none.
func (s site) aggregate() {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.URL.Query().Has("watch"):
			w.WriteHeader(http.StatusMethodNotAllowed)
		case r.URL.Path == "/apis/aggregated.example.com/v1":
			fmt.Fprint(w, `{"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "aggregated.example.com/v1", "resources": [{"name": "gauges", "kind": "Gauge"}]}`)
		case strings.HasSuffix(r.URL.Path, "/gauges"):
			fmt.Fprint(w, `{"kind": "GaugeList", "apiVersion": "aggregated.example.com/v1", "items": []}`)
		default:
			http.NotFound(w, r)
		}
	}))
	s.b.Cleanup(server.Close)
	s.create(`{apiVersion: v1, kind: Service, metadata: {namespace: default, name: gauges}, spec: {type: ExternalName, externalName: localhost}}`)
	s.create(`{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.aggregated.example.com}, spec: {group: aggregated.example.com, version: v1,
 groupPriorityMinimum: 1, versionPriority: 1, insecureSkipTLSVerify: true, service: {namespace: default, name: gauges, port: %d}}}`, server.Listener.Addr().(*net.TCPAddr).Port)
}

// BenchmarkIdleInformers counts the requests of three informers whose kinds do not change,
// while another kind does, and times a read of each every 20 ms.
func BenchmarkIdleInformers(b *testing.B) {
	const warmUp, window = 30 * time.Second, 2 * time.Minute
	s := newSite(b)
	s.aggregate()
	s.create(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: widgets.example.com}, spec: {group: example.com,
 scope: Cluster, names: {kind: Widget, plural: widgets}, versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`)
	s.repeat(time.Second, func(ctx context.Context, _ int) { _, _ = s.API.Store.Admin().Put(ctx, "/another-kind", "") })

	type informer struct {
		apiVersion, kind, resource string
		longestRead                time.Duration
	}
	informers := []*informer{{"v1", "Pod", "pods", 0}, {"example.com/v1", "Widget", "widgets", 0}, {"aggregated.example.com/v1", "Gauge", "gauges", 0}}
	read := func(i *informer) error {
		list := &unstructured.UnstructuredList{}
		list.SetAPIVersion(i.apiVersion)
		list.SetKind(i.kind + "List")
		return s.cached.List(b.Context(), list)
	}
	for _, i := range informers {
		testutil.Eventually(b, "a read of "+i.resource, func() error { return read(i) })
	}
	time.Sleep(warmUp)

	earlier := len(s.API.Requests(testutil.Request{User: s.User}))
	var readers errgroup.Group
	for _, i := range informers {
		readers.Go(func() (err error) {
			for end := time.Now().Add(window); err == nil && time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
				began := time.Now()
				err = read(i)
				i.longestRead = max(i.longestRead, time.Since(began))
			}
			return err
		})
	}
	testutil.NoError(b, readers.Wait())
	for _, i := range informers {
		var requests, lists float64
		for _, r := range s.API.Requests(testutil.Request{User: s.User})[earlier:] {
			if r.Resource == i.resource || r.URI == "/apis/"+i.apiVersion || strings.HasPrefix(r.URI, "/apis/"+i.apiVersion+"?") {
				requests++
			}
			if r.Resource == i.resource && r.Verb == "list" {
				lists++
			}
		}
		b.ReportMetric(requests/window.Minutes(), i.resource+"-requests/min")
		b.ReportMetric(lists/window.Minutes(), i.resource+"-lists/min")
		b.ReportMetric(float64(i.longestRead.Microseconds())/1000, i.resource+"-longest-read-ms")
	}
}

// BenchmarkReadAfterACut cuts the connection of an informer of 5,000 Nodes, of which
// about 50 change each second, and times the first read that is served afterwards.
func BenchmarkReadAfterACut(b *testing.B) {
	const count, cuts = 5000, 10
	s := newSite(b)
	nodes := s.API.Client.CoreV1().Nodes()
	var creating errgroup.Group
	creating.SetLimit(16)
	for n := range count {
		creating.Go(func() error {
			_, err := nodes.Create(b.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-" + strconv.Itoa(n)}}, metav1.CreateOptions{})
			return err
		})
	}
	testutil.NoError(b, creating.Wait())
	s.repeat(15*time.Millisecond, func(ctx context.Context, n int) {
		_, _ = nodes.Patch(ctx, "node-"+strconv.Itoa(n%count), types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"labels": {"beat": "%d"}}}`, n), metav1.PatchOptions{})
	})
	lists := func() int { return s.API.Count(testutil.Request{User: s.User, Verb: "list", Resource: "nodes"}) }
	testutil.NoError(b, s.cached.List(b.Context(), &corev1.NodeList{}))
	listed := lists()

	var longest time.Duration
	for n := range cuts {
		time.Sleep(2 * time.Second)
		// Only a read that has caught up finds a Node that is made after the cut.
		made, began := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "after-cut-" + strconv.Itoa(n)}}, time.Now()
		s.Relay().Cut()
		testutil.Must(nodes.Create(b.Context(), made, metav1.CreateOptions{}))
		testutil.Eventually(b, "a read", func() error { return s.cached.Get(b.Context(), client.ObjectKeyFromObject(made), &corev1.Node{}) })
		longest = max(longest, time.Since(began))
	}
	b.ReportMetric(longest.Seconds(), "longest-s")
	b.ReportMetric(float64(lists()-listed), "list-requests")
}
