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
		name      string
		confirmed *clientv3.MemberListResponse
		nodes     []nodeFindings
		want      uint64
	}{
		{"most nodes beat the confirmed list", list(1), []nodeFindings{in(1), in(2), in(2)}, 2},
		{"a tie goes to the confirmed list", list(2), []nodeFindings{in(1), in(2)}, 2},
		{"another tie goes to the first node", nil, []nodeFindings{{}, in(2), in(1)}, 2},
		{"a status beats a list", nil, []nodeFindings{{list: list(1)}, {list: list(1)}, in(2)}, 2},
		{"no status, and a confirmed list", list(2), []nodeFindings{{list: list(1)}}, 2},
		{"only the nodes' own lists", nil, []nodeFindings{{}, {list: list(1)}, {list: list(2)}}, 1},
		{"no answer", nil, []nodeFindings{{}}, 0},
	} {
		f := findings{confirmed: tc.confirmed, nodes: tc.nodes}
		if got := f.clusterID(); got != tc.want {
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
		if got := r.outnumbersForeigners(); got != tc.want {
			t.Errorf("%q answered and %q are foreign: got %v", tc.answered, tc.foreign, got)
		}
	}
}
