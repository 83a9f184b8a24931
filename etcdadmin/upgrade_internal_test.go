package etcdadmin

import (
	"strings"
	"testing"
)

// running returns a report with a member for each word: its version and, after a slash, its storage's. The word
// "down" is a member that does not answer, and a "?" at the end marks one that answers and is not Healthy.
func running(members, downgradeTo string) Report {
	r := Report{Quorum: true, Linearizable: true, DowngradeTo: downgradeTo}
	for i, word := range strings.Fields(members) {
		m := Member{ID: uint64(i + 1), Health: Unhealthy}
		if word != "down" {
			word, unknown := strings.CutSuffix(word, "?")
			m.Answered, m.Health = true, map[bool]Health{false: Healthy, true: Unknown}[unknown]
			m.Version, m.StorageVersion, _ = strings.Cut(word, "/")
		}
		r.Members = append(r.Members, m)
	}
	r.ClusterVersion = clusterVersionOf(r.Members, downgradeTo)
	return r
}

func TestWithWhichVersionTheFirstMemberMayComeBack(t *testing.T) {
	for _, tc := range []struct {
		members, downgradeTo, to string
		allowed                  bool
		reason                   string
	}{
		{"3.5.21 3.5.21 down", "", "3.5.37", true, "stays"},
		{"3.6.5/3.6.0", "", "v3.6.4-0", true, "stays"},
		{"3.5.32 3.5.37 3.5.37", "", "3.6.5", true, "ready"},
		{"3.5.37 3.6.5/3.5.0 3.6.5", "", "3.6.5", true, "ready"},
		{"3.5.37 3.5.37 3.5.31", "", "3.6.5", false, "3.5.32 or later"},
		{"3.6.11/3.6.0 3.6.14/3.6.0", "", "3.7.0", true, "ready"},
		{"3.6.11/3.6.0 3.6.10/3.6.0", "", "3.7.0", false, "3.6.11 or later"},
		{"3.4.16 3.4.16", "", "3.5.21", true, "unless authentication is on"},
		{"3.5.37 3.5.37 down", "", "3.6.5", false, "Unhealthy"},
		{"3.5.37 3.5.37 3.5.37?", "", "3.6.5", false, "Unknown"},
		{"3.5.37 3.5.37", "", "3.7.0", false, "one minor version"},
		{"3.6.14/3.5.0 3.5.37", "", "3.7.0", false, "every member to 3.6"},
		{"3.6.14/3.6.0 3.6.14/3.5.0", "", "3.7.0", false, "convert"},
		{"3.5.37 3.6.14/3.5.0", "3.5", "3.6.14", false, "finish or cancel"},

		{"3.6.5/3.5.0 3.5.37 down", "", "3.5.37", true, "may go back"},
		{"3.6.5/3.5.0 3.6.5/3.5.0 down", "", "3.5.37", false, "not known"},
		{"3.6.5/3.5.0 3.6.5/3.5.0", "", "3.5.37", false, "enable"},
		{"3.6.5/3.6.0 3.6.5/3.6.0 down", "", "3.5.37", false, "enable"},
		{"3.6.5/3.5.0 3.6.5/3.6.0", "3.5", "3.5.37", false, "convert"},
		{"3.6.5/3.5.0 3.6.5/3.5.0", "3.5", "3.5.37", true, "downgrade"},
		{"3.6.5/3.5.0 3.6.5/3.5.0 down", "3.5", "3.5.37", false, "Unhealthy"},
		{"3.6.5/3.5.0", "3.5", "3.4.16", false, "one minor version"},
		{"3.5.21 3.4.16", "", "3.4.16", true, "may go back"},
		{"3.5.21 3.5.21", "", "3.4.16", false, "guide"},

		{"down 3.5.37 3.5.37", "", "3.5.21", true, "already"},
		{"down 3.5.37 3.6.5/3.5.0", "", "3.6.5", true, "already"},
		{"down 3.6.5/3.5.0 3.6.5/3.5.0", "", "3.5.37", false, "as it was"},
		{"down 3.6.5/3.6.0 3.6.5/3.6.0", "", "3.5.37", false, "as it was"},
		{"down 3.6.5/3.5.0 3.6.5/3.6.0", "3.5", "3.5.37", false, "convert"},
		{"down 3.5.37 3.5.37", "", "3.6.5", false, "as it was"},
		{"down down down", "", "3.0.0", false, "as it was"},

		{"3.6.5", "", "latest", false, "not a version"},
		{"3.6.5", "", "4.0.0", false, "not a version"},
		{"", "", "3.6.5", false, "not listed"},
	} {
		if got := running(tc.members, tc.downgradeTo).MayUpgrade(1, tc.to); got.Allowed != tc.allowed || !strings.Contains(got.Reason, tc.reason) {
			t.Errorf("%s, downgrading to %q: for %s got %+v", tc.members, tc.downgradeTo, tc.to, got)
		}
	}
	full := running("3.5.37", "")
	full.Alarms = []Alarm{{MemberID: 1, Type: AlarmNoSpace}}
	if got := full.MayUpgrade(1, "3.6.5"); got.Allowed {
		t.Errorf("with an alarm: got %+v", got)
	}
}
