package etcdadmin_test

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// gauges returns the values of the series with a name that have all the labels, which are written name=value.
func gauges(registry *prometheus.Registry, name string, labels ...string) (values []float64) {
	for _, family := range testutil.Must(registry.Gather()) {
		for _, metric := range family.GetMetric() {
			var has []string
			for _, label := range metric.GetLabel() {
				has = append(has, label.GetName()+"="+label.GetValue())
			}
			lacks := func(label string) bool { return !slices.Contains(has, label) }
			if (name == "" || family.GetName() == "etcdpool_etcd_"+name) && !slices.ContainsFunc(labels, lacks) {
				values = append(values, metric.GetGauge().GetValue())
			}
		}
	}
	return values
}

func TestMetricsSayWhatTheLatestInspectionFound(t *testing.T) {
	t.Parallel()
	ctx, registry := t.Context(), prometheus.NewPedanticRegistry()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	testutil.NoError(t, e.MoveLeader(ctx, e.Member(0)))
	pool := direct(t, e.CA(), e.Members()...)
	etcdadmin.New(pool, etcdadmin.WithMetrics(registry), etcdadmin.WithMetrics(nil))
	admin := etcdadmin.New(pool, etcdadmin.WithMetrics(registry))
	want := func(values, name string, labels ...string) {
		t.Helper()
		if got := fmt.Sprint(gauges(registry, name, append(labels, "cluster_namespace=default", "cluster_name=c1")...)); got != "["+values+"]" {
			t.Errorf("%s%v: got %s, want [%s]", name, labels, got, values)
		}
	}
	want("", "")

	revision := testutil.Must(e.Admin().Put(ctx, "key", "")).Header.GetRevision()
	await(t, admin, allHealthy)
	r, status := await(t, admin, allHealthy), testutil.Must(e.Member(1).Admin().Status(ctx, e.Member(1).Admin().Endpoints()[0]))
	m := r.Members[1]
	if r.Revision != revision || m.Revision != revision || !strings.HasPrefix(status.Version, r.ClusterVersion+".") || r.DowngradeTo != "" ||
		m.CertificateIssuer != e.CA().Cert.Subject.String() || time.Until(m.CertificateExpiry) <= 0 {
		t.Errorf("got %+v", r)
	}
	r.Members[1].Health = etcdadmin.Unhealthy // The report is the caller's.
	want("1", "inspection_success")
	want("1", "quorum")
	want("0", "quorum_lost")
	want("1", "fault_tolerance")
	want("1 1 1", "member_health", "health=Healthy")
	want("0 0 0", "member_lag_entries")
	want("1", "member_info", "member=cp-1", "node=cp-1", "role=leader", "version="+status.Version, fmt.Sprintf("member_id=%x", e.Member(0).ID()))
	want("1 1", "member_info", "role=follower")
	want(fmt.Sprint(float64(m.DBSize)), "member_db_size_bytes", "member=cp-2")
	want(fmt.Sprint(float64(status.DbSizeQuota)), "member_db_quota_bytes", "member=cp-2")
	want(fmt.Sprint(float64(m.CertificateExpiry.Unix())), "member_certificate_expiry_timestamp_seconds", "member=cp-2")
	if first, second := gauges(registry, "inspection_age_seconds")[0], gauges(registry, "inspection_age_seconds")[0]; second <= first {
		t.Errorf("the age went from %v to %v", first, second)
	}

	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	_, _ = admin.Inspect(cancelled, key)
	want("1", "inspection_success")

	// The key is used again before a scrape has found it gone.
	pool.Forget(key)
	testutil.Must(pool.Etcd(ctx, key))
	want("", "quorum")

	e.Member(2).Stop()
	testutil.Must(pb.NewMaintenanceClient(e.Member(0).Admin().ActiveConnection()).Alarm(ctx,
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: e.Member(0).ID(), Alarm: pb.AlarmType_NOSPACE}))
	await(t, admin, "cp-1=Healthy cp-2=Healthy cp-3=Unhealthy quorum+0")
	want("0", "fault_tolerance")
	want("1", "alarm", "alarm=NOSPACE")
	want("0", "member_health", "member=cp-3", "health=Healthy")
	want("1", "member_health", "member=cp-3", "health=Unhealthy")
	want("", "member_db_size_bytes", "member=cp-3")

	testutil.NoError(t, admin.Remove(ctx, key, e.Member(2).ID()))
	await(t, admin, "cp-1=Healthy cp-2=Healthy quorum+0 NodeWithoutMember(cp-3)")
	want("", "", "member=cp-3")
	want("1", "disagreement", "kind=NodeWithoutMember")

	// The manual names every metric, and the alert rules none that does not exist.
	manual, alerts := string(testutil.Must(os.ReadFile("../docs/metrics.md"))), string(testutil.Must(os.ReadFile("../docs/alerts.yaml")))
	for _, family := range testutil.Must(registry.Gather()) {
		if name := strings.TrimPrefix(family.GetName(), "etcdpool_etcd_"); !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("%s is not in the manual", name)
		}
	}
	for _, match := range regexp.MustCompile(`etcdpool_etcd_(\w+)`).FindAllStringSubmatch(alerts, -1) {
		if len(gauges(registry, match[1])) == 0 {
			t.Errorf("%s does not exist", match[0])
		}
	}

	e.Member(1).Stop()
	await(t, admin, "cp-1=Unhealthy cp-2=Unhealthy NodeWithoutMember(cp-3)")
	want("0", "quorum")
	want("1", "quorum_lost")

	e.Member(0).Crash()
	if _, err := admin.Inspect(ctx, key); err == nil {
		t.Fatal("the inspection has worked")
	}
	want("0", "inspection_success")
	if all := gauges(registry, ""); len(all) != 2 {
		t.Errorf("a failed inspection has left %d series", len(all))
	}

	pool.Forget(key)
	want("", "")
}
