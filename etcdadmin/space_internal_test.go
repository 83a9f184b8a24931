package etcdadmin

import (
	"strings"
	"testing"
)

func TestTheNextStepOutOfNoSpace(t *testing.T) {
	const mib, quota = 1 << 20, 100 << 20
	voter := func(size, inUse int64) Member {
		return Member{Health: Healthy, DBSize: size * mib, DBSizeInUse: inUse * mib, DBSizeQuota: quota}
	}
	with := func(m Member, change func(*Member)) Member { change(&m); return m }
	learner := func(m *Member) { m.Learner = true }
	before36 := func(m *Member) { m.DBSizeQuota = 0 }
	compacting := spaceRule{compact: true}
	for name, tc := range map[string]struct {
		rule    spaceRule
		members []Member // the first leads
		want    string
	}{
		"all fit":                     {compacting, []Member{voter(90, 10), voter(50, 10)}, "disarm"},
		"one is within the margin":    {spaceRule{}, []Member{voter(50, 10), voter(91, 10)}, "defragment b"},
		"the leader goes last":        {spaceRule{}, []Member{voter(100, 10), voter(95, 10)}, "defragment b"},
		"one that fits is left alone": {spaceRule{}, []Member{voter(100, 10), voter(80, 10)}, "defragment a"},
		"defragmenting will do":       {compacting, []Member{voter(100, 10)}, "defragment a"},
		"it is tried first":           {compacting, []Member{voter(100, 95)}, "defragment a"},
		"nothing else is left":        {compacting, []Member{voter(100, 100)}, "compact the data itself"},
		"compacting is not allowed":   {spaceRule{}, []Member{voter(100, 100)}, "defragmenting frees too little"},
		"a learner is too large":      {compacting, []Member{voter(10, 10), with(voter(100, 10), learner)}, "the file of learner b"},
		"a learner fits":              {compacting, []Member{voter(10, 10), with(voter(10, 10), learner)}, "disarm"},
		"a member is silent":          {compacting, []Member{voter(10, 10), {}}, "member b is Unknown"},
		"no quota is known":           {compacting, []Member{voter(10, 10), with(voter(10, 10), before36)}, "member b does not report its quota"},
		"the caller knows it":         {spaceRule{quota: quota}, []Member{with(voter(95, 10), before36)}, "defragment a"},
		"the member knows better":     {spaceRule{quota: 10 * quota}, []Member{voter(95, 10)}, "defragment a"},
	} {
		r := Report{Leader: 1, Members: tc.members, Alarms: []Alarm{{MemberID: 1, Type: AlarmNoSpace}, {Type: AlarmCorrupt}}}
		for i := range r.Members {
			r.Members[i].ID, r.Members[i].Name = uint64(i+1), string(rune('a'+i))
		}
		plan := tc.rule.plan(r, nil)
		var got string
		if plan.compact {
			got = "compact "
		}
		if plan.defragment != nil {
			got += "defragment " + plan.defragment.Name
		}
		got += plan.stuck + strings.Repeat("disarm", len(plan.disarm))
		if !strings.HasPrefix(got, tc.want) || len(plan.disarm) > 1 {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
