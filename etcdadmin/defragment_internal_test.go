package etcdadmin

import "testing"

func TestDefragmentationOrder(t *testing.T) {
	sized := func(name string, size, used int64) Member {
		return Member{ID: uint64(name[0]), Name: name, Health: Healthy, DBSize: size << 20, DBSizeInUse: used << 20}
	}
	learner, silent := sized("l", 500, 1), sized("s", 0, 0)
	learner.Learner, silent.Health = true, Unknown
	full := []Alarm{{Type: AlarmNoSpace}}
	for name, test := range map[string]struct {
		members []Member // "a" leads
		alarms  []Alarm
		want    string
	}{
		"largest first, leader last":      {[]Member{sized("a", 900, 1), sized("b", 200, 1), sized("c", 300, 1)}, nil, "cba"},
		"both thresholds":                 {[]Member{sized("a", 100, 55), sized("b", 100, 56), sized("c", 99, 1)}, nil, "a"},
		"no learner":                      {[]Member{sized("a", 200, 1), learner}, nil, "a"},
		"unknown member":                  {[]Member{sized("a", 200, 1), sized("b", 200, 1), silent}, full, "unsafe"},
		"full, below the thresholds":      {[]Member{sized("a", 20, 19)}, full, "a"},
		"full, free pages not counted":    {[]Member{sized("a", 20, 1), sized("b", 20, 20)}, full, "ba"},
		"full of data, layouts differing": {[]Member{sized("a", 100, 100), sized("b", 105, 105), learner}, full, ""},
	} {
		due, unsafe := defragmentRule{percent: 45, size: 100 << 20}.plan(Report{Quorum: true, Leader: 'a', Members: test.members, Alarms: test.alarms}, nil)
		got := ""
		for _, m := range due {
			got += m.Name
		}
		if unsafe != "" {
			got += "unsafe"
		}
		if got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
