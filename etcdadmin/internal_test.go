package etcdadmin

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
)

// These states last too briefly on real servers to be caught there.
func TestJudgingPassingStates(t *testing.T) {
	for _, tc := range []struct {
		name string
		edit func(n []nodeFindings)
		want string
	}{
		{"a member follows an old leader", func(n []nodeFindings) { n[0].status.Leader = 1 }, "[Unhealthy Healthy Healthy] true []"},
		{"a member is cut off", func(n []nodeFindings) { n[0].status.Leader = 0 }, "[Unhealthy Healthy Healthy] true []"},
		{"only a minority can be asked", func(n []nodeFindings) { n[0].status, n[1].status = nil, nil }, "[Unknown Unknown Unknown] false []"},
		{"an alarm cannot be listed", func(n []nodeFindings) { n[0].status.Errors = []string{"?"} }, "[Unknown Healthy Healthy] true []"},
		{"a list is behind", func(n []nodeFindings) {
			n[0].list.Members, n[0].status.RaftAppliedIndex = n[0].list.Members[:2], 1
		}, "[Healthy Healthy Healthy] true [MemberListMismatch]"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			var f findings
			members := []*pb.Member{{ID: 1, Name: "n1"}, {ID: 2, Name: "n2"}, {ID: 3, Name: "n3"}}
			for _, m := range members {
				header := &pb.ResponseHeader{ClusterId: 9, MemberId: m.ID}
				f.nodes = append(f.nodes, nodeFindings{
					name: m.Name, id: m.ID,
					status: &clientv3.StatusResponse{Header: header, Leader: 3, RaftAppliedIndex: 2},
					list:   &clientv3.MemberListResponse{Header: header, Members: members},
				})
			}
			tc.edit(f.nodes)
			r, _ := judge(&f, namedAfter)
			var health []Health
			for _, m := range r.Members {
				health = append(health, m.Health)
			}
			var kinds []DisagreementKind
			for _, d := range r.Disagreements {
				kinds = append(kinds, d.Kind)
			}
			if got := fmt.Sprint(health, r.Quorum, kinds); got != tc.want {
				t.Errorf("got %s, want %s", got, tc.want)
			}
		})
	}
}

func TestAMembersNameIsKeptInTheReportAndTamedInMessages(t *testing.T) {
	name := "a\n\x1b" + strings.Repeat("b", 1000)
	header := &pb.ResponseHeader{ClusterId: 9, MemberId: 1}
	r, _ := judge(&findings{nodes: []nodeFindings{{
		name: "n1", id: 1,
		status: &clientv3.StatusResponse{Header: header},
		list:   &clientv3.MemberListResponse{Header: header, Members: []*pb.Member{{ID: 1, Name: "n1"}, {ID: 2, Name: name}}},
	}}}, namedAfter)
	if r.Members[0].Name != name {
		t.Errorf("the name has become %q", r.Members[0].Name)
	}
	want := "etcd member a ?" + strings.Repeat("b", 250) + " (2) is on no known node"
	if got := r.Disagreements[0].Message; got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestLaggardsOfClustersThatAreGoneAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l laggards
		l.set(types.NamespacedName{Name: "gone"}, map[string]time.Time{"cp-1": time.Now()})
		time.Sleep(laggardMemory + time.Second)
		l.set(types.NamespacedName{Name: "healthy"}, nil)
		if len(l.clusters) != 0 {
			t.Errorf("still holds %v", l.clusters)
		}
	})
}
