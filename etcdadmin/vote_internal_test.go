package etcdadmin

import (
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestTheReportIsOfTheClusterWithMostNodes(t *testing.T) {
	list := func(id uint64) *clientv3.MemberListResponse {
		return &clientv3.MemberListResponse{Header: &pb.ResponseHeader{ClusterId: id}}
	}
	in := func(id uint64) nodeFindings {
		return nodeFindings{status: &clientv3.StatusResponse{Header: &pb.ResponseHeader{ClusterId: id}}}
	}
	for _, tc := range []struct {
		name     string
		expected uint64
		nodes    []nodeFindings
		want     uint64
	}{
		{"most nodes beat the pool's choice", 1, []nodeFindings{in(1), in(2), in(2)}, 2},
		{"a tie goes to the pool's choice", 2, []nodeFindings{in(1), in(2)}, 2},
		{"another tie goes to the first node", 0, []nodeFindings{{}, in(2), in(1)}, 2},
		{"a status beats a list", 0, []nodeFindings{{list: list(1)}, {list: list(1)}, in(2)}, 2},
		{"only the nodes' own lists", 0, []nodeFindings{{}, {list: list(1)}, {list: list(2)}}, 1},
		{"no answer", 0, []nodeFindings{{}}, 0},
	} {
		f := findings{expectedID: tc.expected, nodes: tc.nodes}
		if got := f.commonClusterID(); got != tc.want {
			t.Errorf("%s: got %d, want %d", tc.name, got, tc.want)
		}
	}
}

func TestASnapshotNeedsMoreOwnNodesThanForeign(t *testing.T) {
	for _, tc := range []struct {
		answered, foreign string // Each letter is a node.
		want              bool
	}{
		{"", "", true},
		{"abc", "c", true},
		{"ab", "b", false},
		{"ab", "yz", false},
		{"", "z", false},
	} {
		r := Report{Members: []Member{{Node: "silent"}}}
		for _, node := range tc.answered {
			r.Members = append(r.Members, Member{Node: string(node), Answered: true})
		}
		for _, node := range tc.foreign {
			r.Disagreements = append(r.Disagreements, Disagreement{Kind: ClusterIDMismatch, Node: string(node)})
		}
		if got := r.snapshotInDoubt() == ""; got != tc.want {
			t.Errorf("%q answered and %q are foreign: got %v", tc.answered, tc.foreign, got)
		}
	}
}
