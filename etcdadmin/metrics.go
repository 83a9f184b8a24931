package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// WithMetrics exports what the latest inspection of each cluster has found, as docs/metrics.md lists. A scrape does no
// I/O, so call [Admin.Inspect] as often as the metrics should change. After a failed inspection, only the failure and
// its age are exported. A cluster's series end when the pool no longer holds it.
//
// Admins on one registerer share their series, so give each pool its own with [prometheus.WrapRegistererWith] if their
// keys may be the same. [New] panics if the registerer refuses the metrics. With nil there are none.
func WithMetrics(registerer prometheus.Registerer) Option {
	return func(a *Admin) {
		if registerer == nil {
			return
		}
		a.metrics = newCollector()
		err := registerer.Register(a.metrics)
		if taken, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
			if a.metrics, ok = taken.ExistingCollector.(*collector); ok {
				return
			}
		}
		if err != nil {
			panic(fmt.Errorf("etcdadmin: registering the metrics: %w", err))
		}
	}
}

// collector keeps each cluster's latest inspection, and makes the series from it at each scrape.
type collector struct {
	descs []*prometheus.Desc

	success, age, quorum, quorumLost, tolerance, alarm, disagreement *prometheus.Desc
	health, info, lag, size, sizeInUse, quota, certificate           *prometheus.Desc

	mu     sync.Mutex
	latest map[types.NamespacedName]*inspection
	swept  time.Time
}

// inspection is the outcome of one.
type inspection struct {
	pool         Pool
	began, ended time.Time
	succeeded    bool
	// report is nil if the inspection has failed, or no longer holds.
	report *Report
	// hadMembers is set if the pool's status had members then.
	hadMembers bool
}

// isOutlived reports whether the pool's hold on every member has changed since the inspection, as when the cluster was
// forgotten and taken up again, or all its members were lost.
func (i *inspection) isOutlived(now etcdpool.Status) bool {
	return i.hadMembers && !slices.ContainsFunc(now.Members, func(m etcdpool.MemberStatus) bool { return !m.Since.After(i.ended) })
}

func newCollector() *collector {
	c := &collector{latest: map[types.NamespacedName]*inspection{}}
	ofCluster := func(name, help string, labels ...string) *prometheus.Desc {
		desc := prometheus.NewDesc("etcdpool_etcd_"+name, help, append([]string{"cluster_namespace", "cluster_name"}, labels...), nil)
		c.descs = append(c.descs, desc)
		return desc
	}
	ofMember := func(name, help string, labels ...string) *prometheus.Desc {
		return ofCluster("member_"+name, help, append([]string{"member_id", "member"}, labels...)...)
	}
	c.success = ofCluster("inspection_success", "1 if the latest inspection gave a report, and otherwise 0.")
	c.age = ofCluster("inspection_age_seconds", "Time since the latest inspection began.")
	c.quorum = ofCluster("quorum", "1 if a voter has served a linearizable read, and otherwise 0.")
	c.quorumLost = ofCluster("quorum_lost", "1 if there is known to be no quorum, and otherwise 0.")
	c.tolerance = ofCluster("fault_tolerance", "How many healthy voters can fail with the rest still a majority.")
	c.alarm = ofCluster("alarm", "1, for each active alarm.", "member_id", "alarm")
	c.disagreement = ofCluster("disagreement", "1, for each kind of thing that does not add up.", "kind")
	c.health = ofMember("health", "1 for the health that the member has, and 0 for the others.", "health")
	c.info = ofMember("info", "1, with the member's node, role and version.", "node", "role", "version")
	c.lag = ofMember("lag_entries", "Committed log entries that the member has yet to apply.")
	c.size = ofMember("db_size_bytes", "The size of the database file, which counts against the quota.")
	c.sizeInUse = ofMember("db_size_in_use_bytes", "What a defragmentation would leave of the database file.")
	c.quota = ofMember("db_quota_bytes", "The size at which etcd refuses writes. etcd reports it from 3.6 on.")
	c.certificate = ofMember("certificate_expiry_timestamp_seconds", "When the member's serving certificate expires, as Unix time.")
	return c
}

// record keeps the outcome of an inspection, unless one that began later has ended already. c may be nil.
func (c *collector) record(pool Pool, key types.NamespacedName, began time.Time, r Report, err error) {
	if c == nil || errors.Is(err, context.Canceled) { // A caller who has left has found nothing out.
		return
	}
	outcome := &inspection{pool: pool, began: began, ended: time.Now(), succeeded: err == nil}
	if err == nil {
		// The caller owns the report's slices.
		r.Members, r.Alarms, r.Disagreements = slices.Clone(r.Members), slices.Clone(r.Alarms), slices.Clone(r.Disagreements)
		outcome.report, outcome.hadMembers = &r, len(pool.Status(key).Members) > 0
	}
	c.mu.Lock()
	switch before := c.latest[key]; {
	case before != nil && before.began.After(began):
	case err != nil && remoteerr.Classify(err) == remoteerr.NotManaged:
		delete(c.latest, key)
	default:
		c.latest[key] = outcome
	}
	unscraped := time.Since(c.swept) > time.Hour
	c.mu.Unlock()
	if unscraped {
		c.sweep()
	}
}

// sweep drops the clusters that their pools no longer hold, and returns the others. It leaves out a report that no
// longer holds.
func (c *collector) sweep() map[types.NamespacedName]*inspection {
	c.mu.Lock()
	all := maps.Clone(c.latest)
	c.swept = time.Now()
	c.mu.Unlock()
	for key, i := range all {
		if now := i.pool.Status(key); now.State != etcdpool.StateIdle {
			if i.isOutlived(now) {
				all[key] = &inspection{began: i.began, succeeded: i.succeeded}
			}
			continue
		}
		delete(all, key)
		c.mu.Lock()
		if c.latest[key] == i {
			delete(c.latest, key)
		}
		c.mu.Unlock()
	}
	return all
}

// Describe implements prometheus.Collector.
func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *collector) Collect(out chan<- prometheus.Metric) {
	for key, i := range c.sweep() {
		s := series{out: out, labels: []string{key.Namespace, key.Name}, sent: map[seriesID]bool{}}
		s.add(c.success, oneIf(i.succeeded))
		s.add(c.age, time.Since(i.began).Seconds())
		if i.report != nil {
			c.collectReport(s, *i.report)
		}
	}
}

func (c *collector) collectReport(s series, r Report) {
	s.add(c.quorum, oneIf(r.Quorum))
	s.add(c.quorumLost, oneIf(r.QuorumIsLost()))
	s.add(c.tolerance, float64(r.FaultTolerance))
	for _, alarm := range r.Alarms {
		s.add(c.alarm, 1, strconv.FormatUint(alarm.MemberID, 16), printable.Name(string(alarm.Type)))
	}
	for _, d := range r.Disagreements {
		s.add(c.disagreement, 1, string(d.Kind))
	}
	var committed uint64
	for _, m := range r.filter(func(m Member) bool { return m.Health == Healthy }) {
		committed = max(committed, m.RaftIndex)
	}
	for _, m := range r.Members {
		of := s
		of.labels = slices.Concat(s.labels, []string{strconv.FormatUint(m.ID, 16), printable.Name(m.Name)})
		for _, health := range []Health{Healthy, Unhealthy, Unknown} {
			of.add(c.health, oneIf(m.Health == health), health.String())
		}
		of.add(c.info, 1, printable.Name(m.Node), r.roleOf(m), printable.Name(m.Version))
		if m.Answered {
			of.add(c.size, float64(m.DBSize))
			of.add(c.sizeInUse, float64(m.DBSizeInUse))
		}
		if m.Answered && committed > 0 { // With no healthy member, nothing shows how far the log goes.
			of.add(c.lag, float64(committed-min(committed, m.RaftAppliedIndex)))
		}
		if m.DBSizeQuota > 0 {
			of.add(c.quota, float64(m.DBSizeQuota))
		}
		if !m.CertificateExpiry.IsZero() {
			of.add(c.certificate, float64(m.CertificateExpiry.Unix()))
		}
	}
}

func (r Report) roleOf(m Member) string {
	switch {
	case m.Learner:
		return "learner"
	case m.ID == r.Leader:
		return "leader"
	default:
		return "follower"
	}
}

// series sends gauges that begin with the same labels.
type series struct {
	out    chan<- prometheus.Metric
	labels []string
	sent   map[seriesID]bool
}

type seriesID struct {
	desc   *prometheus.Desc
	labels string
}

// add leaves out a series that is repeated, or whose labels are not UTF-8. Either would fail the whole scrape.
func (s series) add(desc *prometheus.Desc, value float64, labels ...string) {
	labels = slices.Concat(s.labels, labels)
	id := seriesID{desc: desc, labels: fmt.Sprintf("%q", labels)}
	if metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, labels...); err == nil && !s.sent[id] {
		s.sent[id] = true
		s.out <- metric
	}
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
