//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// program is one of Cluster API's programs, and the addresses at which it serves.
type program struct {
	name                                string
	webhooks, health, metrics, profiler string
	// idleGoroutines is how many goroutines the pool had before there was a cluster.
	idleGoroutines int
}

// startProgram sets only the flags that say where things are. The network is the test's own, so any port is free.
func startProgram(t *testing.T, name string, index int, kubeconfig string, ca *testutil.CA) *program {
	port := 9000 + 10*index
	at := func(offset int) string { return "127.0.0.1:" + strconv.Itoa(port+offset) }
	p := &program{name: name, webhooks: at(0), health: at(1), metrics: at(2), profiler: at(3)}

	folder, pair := t.TempDir(), testutil.Must(ca.Server("127.0.0.1"))
	testutil.NoError(t, os.WriteFile(filepath.Join(folder, "tls.crt"), pair.CertPEM, 0o600))
	testutil.NoError(t, os.WriteFile(filepath.Join(folder, "tls.key"), pair.KeyPEM, 0o600))
	startChild(t, name, "--kubeconfig", kubeconfig, "--webhook-port", strconv.Itoa(port), "--webhook-cert-dir", folder,
		"--health-addr", p.health, "--diagnostics-address", p.metrics, "--insecure-diagnostics", "--profiler-address", p.profiler)
	testutil.Eventually(t, name+" is ready", func() error {
		_, err := fetch(p.health + "/readyz")
		return err
	})
	return p
}

// awaitControllers waits until every controller has started its sources, and then counts the pool's goroutines.
func (p *program) awaitControllers(t *testing.T) {
	testutil.Eventually(t, "the controllers of "+p.name+" have started", func() error {
		log := string(testutil.Must(os.ReadFile(inSandbox("state", p.name+".log"))))
		controllers := len(p.scrape(t)["controller_runtime_max_concurrent_reconciles"].GetMetric())
		if started := strings.Count(log, `"Starting workers"`); started == 0 || started < controllers {
			return fmt.Errorf("%d of %d have", started, controllers)
		}
		return nil
	})
	p.idleGoroutines = len(p.poolStacks(t))
}

func fetch(url string) ([]byte, error) {
	resp, err := http.Get("http://" + url)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", url, resp.Status)
	}
	return io.ReadAll(resp.Body)
}

func (p *program) scrape(t *testing.T) map[string]*dto.MetricFamily {
	text, err := fetch(p.metrics + "/metrics")
	testutil.NoError(t, err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return testutil.Must(parser.TextToMetricFamilies(bytes.NewReader(text)))
}

func hasLabel(series *dto.Metric, name, value string) bool {
	return slices.ContainsFunc(series.GetLabel(), func(l *dto.LabelPair) bool { return l.GetName() == name && l.GetValue() == value })
}

// seriesOf returns the names of the metrics that have a series for a cluster.
func (p *program) seriesOf(t *testing.T, cluster string) (names []string) {
	for name, family := range p.scrape(t) {
		if slices.ContainsFunc(family.GetMetric(), func(s *dto.Metric) bool { return hasLabel(s, "cluster_name", cluster) }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// poolStacks returns the stack of each goroutine that runs this library's code, or was started by it.
func (p *program) poolStacks(t *testing.T) []string {
	dump, err := fetch(p.profiler + "/debug/pprof/goroutine?debug=2")
	testutil.NoError(t, err)
	return slices.DeleteFunc(strings.Split(string(dump), "\n\n"), func(stack string) bool { return !strings.Contains(stack, "/go-etcdpool/") })
}
