package etcdadmin

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var (
	errRefused = remoteerr.New(remoteerr.Etcd, remoteerr.Refused, errors.New("refused"))
	errSilent  = remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, errors.New("silent"))
)

// world is the truth about a cluster, with a letter for each member. IDs count from 1.
// Learners are in lower case.
//
//	W works                        H works, and is hidden from us
//	C works, with a CORRUPT alarm  O is switched off, and so is silent too
//	S has stalled, and answers     D is down, and its host refuses
//	I is isolated, and answers     N has never started
type world string

const voterStates, learnerStates = "WCHSIODN", "wchsiodn"

// worlds returns every set of up to five voters, both ways round, with no learner and
// with one in each state.
func worlds() (all []world) {
	var grow func(voters, letters string)
	grow = func(voters, letters string) {
		reversed := []byte(voters)
		slices.Reverse(reversed)
		for _, learner := range append(strings.Split(learnerStates, ""), "") {
			if voters != "" {
				all = append(all, world(voters+learner), world(learner+string(reversed)))
			}
		}
		for i := 0; i < len(letters) && len(voters) < 5; i++ {
			grow(voters+letters[i:i+1], letters[i:])
		}
	}
	grow("", voterStates)
	return all
}

func (w world) count(letters string) (n int) {
	for _, letter := range w {
		if strings.ContainsRune(letters, letter) {
			n++
		}
	}
	return n
}

func (w world) hasQuorum() bool { return w.count("WCH") > w.count("SIODN") }

// provenQuorum is hasQuorum for one who takes nothing on trust.
func (w world) provenQuorum() bool { return w.count("W") > w.count("CHSIODN") }

// findings is what an inspection sees. Without a quorum, the members that work may or
// may not have noticed that their leader is gone.
func (w world) findings(version string, noticed bool) *findings {
	const cluster, committed = 9, 100
	leader := uint64(strings.IndexAny(string(w), "WCH") + 1)
	var list []*pb.Member
	var alarms []string
	for i, letter := range strings.ToUpper(string(w)) {
		list = append(list, &pb.Member{ID: uint64(i + 1), Name: fmt.Sprint("n", i+1), IsLearner: w[i] >= 'a'})
		switch letter {
		case 'N':
			list[i].Name = ""
		case 'C':
			alarms = append(alarms, fmt.Sprintf("memberID:%d alarm:CORRUPT", i+1))
		}
	}
	f := &findings{clusterID: cluster, expectedID: cluster}
	for i, letter := range strings.ToUpper(string(w)) {
		n, learner := nodeFindings{name: fmt.Sprint("n", i+1), id: uint64(i + 1)}, list[i].IsLearner
		header := &pb.ResponseHeader{ClusterId: cluster, MemberId: n.id}
		status := &clientv3.StatusResponse{Header: header, Version: version, IsLearner: learner, Leader: leader, RaftTerm: 2, RaftIndex: committed, RaftAppliedIndex: committed}
		switch letter {
		case 'W', 'C':
			n.status, n.current, status.Errors = status, w.hasQuorum() && !learner, alarms
			if !w.hasQuorum() && noticed && !learner {
				status.Leader = 0
			}
		case 'S', 'I':
			n.status, status.RaftIndex, status.RaftAppliedIndex = status, committed-1, committed-1
			if letter == 'I' && !learner {
				status.Leader = 0
			}
		case 'H', 'O':
			n.statusErr = errSilent
		default:
			n.statusErr = errRefused
		}
		if n.status != nil && !learner {
			n.list = &clientv3.MemberListResponse{Header: header, Members: list}
		}
		f.nodes = append(f.nodes, n)
	}
	return f
}

// The model knows which members work, makes each change, and counts them again.
func TestTheJudgeAndTheVerdictsAgreeWithANaiveModel(t *testing.T) {
	t.Parallel()
	for i, w := range worlds() {
		// Each set comes twice, so it meets both versions.
		version := []string{"3.6.14", "3.5.21"}[i%2]
		for _, noticed := range []bool{false, true} {
			r, listed := judge(w.findings(version, noticed), nil)
			check := func(what string, holds bool) {
				if !holds {
					t.Fatalf("%s on %s: %s does not hold for %+v", w, version, what, r)
				}
			}
			check("there is a list if a voter answers", listed == (w.count("WCSI") > 0))
			if listed {
				w.checkReport(r, check)
				w.checkVerdicts(r, version, check)
			}
			if w.hasQuorum() {
				break
			}
		}
	}
}

func (w world) checkReport(r Report, check func(what string, holds bool)) {
	seen := w.hasQuorum() && w.count("WC") > 0
	check("a quorum is seen through any member that is part of it", r.Quorum == seen && r.Linearizable == seen)
	check("a lost quorum is lost", !r.QuorumIsLost() || !w.hasQuorum())
	check("the fault tolerance is proven", r.FaultTolerance == 0 && (!seen || !w.provenQuorum()) || r.FaultTolerance == w.count("W")-w.count(voterStates)/2-1)
	for i, letter := range strings.ToUpper(string(w)) {
		m := r.memberWithID(uint64(i + 1))
		check("Healthy is a member that works", (m.Health == Healthy) == (letter == 'W' && seen))
		check("Unhealthy is none that does", m.Health != Unhealthy || !w.hasQuorum() || letter != 'W' && letter != 'H')
		check("a dead member is Unhealthy", m.Health == Unhealthy || letter != 'D' && (letter != 'N' || !seen))
		check("there is a cause", (m.Cause == nil) == (m.Health == Healthy))
	}
}

func (w world) checkVerdicts(r Report, version string, check func(what string, holds bool)) {
	// The caller vouches for all that are not switched off, which includes the stalled.
	var vouched []uint64
	for i := range w {
		if w[i] != 'O' && w[i] != 'o' {
			vouched = append(vouched, uint64(i+1))
		}
	}
	voters := w.count(voterStates)
	for _, option := range []ChangeOption{nil, WithAssumedHealthy(vouched...)} {
		add := r.MayAdd(option).Allowed
		check("an addition keeps the quorum", !add || (w+"N").hasQuorum() || voters == 1 && w.hasQuorum())
		check("etcd makes an addition that is allowed", !add || version != "3.5.21" || w.count("WCH") == voters)
		check("a sound cluster may grow", add || w.count("W") < voters || w.count("n") > 0)
		promote := r.Linearizable && r.mayGainHealthyVoter(termsOf([]ChangeOption{option})).Allowed
		check("a promotion keeps the quorum", !promote || (w+"W").hasQuorum())

		for i := range w {
			id, rest, learner := uint64(i+1), w[:i]+w[i+1:], w[i] >= 'a'
			remove := r.MayRemove(id, option).Allowed
			check("a removal keeps the quorum", !remove || learner || w.hasQuorum() && rest.hasQuorum())
			check("a harmless removal is allowed", remove || !learner && (!w.provenQuorum() || !rest.provenQuorum()))
			stop, away := r.MayStop(id, option).Allowed, w[:i]+"D"+w[i+1:]
			works := strings.ContainsRune("WCH", rune(w[i]))
			check("a stop keeps the quorum, or takes no vote", !stop || !works || away.hasQuorum())
			check("a harmless stop is allowed", stop || !learner && !away.provenQuorum() && (w[i] != 'D' || r.Quorum))
			accepted := r.MayStop(id, option, WithAcceptedOutage()).Allowed
			check("an outage is accepted only where there is no other way", accepted == stop || accepted && voters <= 2 && w.hasQuorum())
			next, verdict := r.NextLeader(id, option)
			check("the next leader works", !verdict.Allowed || next != id && w[next-1] == 'W')
		}
	}
}

func TestNoHeirOfAnAddressIsRemovedHoweverMembersAreNamed(t *testing.T) {
	for _, form := range []string{"%s", "%s.example.com", "etcd-%s", "%s-0123abcd"} {
		r := Report{Members: []Member{
			{ID: 1, Name: fmt.Sprintf(form, "alpha"), Node: "alpha"}, {ID: 2, Name: fmt.Sprintf(form, "bravo"), Node: "bravo"},
			{ID: 3, Name: fmt.Sprintf(form, "delta"), Node: "charlie"},
		}}
		for node, want := range map[string]uint64{"alpha": 1, "charlie": 0, "delta": 0} {
			if id, doubt := r.onlyMemberOn(node); id != want || (doubt == "") != (want != 0) {
				t.Errorf("%s: %s has member %d, and the doubt %q", form, node, id, doubt)
			}
		}
		if strays := r.Unaccounted("alpha", "bravo", "delta"); len(strays) > 0 {
			t.Errorf("%s: got %+v", form, strays)
		}
		// No address has a part in a tunnel.
		r.Members[2].ByTunnel = true
		if id, doubt := r.onlyMemberOn("charlie"); id != 3 {
			t.Errorf("%s: by tunnel, got member %d, and the doubt %q", form, id, doubt)
		}
	}
}

// Each of three machines is in one of these states, and cp-1 is always in order. The
// model knows which member is whose.
func TestNoMemberIsTakenForAnotherMachines(t *testing.T) {
	t.Parallel()
	type state func(node string) (name, on string)
	states := map[string]state{
		"in order":                 func(node string) (string, string) { return node, node },
		"pod gone":                 func(node string) (string, string) { return node, "" },
		"not started":              func(string) (string, string) { return "", "" },
		"upper case":               func(node string) (string, string) { return strings.ToUpper(node), node },
		"upper case, pod gone":     func(node string) (string, string) { return strings.ToUpper(node), "" },
		"suffix, pod gone":         func(node string) (string, string) { return node + "-0123abcd", "" },
		"domain":                   func(node string) (string, string) { return node + ".example.com", node },
		"domain, pod gone":         func(node string) (string, string) { return node + ".example.com", "" },
		"prefix, pod gone":         func(node string) (string, string) { return "etcd-" + node, "" },
		"no node's name, pod gone": func(node string) (string, string) { return "my_etcd", "" },
		"another name, pod gone":   func(node string) (string, string) { return "etcd" + node[3:], "" },
		"by address":               func(node string) (string, string) { return node, "10.0.0." + node[3:] + ":2379" },
		"at cp-9's address":        func(node string) (string, string) { return node, "cp-9" },
		"prefix, at cp-9's":        func(node string) (string, string) { return "etcd-" + node, "cp-9" },
	}
	for secondIs, second := range states {
		for thirdIs, third := range states {
			var r Report
			for i, state := range []state{states["in order"], second, third} {
				name, on := state(fmt.Sprint("cp-", i+1))
				r.Members = append(r.Members, Member{ID: uint64(i + 1), Name: name, Node: on})
			}
			for node, own := range map[string]uint64{"cp-1": 1, "cp-2": 2, "cp-3": 3, "cp-9": 0} {
				where := fmt.Sprintf("cp-2: %s; cp-3: %s: %s", secondIs, thirdIs, node)
				if id, doubt := r.onlyMemberOn(node); doubt == "" && id != own {
					t.Errorf("%s: RemoveNode takes member %d for its", where, id)
				}
				if m, found := r.MemberOn(node); found && m.ID != own {
					t.Errorf("%s: MemberOn gives member %d", where, m.ID)
				}
				if slices.ContainsFunc(r.Unaccounted(node), func(m Member) bool { return m.ID == own }) {
					t.Errorf("%s: its member is Unaccounted", where)
				}
			}
		}
	}
}
