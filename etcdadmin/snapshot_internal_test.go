package etcdadmin

import "testing"

func TestBestSourceOfASnapshot(t *testing.T) {
	at := func(node string, health Health, applied uint64) Member {
		return Member{ID: uint64(node[0]), Node: node, Health: health, RaftAppliedIndex: applied}
	}
	for name, test := range map[string]struct {
		members []Member // "a" leads
		digests map[uint64]digest
		want    string
	}{
		"healthy before ahead": {members: []Member{at("a", Healthy, 5), at("b", Unhealthy, 9), at("c", Healthy, 4)}, want: "a"},
		"a tie spares leader":  {members: []Member{at("a", Healthy, 5), at("b", Healthy, 5)}, want: "b"},
		"no quorum":            {members: []Member{at("b", Unhealthy, 4), at("c", Unhealthy, 5)}, want: "c"},
		"confirmed before ahead": {
			members: []Member{at("a", Healthy, 5), at("b", Healthy, 9), at("c", Healthy, 5)},
			digests: map[uint64]digest{'a': {hash: 1}, 'b': {compacted: 7, hash: 2}, 'c': {hash: 1}}, want: "c",
		},
	} {
		if got := (Report{Leader: 'a'}).bestSource(test.members, comparison{digests: test.digests}); got.Node != test.want {
			t.Errorf("%s: got %q, want %q", name, got.Node, test.want)
		}
	}
}
