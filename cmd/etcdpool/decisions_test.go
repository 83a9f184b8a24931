package main

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func TestALostQuorumIsToldFromOneThatCannotBeSeen(t *testing.T) {
	t.Parallel()
	kinds := map[rune]etcdadmin.Member{
		'x': {Health: etcdadmin.Unhealthy},                 // refuses
		'?': {Health: etcdadmin.Unknown},                   // out of reach
		'0': {Health: etcdadmin.Unhealthy, Answered: true}, // has no leader
		'1': {Health: etcdadmin.Unknown, Answered: true},   // has one that too few confirm
		'l': {Health: etcdadmin.Unhealthy, Learner: true},
	}
	for members, want := range map[string][2]string{
		"xx0":  {"etcd has lost its quorum. Down: a, b. Answering: c.", "Save a snapshot"},
		"x?0l": {"etcd has lost its quorum. Down: a. Out of reach: b. Answering: c.", "Save a snapshot"},
		"000":  {"etcd has lost its quorum. Answering: a, b, c.", "peer port"},
		"??1":  {"etcd's quorum cannot be confirmed. Out of reach: a, b. Answering: c.", "may hold"},
	} {
		var report etcdadmin.Report
		for i, kind := range members {
			m := kinds[kind]
			m.Name = string(rune('a' + i))
			report.Members = append(report.Members, m)
		}
		if got, found := diagnose(report), judgeQuorum(report, console{}); got != want[0] || !strings.Contains(found.Actions.text(), want[1]) || found.code != exitUnhealthy {
			t.Errorf("%s: got %q and %+v, want %q", members, got, found, want)
		}
	}
}

func TestTheFiguresOfAStatus(t *testing.T) {
	t.Parallel()
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	s := summarise(standaloneKey, etcdadmin.Report{
		Quorum: true, Leader: 1,
		Members: []etcdadmin.Member{
			{ID: 1, Name: "a", Answered: true, Version: "3.6.5", DBSize: 1536 << 20, DBSizeInUse: 384 << 20, DBSizeQuota: 2 << 30, RaftIndex: 900, RaftAppliedIndex: 900},
			{ID: 2, Name: "b", Answered: true, Version: "3.5.21", DBSize: 1 << 20, DBSizeInUse: 1 << 20, RaftIndex: 700, RaftAppliedIndex: 650},
			{ID: 3, Name: "c"},
			{ID: 4, Name: "d", Node: "d", Answered: true, Version: "3.6.5", DBSizeQuota: -1, RaftIndex: 1e6},
		},
		Disagreements: []etcdadmin.Disagreement{{Kind: etcdadmin.ClusterIDMismatch, Node: "d"}},
	}, nil)
	s.NextExpiry = nextExpiry([]kubeconfig.Expiry{
		{Credential: "etcd-ca", NotAfter: now.AddDate(1, 0, 0)},
		{Credential: "etcd-client-certificate", NotAfter: now.Add(time.Hour)}, // minted
		{Credential: "api-token", NotAfter: now.Add(30 * time.Hour)},
	})
	var out bytes.Buffer
	printMembers(&out, s, now)
	printFleet(&out, []clusterSummary{s}, now)
	for _, want := range []string{
		"3.6.5 1.5 GiB 75% of 2.0 GiB 384.0 MiB 75% 0 0 ms",
		"3.5.21 1.0 MiB unknown 1.0 MiB 0% 250 0 ms",
		"3 voter Unknown - - - - - - - -",
		"3.6.5 0 KiB none 0 KiB - - 0 ms",
		"the api-token, at 2030-01-02T06:00:00Z (in 30 hours)",
		"0/4 a 75% of 2.0 GiB in 30 hours",
	} {
		if !strings.Contains(strings.Join(strings.Fields(out.String()), " "), want) {
			t.Errorf("want %q in:\n%s", want, &out)
		}
	}
}

func TestVersionsAndServingCertificates(t *testing.T) {
	t.Parallel()
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	s := summarise(standaloneKey, etcdadmin.Report{
		Revision: 7, ClusterVersion: "3.5", DowngradeTo: "3.5",
		Members: []etcdadmin.Member{
			{Name: "a", Revision: 6, StorageVersion: "3.5.0", CertificateIssuer: "CN=\x1bca", CertificateExpiry: now.AddDate(1, 0, 0)},
			{Name: "b", CertificateExpiry: now.AddDate(0, 0, 3)},
			{Name: "c"},
		},
	}, nil)
	var out bytes.Buffer
	printMembers(&out, s, now)
	if err := encode(&out, "json", fleetSummary{[]clusterSummary{s}}); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"A downgrade to etcd 3.5 is under way.", "First serving certificate to expire: b's, at 2030-01-04T00:00:00Z (in 3 days).",
		`"revision": 7, "clusterVersion": "3.5", "downgradeTo": "3.5"`, `"revision": 6, "storageVersion": "3.5.0"`,
		`ca", "notAfter": "2031-01-01T00:00:00Z"`,
	} {
		if !strings.Contains(strings.Join(strings.Fields(out.String()), " "), want) {
			t.Errorf("want %q in:\n%s", want, &out)
		}
	}
	if strings.Contains(s.Members[0].Certificate.Issuer, "\x1b") || s.Members[2].Certificate != nil {
		t.Errorf("got %+v", s.Members)
	}
}

func TestWhatAWatchCountsAsAChange(t *testing.T) {
	t.Parallel()
	gist := func(edit func(*memberSummary)) string {
		m := memberSummary{Role: "learner", Version: "3.6.4", DBSize: 500, DBSizeQuota: 1000, Lag: new(uint64(0))}
		edit(&m)
		return fleetSummary{[]clusterSummary{{Members: []memberSummary{m}, NextExpiry: &expirySummary{}}}}.gist()
	}
	for name, tc := range map[string]struct {
		edit    func(*memberSummary)
		changed bool
	}{
		"a busy cluster": {func(m *memberSummary) { m.LatencySeconds, m.RaftIndex, m.Revision, m.DBSize, *m.Lag = 1, 9, 9, 501, 99 }, false},
		"a promotion":    {func(m *memberSummary) { m.Role = "voter" }, true},
		"an upgrade":     {func(m *memberSummary) { m.Version = "3.6.5" }, true},
		"a new format":   {func(m *memberSummary) { m.StorageVersion = "3.5.0" }, true},
		"a certificate":  {func(m *memberSummary) { m.Certificate = &certificateSummary{Issuer: "CN=new"} }, true},
		"an alarm":       {func(m *memberSummary) { m.Alarms = []string{"NOSPACE"} }, true},
		"growth":         {func(m *memberSummary) { m.DBSize = 510 }, true},
		"a lag":          {func(m *memberSummary) { *m.Lag = 100 }, true},
	} {
		if changed := gist(tc.edit) != gist(func(*memberSummary) {}); changed != tc.changed {
			t.Errorf("%s: changed is %v", name, changed)
		}
	}
}

func TestWrongArgumentsAreNamed(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.refuses(exitError, "completion zs", `"zs"`)
	sh.refuses(exitError, "doctor", "--standalone")
	sh.refuses(exitError, "snapshot --standalone", `"snapshot FILE"`)
	sh.run(exitHealthy, "completion", "powershell")
	sh.run(exitHealthy, "completion zsh", "#compdef etcdpool")
}

func TestVersion(t *testing.T) {
	t.Parallel()
	newShell(t).run(exitHealthy, "version", "etcdpool (devel), "+runtime.Version())
	const installed = "v0.0.0-20300101000000-0123456789ab"
	if got := version(&debug.BuildInfo{Main: debug.Module{Version: installed}}); got != installed {
		t.Errorf("got %s", got)
	}
}
