// Package metrics is a pool's Prometheus metrics.
package metrics

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Collector reads each cluster's series from the cluster itself at each scrape, so the series disappear when the
// cluster does. A nil Collector measures nothing.
type Collector struct {
	state, breaker, dials, failures, refreshes, expiry *prometheus.Desc
	queuedCalls, shed, queuedJobs, lost                *prometheus.Desc
	dialDuration, callDuration                         *prometheus.HistogramVec
	queues                                             Queues
	clock                                              *task.Clock
	// initial holds every counter of a cluster at 0. A cluster's map in counts has only the counters that have risen.
	initial map[counter]float64

	mu     sync.Mutex
	counts map[*Meter]map[counter]float64
}

// Queues maps the label of each queue that all clusters share to a function that returns the queue's length.
type Queues map[string]func() int

// Register adds a new collector to a registry, or returns nil if the registry is nil. If pool is empty, the collector
// takes the first free name among "default", "default-2" and so on.
func Register(registry prometheus.Registerer, pool string, queues Queues, clock *task.Clock) (*Collector, error) {
	if registry == nil {
		return nil, nil //nolint:nilnil // A nil Collector is valid.
	}
	name := cmp.Or(pool, "default")
	for n := 2; ; n++ {
		c := newCollector(name, queues, clock)
		err := registry.Register(c)
		_, taken := errors.AsType[prometheus.AlreadyRegisteredError](err)
		switch {
		case err == nil:
			return c, nil
		case !taken:
			return nil, fmt.Errorf("registering the metrics: %w", err)
		case pool != "":
			return nil, fmt.Errorf("a pool named %q has its metrics on this registry already: choose another Options.MetricsName", name)
		}
		name = "default-" + strconv.Itoa(n)
	}
}

func newCollector(name string, queues Queues, clock *task.Clock) *Collector {
	pool := prometheus.Labels{"pool": name}
	perCluster := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("etcdpool_"+name, help, append([]string{"cluster_namespace", "cluster_name"}, labels...), pool)
	}
	duration := func(name, help string) *prometheus.HistogramVec {
		histograms := prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "etcdpool_" + name, Help: help, ConstLabels: pool,
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
		}, []string{"target"})
		for _, target := range targets {
			histograms.WithLabelValues(string(target)) // This creates the series before its first observation.
		}
		return histograms
	}
	c := &Collector{
		queues:       queues,
		clock:        clock,
		counts:       map[*Meter]map[counter]float64{},
		state:        perCluster("connection_state", "1, for the state that a connection is in.", "target", "node", "state"),
		breaker:      perCluster("breaker_open", "1 while a connection's breaker refuses calls, and otherwise 0.", "target", "node"),
		dials:        perCluster("dials_total", "Attempts to make a connection.", "target", "result"),
		failures:     perCluster("failures_total", "Dials and calls that could not reach their server.", "target", "reason"),
		refreshes:    perCluster("credential_refreshes_total", "Times that a cluster's credentials were read.", "trigger"),
		expiry:       perCluster("credential_expiry_timestamp_seconds", "When a credential in use expires, as Unix time.", "credential"),
		queuedCalls:  perCluster("queued_calls", "API requests that wait for the cluster's rate limit."),
		shed:         perCluster("shed_calls_total", "API calls that were not sent, because the rate limit would have admitted them too late."),
		queuedJobs:   prometheus.NewDesc("etcdpool_queued_jobs", "Dials and reads that wait for a limit of the whole pool.", []string{"limit"}, pool),
		lost:         prometheus.NewDesc("etcdpool_process_lost_seconds_total", "Time that this process has lost, stopped or waiting for a CPU.", nil, pool),
		dialDuration: duration("dial_duration_seconds", "How long an attempt to make a connection took."),
		callDuration: duration("call_duration_seconds", "How long a server took to answer a call."),
	}
	c.initial = c.zeros()
	return c
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{c.state, c.breaker, c.dials, c.failures, c.refreshes, c.expiry, c.queuedCalls, c.shed, c.queuedJobs, c.lost} {
		descs <- desc
	}
	c.dialDuration.Describe(descs)
	c.callDuration.Describe(descs)
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(series chan<- prometheus.Metric) {
	c.dialDuration.Collect(series)
	c.callDuration.Collect(series)
	series <- prometheus.MustNewConstMetric(c.lost, prometheus.CounterValue, c.clock.Lost().Seconds())
	for limit, length := range c.queues {
		series <- prometheus.MustNewConstMetric(c.queuedJobs, prometheus.GaugeValue, float64(length()), limit)
	}
	c.mu.Lock()
	all := maps.Clone(c.counts)
	c.mu.Unlock()
	for m, counts := range all {
		c.collectCluster(series, m, counts)
	}
}

func (c *Collector) collectCluster(series chan<- prometheus.Metric, m *Meter, counts map[counter]float64) {
	emit := func(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
		// NewConstMetric fails if a label, such as the cluster's name, is not valid UTF-8. Skip that series, so that
		// the rest of the scrape still works.
		if metric, err := prometheus.NewConstMetric(desc, kind, value, append([]string{m.key.Namespace, m.key.Name}, labels...)...); err == nil {
			series <- metric
		}
	}
	link := func(target remoteerr.Target, l state.LinkView) {
		emit(c.state, prometheus.GaugeValue, 1, string(target), l.Scope.Node, string(l.State))
		open := 0.0
		if l.BreakerOpen {
			open = 1
		}
		emit(c.breaker, prometheus.GaugeValue, open, string(target), l.Scope.Node)
	}

	view := m.source.Status()
	if view.UsesAPI {
		link(remoteerr.APIServer, view.API)
	} else if len(view.Members) == 0 {
		link(remoteerr.Etcd, view.Overall())
	}
	for _, member := range view.Members {
		link(remoteerr.Etcd, member)
	}
	for _, expiry := range view.Expiries() {
		emit(c.expiry, prometheus.GaugeValue, float64(expiry.NotAfter.Unix()), expiry.Credential)
	}
	emit(c.queuedCalls, prometheus.GaugeValue, float64(m.source.Queued()))
	all := maps.Clone(c.initial)
	maps.Copy(all, counts)
	for counter, n := range all {
		emit(counter.desc, prometheus.CounterValue, n, counter.labels()...)
	}
}

var targets = []remoteerr.Target{remoteerr.APIServer, remoteerr.Etcd}

// The results of a dial.
const succeeded, failed = "success", "failure"

// Source is a cluster, as a scrape sees it.
type Source interface {
	Status() state.View
	// Queued returns how many requests wait for the rate limit.
	Queued() int
}

// Meter measures one cluster. A nil Meter measures nothing.
type Meter struct {
	collector           *Collector
	key                 types.NamespacedName
	source              Source
	apiCalls, etcdCalls prometheus.Observer
}

// counter is one series of a cluster. Its target and its label may be empty.
type counter struct {
	desc   *prometheus.Desc
	target remoteerr.Target
	label  string
}

func (c counter) labels() []string {
	return slices.DeleteFunc([]string{string(c.target), c.label}, func(value string) bool { return value == "" })
}

// zeros returns all the counters of a new cluster, at 0. They are exported from the start, because Prometheus' rate and
// increase would miss the first count of a series that first appears with the value 1.
func (c *Collector) zeros() map[counter]float64 {
	zeros := map[counter]float64{{desc: c.shed}: 0}
	for _, trigger := range []state.Trigger{state.ByFirstUse, state.BySecret, state.ByRequest, state.ByFailure, state.BySchedule} {
		zeros[counter{desc: c.refreshes, label: string(trigger)}] = 0
	}
	for _, target := range targets {
		for _, result := range []string{succeeded, failed} {
			zeros[counter{desc: c.dials, target: target, label: result}] = 0
		}
		for _, reason := range []remoteerr.Reason{
			remoteerr.CredentialsMissing, remoteerr.CredentialsInvalid, remoteerr.Unauthorized, remoteerr.Untrusted,
			remoteerr.Refused, remoteerr.Unreachable, remoteerr.Timeout, remoteerr.StorageUnavailable,
			remoteerr.TunnelFailed, remoteerr.TooLarge, remoteerr.NotReady, remoteerr.NotManaged, remoteerr.Closed,
		} {
			zeros[counter{desc: c.failures, target: target, label: string(reason)}] = 0
		}
	}
	return zeros
}

// Add begins a cluster's series.
func (c *Collector) Add(key types.NamespacedName, source Source) *Meter {
	if c == nil {
		return nil
	}
	m := &Meter{
		collector: c, key: key, source: source,
		apiCalls: c.callDuration.WithLabelValues(string(remoteerr.APIServer)), etcdCalls: c.callDuration.WithLabelValues(string(remoteerr.Etcd)),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counts[m] = map[counter]float64{}
	return m
}

// Remove ends the cluster's series.
func (m *Meter) Remove() {
	if m == nil {
		return
	}
	m.collector.mu.Lock()
	defer m.collector.mu.Unlock()
	delete(m.collector.counts, m)
}

// count adds 1 to a counter. It replaces the cluster's map with a copy, so that a scrape can read a map with no lock.
func (m *Meter) count(series counter) {
	c := m.collector
	c.mu.Lock()
	defer c.mu.Unlock()
	if counts := maps.Clone(c.counts[m]); counts != nil {
		counts[series]++
		c.counts[m] = counts
	}
}

// Dialled counts a dial. err is nil if it has worked.
func (m *Meter) Dialled(target remoteerr.Target, took time.Duration, err error) {
	if m == nil {
		return
	}
	m.collector.dialDuration.WithLabelValues(string(target)).Observe(took.Seconds())
	result := succeeded
	if err != nil {
		result = failed
		m.Failed(target, rules.Scope{Target: target}.Wrap(err))
	}
	m.count(counter{desc: m.collector.dials, target: target, label: result})
}

// Answered times a call that has had an answer.
func (m *Meter) Answered(target remoteerr.Target, began time.Time) {
	switch {
	case m == nil:
	case target == remoteerr.Etcd:
		m.etcdCalls.Observe(time.Since(began).Seconds())
	default:
		m.apiCalls.Observe(time.Since(began).Seconds())
	}
}

// Failed counts a dial or a call that could not reach its server.
func (m *Meter) Failed(target remoteerr.Target, failure *rules.Error) {
	if m != nil {
		m.count(counter{desc: m.collector.failures, target: target, label: string(failure.Reason)})
	}
}

// Shed counts a call that was refused for overload.
func (m *Meter) Shed() {
	if m != nil {
		m.count(counter{desc: m.collector.shed})
	}
}

// Refreshed counts a read of the credentials.
func (m *Meter) Refreshed(trigger state.Trigger) {
	if m != nil {
		m.count(counter{desc: m.collector.refreshes, label: string(trigger)})
	}
}
