package etcdpool

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// metrics is a pool's prometheus.Collector. It reads each cluster's series off
// its run when it is scraped, so they go when the run does.
type metrics struct {
	pool *Pool

	state, breaker, dials, failures, refreshes, expiry *prometheus.Desc
	dialDuration, callDuration                         *prometheus.HistogramVec
}

// register returns nil if no metrics are wanted.
func register(p *Pool) (*metrics, error) {
	if p.options.Metrics == nil {
		return nil, nil //nolint:nilnil // See above.
	}
	name := cmp.Or(p.options.MetricsName, "default")
	for n := 2; ; n++ {
		m := newMetrics(p, name)
		err := p.options.Metrics.Register(m)
		_, taken := errors.AsType[prometheus.AlreadyRegisteredError](err)
		switch {
		case err == nil:
			return m, nil
		case !taken:
			return nil, fmt.Errorf("registering the metrics: %w", err)
		case p.options.MetricsName != "":
			return nil, fmt.Errorf("a pool named %q has its metrics on this registry already: choose another Options.MetricsName", name)
		}
		name = "default-" + strconv.Itoa(n)
	}
}

func newMetrics(p *Pool, name string) *metrics {
	pool := prometheus.Labels{"pool": name}
	perCluster := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("etcdpool_"+name, help, append([]string{"cluster_namespace", "cluster_name"}, labels...), pool)
	}
	duration := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "etcdpool_" + name, Help: help, ConstLabels: pool,
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
		}, []string{"target"})
	}
	return &metrics{
		pool:         p,
		state:        perCluster("connection_state", "1, for the state that a connection is in.", "target", "node", "state"),
		breaker:      perCluster("breaker_open", "1 while a connection's breaker refuses calls, and otherwise 0.", "target", "node"),
		dials:        perCluster("dials_total", "Attempts to make a connection.", "target", "result"),
		failures:     perCluster("failures_total", "Dials and calls that could not reach their server.", "target", "reason"),
		refreshes:    perCluster("credential_refreshes_total", "Times that a cluster's credentials were read.", "trigger"),
		expiry:       perCluster("credential_expiry_timestamp_seconds", "When a credential in use expires, as Unix time.", "credential"),
		dialDuration: duration("dial_duration_seconds", "How long an attempt to make a connection took."),
		callDuration: duration("call_duration_seconds", "How long a server took to answer a call."),
	}
}

func (m *metrics) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.state, m.breaker, m.dials, m.failures, m.refreshes, m.expiry} {
		descs <- desc
	}
	m.dialDuration.Describe(descs)
	m.callDuration.Describe(descs)
}

func (m *metrics) Collect(series chan<- prometheus.Metric) {
	m.dialDuration.Collect(series)
	m.callDuration.Collect(series)
	m.pool.mu.RLock()
	clusters := slices.Collect(maps.Values(m.pool.clusters))
	m.pool.mu.RUnlock()
	for _, c := range clusters {
		if r := c.running(); r != nil {
			m.collectRun(r, series)
		}
	}
}

func (m *metrics) collectRun(r *run, series chan<- prometheus.Metric) {
	key := r.cluster.key
	emit := func(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
		// A name that is not UTF-8 loses its series, and spoils no scrape.
		if metric, err := prometheus.NewConstMetric(desc, kind, value, append([]string{key.Namespace, key.Name}, labels...)...); err == nil {
			series <- metric
		}
	}
	connection := func(target remoteerr.Target, node string, status ConnectionStatus) {
		emit(m.state, prometheus.GaugeValue, 1, string(target), node, string(status.State))
		open := 0.0
		if status.BreakerOpen {
			open = 1
		}
		emit(m.breaker, prometheus.GaugeValue, open, string(target), node)
	}

	status := r.status()
	if r.refresher.usesAPI() {
		connection(remoteerr.APIServer, "", status.ConnectionStatus)
	} else if len(status.Members) == 0 {
		connection(remoteerr.Etcd, "", status.ConnectionStatus)
	}
	for _, member := range status.Members {
		connection(remoteerr.Etcd, member.Node, member.ConnectionStatus)
	}
	for _, expiry := range status.Expiries {
		emit(m.expiry, prometheus.GaugeValue, float64(expiry.NotAfter.Unix()), expiry.Credential)
	}
	for counter, n := range r.tally.snapshot() {
		labels := counter.labels[:]
		if counter.desc == m.refreshes {
			labels = labels[:1]
		}
		emit(counter.desc, prometheus.CounterValue, n, labels...)
	}
}
