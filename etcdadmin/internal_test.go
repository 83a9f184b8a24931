package etcdadmin

import (
	"fmt"
	"slices"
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
	shorten := func(n *nodeFindings, members int) { n.list.Members = n.list.Members[:members] }
	for _, tc := range []struct {
		name string
		edit func(n []nodeFindings)
		want string
	}{
		{"a member follows an old leader", func(n []nodeFindings) { n[0].status.Leader, n[0].status.RaftTerm, n[0].current = 1, 1, false }, "[Unknown Healthy Healthy] true []"},
		{"a member is cut off", func(n []nodeFindings) { n[0].status.Leader, n[0].current = 0, false }, "[Unknown Healthy Healthy] true []"},
		{"an election ended after a status", func(n []nodeFindings) { n[0].status.Leader = 0 }, "[Healthy Healthy Healthy] true []"},
		{"only a minority can be asked", func(n []nodeFindings) { n[0].status, n[1].status = nil, nil }, "[Unknown Unknown Healthy] true []"},
		{"an error cannot be read", func(n []nodeFindings) { n[0].status.Errors = []string{"?"} }, "[Unknown Healthy Healthy] true []"},
		{"a list is behind", func(n []nodeFindings) {
			shorten(&n[0], 2)
			n[0].status.RaftAppliedIndex = 1
		}, "[Healthy Healthy Healthy] true [MemberListMismatch]"},
		{"a member that was cut off has an old list and leader", func(n []nodeFindings) {
			shorten(&n[0], 2)
			n[0].status.Leader, n[0].status.RaftTerm, n[0].status.RaftAppliedIndex, n[0].current = 1, 1, 1, false
		}, "[Unknown Healthy Healthy] true [MemberListMismatch]"},
		{"the former leader is forced, and the others have yet to notice", func(n []nodeFindings) {
			n[2].list.Members, n[2].status.RaftTerm, n[0].current, n[1].current = n[2].list.Members[2:], 3, false, false
		}, "[Unknown Unknown Unknown] false [ClusterSplit]"},
		{"the leader's port refuses", func(n []nodeFindings) { n[2] = nodeFindings{name: "n3", id: 3, statusErr: errRefused} }, "[Healthy Healthy Unknown] true []"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f := findings{clusterID: 9}
			members := []*pb.Member{{ID: 1, Name: "n1"}, {ID: 2, Name: "n2"}, {ID: 3, Name: "n3"}}
			for _, m := range members {
				header := &pb.ResponseHeader{ClusterId: 9, MemberId: m.ID}
				f.nodes = append(f.nodes, nodeFindings{
					name: m.Name, id: m.ID, current: true,
					status: &clientv3.StatusResponse{Header: header, Leader: 3, RaftTerm: 2, RaftAppliedIndex: 2},
					list:   &clientv3.MemberListResponse{Header: header, Members: members},
				})
			}
			tc.edit(f.nodes)
			r, _ := judge(&f, nil)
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

func TestAMemberIsUnhealthyOnceItHasStoodStill(t *testing.T) {
	// A look is at one second after the last. The others have applied entry 10,000.
	type look struct {
		cause              error
		committed, applied uint64
	}
	for name, tc := range map[string]struct {
		looks []look
		want  Health
	}{
		"it is behind":                  {[]look{{errNotCurrent, 9005, 9005}, {errNotCurrent, 9005, 9005}, {errNotCurrent, 9005, 9005}}, Unhealthy},
		"it has no leader":              {[]look{{errNoLeader, 10_000, 10_000}, {errNoLeader, 10_000, 10_000}, {errNoLeader, 10_000, 10_000}}, Unhealthy},
		"not for long":                  {[]look{{errNotCurrent, 9005, 9005}, {errNotCurrent, 9005, 9005}}, Unknown},
		"its link is slow":              {[]look{{errNotCurrent, 9005, 9005}, {errNotCurrent, 9006, 9005}, {errNotCurrent, 9007, 9005}}, Unknown},
		"it applies slowly":             {[]look{{errNotCurrent, 9050, 9005}, {errNotCurrent, 9050, 9006}, {errNotCurrent, 9050, 9007}}, Unknown},
		"it is being defragmented":      {[]look{{errNotCurrent, 10_000, 9005}, {errNotCurrent, 10_000, 9005}, {errNotCurrent, 10_000, 9005}}, Unknown},
		"one election after another":    {[]look{{errNoLeader, 9005, 9005}, {errNoLeader, 9006, 9006}, {errNoLeader, 9007, 9007}}, Unknown},
		"it worked in between":          {[]look{{errNoLeader, 10_000, 10_000}, {nil, 10_000, 10_000}, {errNoLeader, 10_000, 10_000}}, Unknown},
		"it is on one side of a split":  {[]look{{errSplit, 9005, 9005}, {errSplit, 9005, 9005}, {errSplit, 9005, 9005}}, Unknown},
		"it is sent the whole database": {[]look{{errNoLeader, 5, 5}, {errNotCurrent, 5, 5}, {errNotCurrent, 5, 5}, {errNotCurrent, 5, 5}}, Unknown},
		"or would have been by now":     {slices.Repeat([]look{{errNotCurrent, 5, 5}}, 121), Unhealthy},
	} {
		var known stalls
		var r Report
		for i, l := range tc.looks {
			now := time.Unix(int64(i), 0)
			r.Members = []Member{{ID: 1, Cause: l.cause, RaftIndex: l.committed, RaftAppliedIndex: l.applied}, {ID: 2, Health: Healthy, RaftAppliedIndex: 10_000}}
			known = known.after(r, now)
			known.condemn(&r, now, 2*time.Second)
		}
		if got := r.Members[0].Health; got != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestWhatEachReleaseDoes(t *testing.T) {
	for version, want := range map[string][3]bool{ // lists locally, adds only if all are connected, hides the quota
		"3.4.16": {true, true, false}, "3.5.0": {false, true, false}, "3.5.29": {false, true, false}, "3.5.30": {},
		"3.5.21-k3s1": {false, true, false}, "3.6.0": {false, true, true}, "3.6.5": {false, true, true},
		"3.6.6": {false, true, false}, "3.6.10": {false, true, false}, "3.6.11": {}, "3.7.0-rc.0": {}, "": {}, "odd": {},
	} {
		if got := [3]bool{listsLocally.include(version), addsOnlyIfAllConnected.include(version), hidesDefaultQuota.include(version)}; got != want {
			t.Errorf("%q: got %v, want %v", version, got, want)
		}
	}
	for version, want := range map[string]int64{"3.5.21": 0, "3.6.5": 2 << 30} {
		var m Member
		if m.describe(&nodeFindings{status: &clientv3.StatusResponse{Version: version}}); m.DBSizeQuota != want {
			t.Errorf("%s: got the quota %d, want %d", version, m.DBSizeQuota, want)
		}
	}
}

func TestAlarmsAreReadFromAStatus(t *testing.T) {
	for text, want := range map[string]string{
		"memberID:12 alarm:NOSPACE ":   "[{12 NOSPACE}] false",
		"memberID:12  alarm:CORRUPT":   "[{12 CORRUPT}] false",
		"memberID: 12 alarm: CORRUPT":  "[{12 CORRUPT}] false",
		"alarm:CORRUPT ":               "[{0 CORRUPT}] false",
		"etcdserver: no leader":        "[] false",
		"memberID:12 alarm:NOSPACE x:": "[] true",
	} {
		alarms, unread := alarmsIn(&clientv3.StatusResponse{Errors: []string{text}})
		if got := fmt.Sprint(alarms, unread != nil); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}

func TestAMembersNameIsKeptInTheReportAndTamedInMessages(t *testing.T) {
	name := "a\n\x1b" + strings.Repeat("b", 1000)
	header := &pb.ResponseHeader{ClusterId: 9, MemberId: 1}
	r, _ := judge(&findings{clusterID: 9, nodes: []nodeFindings{{
		name: "n1", id: 1,
		status: &clientv3.StatusResponse{Header: header},
		list:   &clientv3.MemberListResponse{Header: header, Members: []*pb.Member{{ID: 1, Name: "n1"}, {ID: 2, Name: name}}},
	}}}, nil)
	if r.Members[0].Name != name {
		t.Errorf("the name has become %q", r.Members[0].Name)
	}
	want := "etcd member a ?" + strings.Repeat("b", 250) + " (2) is on no known node"
	if got := r.Disagreements[0].Message; got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestClustersThatAreGoneAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m memory
		m.update(types.NamespacedName{Name: "gone"}, func(r *recollection) { r.suspects.ids = []uint64{1} })
		time.Sleep(memoryLife + time.Second)
		m.update(types.NamespacedName{Name: "healthy"}, func(*recollection) {})
		if len(m.clusters) != 0 {
			t.Errorf("still holds %v", m.clusters)
		}
	})
}
