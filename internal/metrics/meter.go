package metrics

import (
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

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

// zeros returns the counters of a new cluster. Each exists from the start, since
// Prometheus does not see the rise from nothing to 1.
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
			remoteerr.TunnelFailed, remoteerr.NotReady, remoteerr.NotManaged, remoteerr.Closed,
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

// count replaces the cluster's map, so that a scrape can read one under no lock.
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
