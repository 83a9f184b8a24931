package etcdadmin_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// mix is a cluster with a letter for each member, whose IDs count from 1: a
// voter that is Healthy, Down, Unknown, or unknown and Vouched for. Learners
// are in lower case.
type mix string

func (x mix) report(quorum, linearizable bool) (etcdadmin.Report, etcdadmin.ChangeOption) {
	r := etcdadmin.Report{Quorum: quorum, Linearizable: linearizable, Leader: 1}
	var vouched []uint64
	for i, letter := range x {
		m := etcdadmin.Member{ID: uint64(i + 1), Learner: letter >= 'a', RaftIndex: uint64(i)}
		switch letter {
		case 'H', 'h':
			m.Health = etcdadmin.Healthy
		case 'D', 'd':
			m.Health = etcdadmin.Unhealthy
			vouched = append(vouched, m.ID) // in vain
		case 'V', 'v':
			vouched = append(vouched, m.ID)
		}
		r.Members = append(r.Members, m)
	}
	return r, etcdadmin.WithAssumedHealthy(vouched...)
}

// votes counts the voters that can be relied on and those that cannot.
func (x mix) votes(linearizable bool) (up, down int) {
	for _, letter := range x {
		switch {
		case letter == 'H', letter == 'V' && linearizable:
			up++
		case letter < 'a':
			down++
		}
	}
	return up, down
}

// mixes returns every multiset of up to seven members, both ways round.
func mixes() (all []mix) {
	var grow func(x, letters string)
	grow = func(x, letters string) {
		reversed := []byte(x)
		slices.Reverse(reversed)
		all = append(all, mix(x), mix(reversed))
		for i := 0; i < len(letters) && len(x) < 7; i++ {
			grow(x+letters[i:i+1], letters[i:])
		}
	}
	grow("", "HDUVhduv")
	return all
}

// The model makes the change, and sees whether the working voters outnumber the rest.
func TestVerdictsAgreeWithANaiveModel(t *testing.T) {
	t.Parallel()
	for _, x := range mixes() {
		for _, state := range [][2]bool{{true, true}, {true, false}, {false, false}} {
			quorum, linearizable := state[0], state[1]
			r, vouch := x.report(quorum, linearizable)
			check := func(what string, at int, got etcdadmin.Verdict, want bool) {
				if got.Allowed != want || got.Reason == "" {
					t.Fatalf("%q, quorum %v, linearizable %v: %s %d: got %+v", x, quorum, linearizable, what, at+1, got)
				}
			}
			works := func(x mix) bool {
				up, down := x.votes(linearizable)
				return quorum && up > down
			}
			up, down := x.votes(linearizable)
			check("add", len(x), r.MayAdd(vouch), works(x+"D") || quorum && up == 1 && down == 0)
			check("remove absent", len(x), r.MayRemove(uint64(len(x)+1), vouch), linearizable)
			for i := range len(x) {
				rest := x[:i] + x[i+1:]
				check("remove", i, r.MayRemove(uint64(i+1), vouch), x[i] >= 'a' || works(rest) && (up+down != 2 || down == 0))

				next, verdict := r.NextLeader(uint64(i+1), vouch)
				check("succeed", i, verdict, quorum && strings.Contains(string(rest), "H"))
				if verdict.Allowed != (next != 0) || next != 0 && (x[next-1] != 'H' || next == uint64(i+1)) {
					t.Fatalf("%q: %d is to succeed %d", x, next, i+1)
				}
			}
		}
	}
}

func TestNextLeaderIsPreferredThenPresentThenFurthestAhead(t *testing.T) {
	r, _ := mix("HHHDh").report(true, true)
	for _, tc := range []struct {
		leaving, want uint64
		preferred     []uint64
	}{
		{leaving: 0, want: 1},
		{leaving: 2, want: 1},
		{leaving: 1, want: 3},
		{leaving: 0, want: 2, preferred: []uint64{2, 3}},
		{leaving: 1, want: 2, preferred: []uint64{1, 4, 5, 9, 2}},
		{leaving: 1, want: 3, preferred: []uint64{4}},
	} {
		if got, verdict := r.NextLeader(tc.leaving, nil, etcdadmin.WithPreferredSuccessors(tc.preferred...)); got != tc.want {
			t.Errorf("%+v: got %d, %+v", tc, got, verdict)
		}
	}
}

func TestDisagreementsThatStopChanges(t *testing.T) {
	for kind, want := range map[etcdadmin.DisagreementKind][5]bool{
		// add, lead, remove another, remove a learner, remove the one concerned
		etcdadmin.ClusterIDMismatch:  {false, false, false, false, false},
		etcdadmin.MemberListMismatch: {false, false, false, false, true},
		etcdadmin.MemberNeverStarted: {false, true, true, true, true},
		etcdadmin.MemberWithoutNode:  {true, true, true, true, true},
		etcdadmin.NodeWithoutMember:  {true, true, true, true, true},
	} {
		r, _ := mix("HHHh").report(true, true)
		r.Disagreements = []etcdadmin.Disagreement{{Kind: kind, MemberID: 3}}
		_, lead := r.NextLeader(0)
		if got := [5]bool{r.MayAdd().Allowed, lead.Allowed, r.MayRemove(2).Allowed, r.MayRemove(4).Allowed, r.MayRemove(3).Allowed}; got != want {
			t.Errorf("%s: got %v, want %v", kind, got, want)
		}
	}
}
