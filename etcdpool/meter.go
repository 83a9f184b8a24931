package etcdpool

import (
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// tally holds one run's counters.
type tally struct {
	mu     sync.Mutex
	counts map[counter]float64
}

type counter struct {
	desc   *prometheus.Desc
	labels [2]string
}

func (t *tally) add(c counter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[counter]float64{}
	}
	t.counts[c]++
}

func (t *tally) snapshot() map[counter]float64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.counts)
}

// meter measures the connections of one run to one target.
type meter struct {
	metrics      *metrics
	tally        *tally
	target       string
	dials, calls prometheus.Observer
}

// meter returns nil if the pool has no metrics.
func (r *run) meter(target remoteerr.Target) keeper.Meter {
	m := r.cluster.pool.metrics
	if m == nil {
		return nil
	}
	name := string(target)
	return &meter{m, &r.tally, name, m.dialDuration.WithLabelValues(name), m.callDuration.WithLabelValues(name)}
}

func (m *meter) Dialled(took time.Duration, failure *keeper.Error) {
	m.dials.Observe(took.Seconds())
	result := "success"
	if failure != nil {
		result = "failure"
		m.Failed(failure)
	}
	m.tally.add(counter{m.metrics.dials, [2]string{m.target, result}})
}

func (m *meter) Answered(took time.Duration) { m.calls.Observe(took.Seconds()) }

func (m *meter) Failed(failure *keeper.Error) {
	m.tally.add(counter{m.metrics.failures, [2]string{m.target, string(failure.Reason)}})
}

// trigger is why credentials are read.
type trigger string

const (
	byFirstUse trigger = "first-use"
	bySecret   trigger = "secret-changed"
	byRequest  trigger = "requested"
	byFailure  trigger = "failure"
	bySchedule trigger = "scheduled" // periodic, or a renewal
)

func (r *run) countRefresh(why trigger) {
	if m := r.cluster.pool.metrics; m != nil {
		r.tally.add(counter{m.refreshes, [2]string{string(why)}})
	}
}
