package kcpadapter_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

type input = kcpadapter.ConditionInput

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func threeHealthy() input {
	in := input{Now: noon, Report: etcdadmin.Report{Leader: 1, Quorum: true, Linearizable: true}}
	for i, name := range []string{"a", "b", "c"} {
		in.Expected = append(in.Expected, kcpadapter.ExpectedMember{Name: name, Node: "cp-" + name})
		in.Report.Members = append(in.Report.Members, etcdadmin.Member{ID: uint64(i + 1), Name: "cp-" + name, Node: "cp-" + name, Health: etcdadmin.Healthy, Answered: true, Leader: 1})
	}
	return in
}

func unreached(target remoteerr.Target, reason remoteerr.Reason) error {
	return remoteerr.New(target, reason, errors.New("dial 127.0.0.1:2379 for 1.5s"))
}

// reasons lists the cluster's reason, and then the members' by name.
func reasons(c kcpadapter.Conditions) string {
	var names []string
	for name := range c.Members {
		names = append(names, name)
	}
	slices.Sort(names)
	all := c.Cluster.Reason + ":"
	for _, name := range names {
		all += " " + c.Members[name].Reason
	}
	return all
}

// stored returns what the next pass reads back from the API server.
func stored(t *testing.T, c kcpadapter.Conditions) (back kcpadapter.Conditions) {
	testutil.NoError(t, json.Unmarshal(testutil.Must(json.Marshal(c)), &back))
	return back
}

var volatile = regexp.MustCompile(`127\.0\.0\.1|localhost|:\d|\b[\d.]+m?s\b`)

func checkWellFormed(t *testing.T, c kcpadapter.Conditions) {
	t.Helper()
	check := func(c metav1.Condition, kind string) {
		status := map[string]metav1.ConditionStatus{
			"Healthy": "True", "NotHealthy": "False", "Deleting": "False",
			"HealthUnknown": "Unknown", "InspectionFailed": "Unknown", "ConnectionDown": "Unknown",
		}[c.Reason]
		if errs := validation.ValidateCondition(c, nil); len(errs) > 0 || c.Type != kind || c.Status != status ||
			volatile.MatchString(c.Message) || (c.Message == "") != (status == "True") {
			t.Errorf("ill-formed %s: %+v %v", kind, c, errs)
		}
	}
	check(c.Cluster, "EtcdClusterHealthy")
	for _, m := range c.Members {
		check(m, "EtcdMemberHealthy")
	}
}

func TestConditionsFollowTheReport(t *testing.T) {
	const (
		sick    = "NotHealthy: Healthy Healthy NotHealthy"
		unknown = "HealthUnknown: Healthy Healthy InspectionFailed"
		stray   = "NotHealthy: Healthy Healthy Healthy"
		failed  = "InspectionFailed: InspectionFailed InspectionFailed InspectionFailed"
	)
	type member = etcdadmin.Member
	silent := func(health etcdadmin.Health, cause error) func(*input, *member) {
		return func(_ *input, m *member) { m.Health, m.Cause, m.Answered = health, cause, false }
	}
	fail := func(err error) func(*input, *member) {
		return func(in *input, _ *member) { in.Report, in.Err = etcdadmin.Report{}, err }
	}
	refused := unreached(remoteerr.Etcd, remoteerr.Refused)
	for _, tc := range []struct {
		name       string
		change     func(in *input, last *member)
		want, says string
	}{
		{"healthy", func(*input, *member) {}, "Healthy: Healthy Healthy Healthy", ""},
		{"a learner", func(_ *input, m *member) { m.Learner = true }, sick, "learner"},
		{"an alarm", func(_ *input, m *member) { m.Alarms = []etcdadmin.AlarmType{"NOSPACE"} }, sick, "NOSPACE"},
		{"no leader", func(_ *input, m *member) { m.Health, m.Leader = etcdadmin.Unhealthy, 0 }, sick, "leader"},
		{"stopped", silent(etcdadmin.Unhealthy, refused), sick, "cp-c (Refused)"},
		{"a broken tunnel", silent(etcdadmin.Unknown, unreached(remoteerr.Etcd, remoteerr.TunnelFailed)), unknown, "cp-c (TunnelFailed)"},
		{"late", silent(etcdadmin.Unknown, wrapped(context.DeadlineExceeded)), unknown, "cp-c (Timeout)"},
		{"an odd cause", silent(etcdadmin.Unknown, errors.New("at 127.0.0.1:1")), unknown, "cp-c"},
		{"one behind a dead API server", silent(etcdadmin.Unknown, down(0)), "HealthUnknown: Healthy Healthy ConnectionDown", "API server"},
		{"its pod is gone", func(_ *input, m *member) { *m = member{ID: 3, Name: "cp-c"} }, unknown, "no route"},
		{"its pod is gone and its name differs", func(_ *input, m *member) { *m = member{ID: 3, Name: "cp-c-0a1b2c3d"} }, unknown, "no route"},
		{"its pod is gone and its name is no node's", func(_ *input, m *member) { *m = member{ID: 3, Name: "my_etcd"} }, unknown, "Could not tell"},
		{"members are discovered by their addresses", func(in *input, _ *member) {
			for i := range in.Report.Members {
				in.Report.Members[i].Node += ".db.svc:2379"
			}
		}, "Healthy: Healthy Healthy Healthy", ""},
		{"its address has passed to another machine", func(_ *input, m *member) { m.Name = "cp-d" }, unknown, "Could not tell"},
		{"stalled", func(_ *input, m *member) { m.Health = etcdadmin.Unhealthy }, sick, "stopped following"},
		{"a split", func(in *input, _ *member) {
			in.Report.Disagreements = []etcdadmin.Disagreement{{Kind: etcdadmin.ClusterSplit, Message: "split"}}
		}, stray, "split"},
		{"another etcd", func(in *input, _ *member) {
			in.Report.Disagreements = []etcdadmin.Disagreement{{Kind: etcdadmin.ClusterReplaced, Message: "restored"}}
		}, stray, "restored"},
		{"not listed", func(in *input, _ *member) { in.Report.Members = in.Report.Members[:2] }, sick, "no etcd member"},
		{"not on a list that may be old", func(in *input, _ *member) {
			in.Report.Members, in.Report.Linearizable = in.Report.Members[:2], false
		}, unknown, "Could not tell"},
		{"deleting", func(in *input, _ *member) { in.Expected[2].Deleting = true }, "NotHealthy: Healthy Healthy Deleting", "deleted"},
		{"provisioning", func(in *input, _ *member) {
			in.Expected = append(in.Expected, kcpadapter.ExpectedMember{Name: "d"})
		}, "Healthy: Healthy Healthy Healthy InspectionFailed", ""},
		{"unexpected", func(in *input, _ *member) { in.Expected = in.Expected[:2] }, "NotHealthy: Healthy Healthy", "3 (cp-c)"},
		{"never started", func(in *input, _ *member) { in.Report.Members = append(in.Report.Members, member{ID: 4}) }, stray, "never started"},
		{"an unruly name", func(in *input, _ *member) {
			in.Report.Members = append(in.Report.Members, member{ID: 4, Name: "a\n\x1b" + strings.Repeat("b", 1<<16)})
		}, stray, "4 (a ?bbb"},
		{"a namesake left behind", func(in *input, _ *member) {
			in.Report.Members = slices.Insert(in.Report.Members, 0, member{ID: 4, Name: "cp-c"})
		}, stray, "4 (cp-c)"},
		{"an alarm left behind", func(in *input, _ *member) { in.Report.Alarms = []etcdadmin.Alarm{{MemberID: 9, Type: "NOSPACE"}} }, stray, "NOSPACE"},
		{"lists differ", func(in *input, _ *member) {
			in.Report.Disagreements = []etcdadmin.Disagreement{{Kind: etcdadmin.MemberListMismatch, Message: "lists"}}
		}, stray, "lists"},
		{"nothing at all", func(in *input, _ *member) { *in = input{Now: noon} }, "HealthUnknown:", "No member"},
		{"its etcd lost", fail(unreached(remoteerr.APIServer, remoteerr.StorageUnavailable)), "ConnectionDown: ConnectionDown ConnectionDown ConnectionDown", "cannot reach its etcd"},
		{"API server down", fail(aggregate(down(0))), "ConnectionDown: ConnectionDown ConnectionDown ConnectionDown", "Refused"},
		{"etcd out of reach", fail(unreached(remoteerr.Etcd, remoteerr.Untrusted)), failed, "Untrusted"},
		{"not ready", fail(unreached(remoteerr.APIServer, remoteerr.NotReady)), failed, "provisioned"},
		{"another error", fail(errors.New("at 127.0.0.1:1")), failed, "inspect"},
		{"no list and one stopped", func(in *input, _ *member) {
			in.Err, in.Report = refused, etcdadmin.Report{Members: []member{{Node: "cp-c", Health: etcdadmin.Unhealthy, Cause: refused}}}
		}, "NotHealthy: InspectionFailed InspectionFailed NotHealthy", "cp-c"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			in := threeHealthy()
			tc.change(&in, &in.Report.Members[2])
			got, _ := kcpadapter.EtcdConditions(in)
			if reasons(got) != tc.want || !strings.Contains(got.Cluster.Message, tc.says) {
				t.Errorf("got %s (%q), want %s (%q)", reasons(got), got.Cluster.Message, tc.want, tc.says)
			}
			checkWellFormed(t, got)

			in.Previous, in.Now = stored(t, got), noon.Add(time.Hour)
			slices.Reverse(in.Expected)
			again, _ := kcpadapter.EtcdConditions(in)
			if diff := cmp.Diff(got, again); diff != "" {
				t.Errorf("an hour later:\n%s", diff)
			}
		})
	}
}

func TestConditionsStandForTheGracePeriod(t *testing.T) {
	const (
		m    = time.Minute
		well = "Healthy: Healthy Healthy Healthy"
		gone = "ConnectionDown: ConnectionDown ConnectionDown ConnectionDown"
		odd  = "InspectionFailed: InspectionFailed InspectionFailed InspectionFailed"
	)
	downSince := func(at time.Duration) etcdpool.Status {
		return etcdpool.Status{ConnectionStatus: etcdpool.ConnectionStatus{State: etcdpool.StateDown, Since: noon.Add(at)}}
	}
	tunnels := downSince(-60 * m)
	tunnels.Members = []etcdpool.MemberStatus{{}, {ConnectionStatus: etcdpool.ConnectionStatus{LastSuccess: noon.Add(-m)}}}
	answering := downSince(-2 * m)
	answering.Members = []etcdpool.MemberStatus{{ConnectionStatus: etcdpool.ConnectionStatus{State: etcdpool.StateDegraded, LastSuccess: noon}}}
	connected := etcdpool.Status{ConnectionStatus: etcdpool.ConnectionStatus{State: etcdpool.StateConnected, Since: noon}, Members: []etcdpool.MemberStatus{{}}}
	type step struct {
		at         time.Duration
		err, cause error
		connection etcdpool.Status
		want       string
		left       time.Duration
	}
	api := down(0)
	for _, tc := range []struct {
		name     string
		grace    time.Duration
		unstored bool
		undated  bool
		steps    []step
	}{
		{name: "through restarts", steps: []step{
			{err: api, connection: downSince(0), want: well, left: 5 * m},
			{at: 4 * m, err: api, connection: downSince(4 * m), want: well, left: m},
			{at: 5 * m, err: api, connection: downSince(5 * m), want: gone},
			{at: 6 * m, err: api, connection: downSince(6 * m), want: gone},
		}},
		{name: "afresh after a recovery", grace: m, steps: []step{
			{err: api, want: well, left: m}, {at: m, err: api, want: gone}, {at: 2 * m, want: well}, {at: 3 * m, err: api, want: well, left: m},
		}},
		{name: "from the last answer of a member", steps: []step{{err: api, connection: tunnels, want: well, left: 4 * m}}},
		{name: "from the API server's loss while members answer", steps: []step{{err: api, connection: answering, want: well, left: 3 * m}}},
		{name: "by the pool's clock if the start is not stored", unstored: true, steps: []step{
			{err: api, connection: downSince(0), want: well, left: 5 * m}, {at: 5 * m, err: api, connection: downSince(0), want: gone},
		}},
		{name: "no longer when a clock was ahead", steps: []step{{at: 60 * m, err: api, want: well, left: 5 * m}, {err: api, want: well, left: 5 * m}}},
		{name: "for a member behind a dead API server", steps: []step{
			{cause: api, want: well, left: 5 * m}, {at: 5 * m, cause: api, want: "HealthUnknown: Healthy Healthy ConnectionDown"},
		}},
		{name: "with all of etcd out of reach", steps: []step{
			{err: unreached(remoteerr.Etcd, remoteerr.Timeout), want: well, left: 5 * m}, {at: 5 * m, err: unreached(remoteerr.Etcd, remoteerr.Timeout), want: odd},
		}},
		{name: "when the operator stops", steps: []step{{err: context.Canceled, want: well, left: 5 * m}}},
		{name: "from the start of a pool that reaches no member", unstored: true, steps: []step{
			{err: api, connection: connected, want: well, left: 5 * m}, {at: 5 * m, err: api, connection: connected, want: gone},
		}},
		{name: "not with no date", unstored: true, undated: true, steps: []step{{err: api, want: gone}, {at: 24 * 60 * m, err: api, want: gone}}},
		{name: "not with a negative grace", grace: -1, steps: []step{{err: api, want: gone}}},
		{name: "not for other errors", steps: []step{{err: errors.New("forbidden"), want: odd}}},
		{name: "not for one broken tunnel", steps: []step{{cause: unreached(remoteerr.Etcd, remoteerr.TunnelFailed), want: "HealthUnknown: Healthy Healthy InspectionFailed"}}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			first := threeHealthy()
			first.Now = noon.AddDate(0, -1, 0)
			last, _ := kcpadapter.EtcdConditions(first)
			for _, s := range tc.steps {
				in := threeHealthy()
				in.Now, in.Grace, in.Connection, in.Previous = noon.Add(s.at), tc.grace, s.connection, stored(t, last)
				if s.connection.State == "" && !tc.undated {
					in.Connection = downSince(s.at)
				}
				if tc.unstored {
					in.Previous.DownSince = nil
				}
				if s.cause != nil {
					in.Report.Members[2] = etcdadmin.Member{ID: 3, Name: "cp-c", Node: "cp-c", Cause: s.cause}
				}
				if s.err != nil {
					in.Report, in.Err = etcdadmin.Report{}, s.err
				}
				got, left := kcpadapter.EtcdConditions(in)
				if reasons(got) != s.want || left != s.left {
					t.Errorf("at %s: got %s for %s, want %s for %s", s.at, reasons(got), left, s.want, s.left)
				}
				changed := in.Now
				if got.Cluster.Status == last.Cluster.Status {
					changed = last.Cluster.LastTransitionTime.Time
				}
				if !got.Cluster.LastTransitionTime.Time.Equal(changed) {
					t.Errorf("at %s: the last transition is %s, want %s", s.at, got.Cluster.LastTransitionTime, changed)
				}
				last = got
			}
		})
	}
}

func TestUnderOverloadTheConditionsStandOnlyForTheGracePeriod(t *testing.T) {
	in := threeHealthy()
	healthy, _ := kcpadapter.EtcdConditions(in)
	in.Report, in.Previous = etcdadmin.Report{}, healthy
	in.Err = wrapped(aggregate(&remoteerr.OverloadError{RetryAfter: time.Second, Err: context.DeadlineExceeded}))
	in.Connection.Since = noon.Add(-time.Hour) // The connection is sound, so its age dates nothing.

	for _, elapsed := range []time.Duration{0, 4 * time.Minute} {
		in.Now = noon.Add(time.Hour + elapsed)
		got, graceLeft := kcpadapter.EtcdConditions(in)
		if got.Cluster != healthy.Cluster || !reflect.DeepEqual(got.Members, healthy.Members) || graceLeft != 5*time.Minute-elapsed {
			t.Errorf("after %v: got %+v, and %v of grace", elapsed, got, graceLeft)
		}
		in.Previous = got
	}
	in.Now = noon.Add(time.Hour + 5*time.Minute)
	got, _ := kcpadapter.EtcdConditions(in)
	for _, c := range append(slices.Collect(maps.Values(got.Members)), got.Cluster) {
		if c.Reason != kcpadapter.ReasonInspectionFailed || strings.Contains(c.Message, "reach") {
			t.Errorf("after the grace period: got %+v", c)
		}
	}
}

func TestConditionsCarryTheGenerationThatTheyWereFoundAt(t *testing.T) {
	in := threeHealthy()
	in.Generation, in.Expected[0].Generation = 7, 3
	in.Previous, _ = kcpadapter.EtcdConditions(in)
	in.Generation, in.Expected[0].Generation, in.Report, in.Err = 8, 4, etcdadmin.Report{}, down(0)
	in.Connection.Since = noon
	got, _ := kcpadapter.EtcdConditions(in)
	if cluster, member := got.Cluster.ObservedGeneration, got.Members["a"].ObservedGeneration; cluster != 7 || member != 3 {
		t.Errorf("generations %d and %d, want 7 and 3", cluster, member)
	}
}

func TestConditionsAreStableInRealOutages(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name    string
		members int
		cause   func(*testutil.Cluster)
		want    string
	}{
		{"a stopped member", 3, func(c *testutil.Cluster) { c.Node(2).Member.Stop() }, "NotHealthy: Healthy Healthy NotHealthy"},
		{"the only member stopped", 1, func(c *testutil.Cluster) { c.Node(0).Member.Stop() }, "NotHealthy: NotHealthy"},
		{"a dead kubelet", 3, func(c *testutil.Cluster) { c.Node(2).Kubelet.Stop() }, "HealthUnknown: Healthy Healthy InspectionFailed"},
		{"a dead API server", 1, func(c *testutil.Cluster) { c.Relay().Refuse(); c.Relay().Cut() }, "ConnectionDown: ConnectionDown"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: tc.members}})
			pool := testutil.Must(etcdpool.New(etcdpool.Options{
				Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)},
				Profile:     etcdpool.Profile{Route: etcdpool.PortForward{Selector: c.Selector()}},
			}))
			t.Cleanup(pool.Close)
			admin := etcdadmin.New(pool, etcdadmin.WithGrace(10*time.Second))
			in := input{Grace: -1}
			for _, n := range c.Nodes() {
				in.Expected = append(in.Expected, kcpadapter.ExpectedMember{Name: n.Name, Node: n.Name})
			}
			pass := func() string {
				in.Report, in.Err = admin.Inspect(t.Context(), c.Key)
				in.Connection = pool.Status(c.Key)
				got, _ := kcpadapter.EtcdConditions(in)
				checkWellFormed(t, got)
				in.Previous = stored(t, got)
				return reasons(got)
			}
			testutil.EventuallyEqual(t, "all is well", pass, "Healthy:"+strings.Repeat(" Healthy", tc.members))
			testutil.NoError(t, c.Etcd.MoveLeader(t.Context(), c.Node(0).Member))

			// Each failed dial is a new error, from a new port.
			failures := func() int {
				status := pool.Status(c.Key)
				n := status.Failures
				for _, m := range status.Members {
					n = max(n, m.Failures)
				}
				return n
			}
			tc.cause(c)
			testutil.Eventually(t, "the outage shows", func() error {
				if n, got := failures(), pass(); n < 2 || got != tc.want {
					return fmt.Errorf("%s after %d failures", got, n)
				}
				return nil
			})
			settled, before := in.Previous, failures()
			testutil.EventuallyEqual(t, "two more dials have failed", func() bool {
				pass()
				if diff := cmp.Diff(settled, in.Previous); diff != "" {
					t.Fatalf("the conditions changed:\n%s", diff)
				}
				return failures() >= before+2
			}, true)
		})
	}
}
