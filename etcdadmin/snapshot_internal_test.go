package etcdadmin

import "testing"

func TestSnapshotSource(t *testing.T) {
	at := func(node string, health Health, applied uint64, alarms ...AlarmType) Member {
		return Member{ID: uint64(node[0]), Node: node, Health: health, Answered: applied > 0, RaftAppliedIndex: applied, Alarms: alarms}
	}
	for name, test := range map[string]struct {
		members []Member // "a" leads, and "f" is of another cluster
		want    string
	}{
		"healthy before ahead": {[]Member{at("a", Healthy, 5), at("b", Unhealthy, 9), at("c", Healthy, 4)}, "a"},
		"a tie spares leader":  {[]Member{at("a", Healthy, 5), at("b", Healthy, 5)}, "b"},
		"no quorum":            {[]Member{at("b", Unhealthy, 4), at("c", Unhealthy, 5), at("d", Unknown, 0)}, "c"},
		"none is sound":        {[]Member{at("b", Unhealthy, 4, AlarmCorrupt), at("d", Unknown, 0), at("f", Unhealthy, 9)}, ""},
	} {
		got, found := snapshotSource(Report{Leader: 'a', Members: test.members, Disagreements: []Disagreement{{Kind: ClusterIDMismatch, Node: "f"}}})
		if got.Node != test.want || found != (test.want != "") {
			t.Errorf("%s: got %q, %v, want %q", name, got.Node, found, test.want)
		}
	}
}
