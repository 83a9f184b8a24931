package metrics

import (
	"maps"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Source is a cluster, as a scrape sees it.
type Source interface{ Status() state.View }

// Meter measures one cluster. A nil Meter measures nothing.
type Meter struct {
	collector           *Collector
	key                 types.NamespacedName
	source              Source
	apiCalls, etcdCalls prometheus.Observer
}

// counter is one series of a cluster. It has no target if it is about both.
type counter struct {
	desc   *prometheus.Desc
	target remoteerr.Target
	label  string
}

func (c counter) labels() []string {
	if c.target == "" {
		return []string{c.label}
	}
	return []string{string(c.target), c.label}
}

// Add begins a cluster's series.
func (c *Collector) Add(key types.NamespacedName, source Source) *Meter {
	if c == nil {
		return nil
	}
	m := &Meter{collector: c, key: key, source: source}
	for target, calls := range map[remoteerr.Target]*prometheus.Observer{remoteerr.APIServer: &m.apiCalls, remoteerr.Etcd: &m.etcdCalls} {
		*calls = c.callDuration.WithLabelValues(string(target))
		c.dialDuration.WithLabelValues(string(target)) // The series exists before the first dial.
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
	result := "success"
	if err != nil {
		result = "failure"
		m.Failed(target, state.Scope{Target: target}.Wrap(err))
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
func (m *Meter) Failed(target remoteerr.Target, failure *state.Error) {
	if m != nil {
		m.count(counter{desc: m.collector.failures, target: target, label: string(failure.Reason)})
	}
}

// Refreshed counts a read of the credentials.
func (m *Meter) Refreshed(trigger state.Trigger) {
	if m != nil {
		m.count(counter{desc: m.collector.refreshes, label: string(trigger)})
	}
}
