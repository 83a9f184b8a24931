package state_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// listOf takes voters as "ID=host,host", with the ID in hexadecimal.
// The host "local" is on loopback, and "plain" has an http URL.
func listOf(cluster uint64, members string) *state.MembersListed {
	list := &state.MembersListed{ClusterID: cluster}
	for member := range strings.FieldsSeq(members) {
		name, hosts, _ := strings.Cut(member, "=")
		id, _ := strconv.ParseUint(name, 16, 64)
		advertised := state.Advertised{ID: id}
		for host := range strings.SplitSeq(hosts, ",") {
			advertised.Addresses = append(advertised.Addresses, state.Address{HostPort: host + ":2379", Host: host, Loopback: host == "local", Plain: host == "plain"})
		}
		list.Voters, list.Advertised = append(list.Voters, id), append(list.Advertised, advertised)
	}
	return list
}

// discovering returns a story whose one seed, 5, has answered with a list.
func discovering(t *testing.T, members string) *story {
	s := newStory(t)
	s.profile.Route = state.MemberListRoute{Seeds: state.DirectRoute{{Node: "5", Address: "service:2379", Lists: true}}}
	s.tell("a caller wants etcd")
	if known, _ := s.view.MembersKnown(s.now); known {
		t.Fatal("callers are told the members before a seed has answered")
	}
	s.answer(s.dials[0], state.Facts{ID: 0xa, ClusterID: 1}, listOf(1, members))
	if known, _ := s.view.MembersKnown(s.now); !known {
		t.Fatal("callers still wait")
	}
	return s
}

func (s *story) answer(dial state.Dial, facts state.Facts, list *state.MembersListed) {
	s.finish(dial.ID, state.Dialled{ID: dial.ID, Member: &state.MemberStatus{Facts: facts, List: list}})
	s.settle()
}

// discovered gives each member but the seed as "ID@host".
func (s *story) discovered() string {
	var all []string
	for _, l := range s.view.Members {
		if l.Endpoint.MemberID != 0 {
			all = append(all, fmt.Sprintf("%x@%s", l.Endpoint.MemberID, l.Endpoint.ServerName))
		}
	}
	return strings.Join(all, " ")
}

func TestWhichMembersOfAListAreDialled(t *testing.T) {
	for members, want := range map[string]string{
		"a=ha b=hb":                 "a@ha b@hb",
		"a=service,ha b=service,hb": "a@ha b@hb",
		"a=shared b=shared":         "",
		"a=local,ha b=local":        "a@ha",
		"a=local":                   "",
		"a=plain,ha b=hb":           "a@ha b@hb",
		"a=plain":                   "",
		"a=service b=hb":            "b@hb",
	} {
		if got := discovering(t, members).discovered(); got != want {
			t.Errorf("%s: got %q, want %q", members, got, want)
		}
	}
	// Each address is tried, a seed's too.
	member, tried := discovering(t, "a=service,ha,local,ha2").view.Members[1].Endpoint, ""
	for attempt := range 3 {
		to := member.ForAttempt(attempt)
		tried += fmt.Sprintf("%s as %s, ", to.Address, to.ServerName)
	}
	if want := "ha:2379 as ha, service:2379 as service, ha2:2379 as ha2, "; tried != want {
		t.Errorf("got %q, want %q", tried, want)
	}
}

func TestAListOfTooManyMembersIsAnErrorUntilItShrinks(t *testing.T) {
	var many string
	for i := range 1000 {
		many += fmt.Sprintf(" %x=h%d", 0x100+i, i)
	}
	s := discovering(t, "a=ha")
	for _, step := range []struct {
		members, want string
		links         int
	}{{many, "", 1}, {"a=ha b=hb", "a@ha b@hb", 3}} {
		list := listOf(1, step.members)
		list.Confirmed = true
		s.send(*list)
		known, refusal := s.view.MembersKnown(s.now)
		tooLarge := refusal != nil && refusal.Reason == remoteerr.TooLarge
		if usable := s.view.Choose(state.AnyVoter, nil) != nil; usable == tooLarge || s.discovered() != step.want || len(s.view.Members) != step.links || known == tooLarge || tooLarge != (step.want == "") {
			t.Errorf("got %q on %d links, and the error %v", s.discovered(), len(s.view.Members), refusal)
		}
	}
}

func TestWhichListsChangeTheMembers(t *testing.T) {
	// In each case a and b serve, and c is being dialled, and answers with a list.
	fromC := func(facts state.Facts, list *state.MembersListed) func(*story) {
		return func(s *story) { s.answer(s.dials[3], facts, list) }
	}
	fromCaller := func(list *state.MembersListed, confirmed bool) func(*story) {
		return func(s *story) {
			list.Confirmed = confirmed
			if s.view.IsNews(*list) {
				s.send(*list)
			}
		}
	}
	c, lonely := state.Facts{ID: 0xc, ClusterID: 1}, state.Facts{ID: 0xc, ClusterID: 1, Leaderless: true}
	removal := listOf(1, "a=ha c=hc")
	removal.Removed = 0xb
	for name, tc := range map[string]struct {
		steps []func(*story)
		want  string
	}{
		"a member's list adds":              {[]func(*story){fromC(c, listOf(1, "a=ha b=hb c=hc d=hd"))}, "a@ha b@hb c@hc d@hd"},
		"it drops none that serves":         {[]func(*story){fromC(c, listOf(1, "a=ha c=hc"))}, "a@ha b@hb c@hc"},
		"one with no leader is ignored":     {[]func(*story){fromC(lonely, listOf(1, "c=hc d=hd"))}, "a@ha b@hb c@hc"},
		"a confirmed list adds":             {[]func(*story){fromCaller(listOf(1, "a=ha b=hb c=hc d=hd"), true)}, "a@ha b@hb c@hc d@hd"},
		"it drops":                          {[]func(*story){fromCaller(listOf(1, "a=ha c=hc"), true)}, "a@ha c@hc"},
		"a caller's copy is ignored":        {[]func(*story){fromCaller(listOf(1, "a=ha d=hd"), false)}, "a@ha b@hb c@hc"},
		"another cluster's list is ignored": {[]func(*story){fromCaller(listOf(2, "d=hd"), true)}, "a@ha b@hb c@hc"},
		"a confirmed list brings one back":  {[]func(*story){fromCaller(removal, true), fromCaller(listOf(1, "a=ha b=hb"), true)}, "a@ha b@hb"},
		"other seeds start afresh": {[]func(*story){func(s *story) {
			s.profile.Route = state.MemberListRoute{Seeds: state.DirectRoute{{Node: "5", Address: "other:2379", Lists: true}}}
			s.notify("")
			s.settle()
		}}, ""},
		"an old list brings no removed member": {[]func(*story){fromCaller(removal, true), fromC(c, listOf(1, "a=ha b=hb c=hc"))}, "a@ha c@hc"},
	} {
		s := discovering(t, "a=ha b=hb c=hc")
		for i, dial := range slices.Clone(s.dials[1:3]) {
			s.answer(dial, state.Facts{ID: uint64(0xa + i), ClusterID: 1}, nil)
		}
		for _, step := range tc.steps {
			step(s)
		}
		if got := s.discovered(); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
