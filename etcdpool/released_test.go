package etcdpool_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// releasedMetrics is what dashboards and alert rules rely on. It may only grow.
var releasedMetrics = []struct{ name, kind, labels string }{
	{"etcdpool_connection_state", "GAUGE", "pool cluster_namespace cluster_name target node state"},
	{"etcdpool_breaker_open", "GAUGE", "pool cluster_namespace cluster_name target node"},
	{"etcdpool_dials_total", "COUNTER", "pool cluster_namespace cluster_name target result"},
	{"etcdpool_failures_total", "COUNTER", "pool cluster_namespace cluster_name target reason"},
	{"etcdpool_credential_refreshes_total", "COUNTER", "pool cluster_namespace cluster_name trigger"},
	{"etcdpool_credential_expiry_timestamp_seconds", "GAUGE", "pool cluster_namespace cluster_name credential"},
	{"etcdpool_queued_calls", "GAUGE", "pool cluster_namespace cluster_name"},
	{"etcdpool_shed_calls_total", "COUNTER", "pool cluster_namespace cluster_name"},
	{"etcdpool_queued_jobs", "GAUGE", "pool limit"},
	{"etcdpool_dial_duration_seconds", "HISTOGRAM", "pool target"},
	{"etcdpool_call_duration_seconds", "HISTOGRAM", "pool target"},
}

func TestReleasedMetricsStay(t *testing.T) {
	t.Parallel()
	// One cluster that answers and one that refuses give every metric a series.
	up := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true})
	down, closedPort := types.NamespacedName{Namespace: up.Key.Namespace, Name: "down"}, up.Kubeconfig()
	closedPort.Server = "https://" + testutil.ClosedAddr(t)
	secrets := testutil.NewSecretStore(up.KubeconfigSecret(), testutil.KubeconfigSecret(down, closedPort))
	registry := prometheus.NewPedanticRegistry()
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: secrets}, Metrics: registry}))
	t.Cleanup(pool.Close)

	clientset, err := pool.Clientset(t.Context(), up.Key)
	testutil.NoError(t, err)
	_, err = clientset.Discovery().ServerVersion()
	testutil.NoError(t, err)
	if _, err := pool.Clientset(t.Context(), down); err == nil {
		t.Fatal("a closed port answered")
	}
	// A call may return before the pool has counted it.
	testutil.Eventually(t, "every released metric is there", func() error { return checkReleasedMetrics(registry) })
}

// checkReleasedMetrics lets further metrics and labels pass.
func checkReleasedMetrics(registry prometheus.Gatherer) error {
	kinds, labels := map[string]string{}, map[string][]string{}
	for _, family := range testutil.Must(registry.Gather()) {
		name := family.GetName()
		kinds[name] = family.GetType().String()
		for _, label := range family.GetMetric()[0].GetLabel() {
			labels[name] = append(labels[name], label.GetName())
		}
	}
	var problems []error
	for _, want := range releasedMetrics {
		kind, found := kinds[want.name]
		if !found {
			problems = append(problems, fmt.Errorf("%s is gone", want.name))
			continue
		}
		if kind != want.kind {
			problems = append(problems, fmt.Errorf("%s is a %s, and was released as a %s", want.name, kind, want.kind))
		}
		for label := range strings.FieldsSeq(want.labels) {
			if !slices.Contains(labels[want.name], label) {
				problems = append(problems, fmt.Errorf("%s has lost the label %s", want.name, label))
			}
		}
	}
	return errors.Join(problems...)
}
