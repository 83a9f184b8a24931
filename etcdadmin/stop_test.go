package etcdadmin_test

import (
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

func TestWhichMemberStopsNext(t *testing.T) {
	for _, tc := range []struct {
		members mix
		due     []uint64
		want    uint64
		allowed bool
		reason  string
	}{
		{"HHH", []uint64{1, 3, 2}, 3, true, "2 of 3"},
		{"HHH", []uint64{1}, 1, true, "2 of 3"},
		{"HHHh", []uint64{1, 2, 4}, 4, true, "learner"},
		{"HUHh", []uint64{4, 3, 2}, 2, true, "2 of 3"},
		{"UHH", []uint64{2, 1}, 1, true, "2 of 3"},
		{"HHHUD", []uint64{4, 5}, 5, true, "down already"},
		{"HHD", []uint64{1, 2}, 0, false, "1 of 3"},
		{"HUD", []uint64{3}, 0, false, "1 of 3"},  // The quorum may be with the member that seems down.
		{"HHHD", []uint64{2}, 0, false, "2 of 4"}, // A removal would be allowed.
		{"HH", []uint64{1, 2}, 2, false, "outage"},
		{"H", []uint64{1}, 1, false, "outage"},
		{"HHH", []uint64{9, 0, 2}, 2, true, "2 of 3"},
		{"HHH", []uint64{9}, 0, false, "listed"},
		{"HHH", nil, 0, false, "listed"},
	} {
		r, _ := tc.members.report(true, true)
		if id, verdict := r.NextToStop(tc.due...); id != tc.want || verdict.Allowed != tc.allowed || !strings.Contains(verdict.Reason, tc.reason) {
			t.Errorf("%v of %s: got member %d and %+v", tc.due, tc.members, id, verdict)
		}
	}
}

func TestNoMemberIsStoppedWhileItIsInDoubtWhichEtcdItIs(t *testing.T) {
	r, _ := mix("HHDh").report(true, true)
	r.Disagreements = []etcdadmin.Disagreement{{Kind: etcdadmin.ClusterReplaced}}
	for _, m := range r.Members {
		if r.MayStop(m.ID, etcdadmin.WithAcceptedOutage()).Allowed || r.MayUpgrade(m.ID, "3.6.5").Allowed {
			t.Errorf("member %d may", m.ID)
		}
	}
}
