package state_test

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// memberSentences are what callers learn of etcd's members, and do to them.
var memberSentences = []sentence{
	says(`c(\d+) refuses a call: (.+)`, func(s *story, w []string) {
		answers := map[string]rules.EtcdAnswer{"learner": rules.IsLearner, "no leader": rules.HasNoLeader, "stopping": rules.IsStopping}
		s.send(state.MemberRefused{ID: s.dial(w[1]).ID, Answer: answers[w[2]]})
	}),
	says(`c(\d+) tells a caller its status(.*)`, func(s *story, w []string) {
		facts := s.memberStatus(s.dial(w[1]), w[2]).Facts
		facts.Leader = s.number(detail(w[2], "leader", "a"))
		s.send(state.MemberReported{ID: s.dial(w[1]).ID, Facts: facts})
	}),
	says(`a caller removes (\w+), which leaves (.+)`, func(s *story, w []string) {
		s.send(state.MembersListed{ClusterID: 1, Voters: s.memberIDs(w[2]), Confirmed: true, Removed: s.number(w[1])})
	}),
	says(`a caller gets (a confirmed list|a member's list|another cluster's list) of the voters (.+)`, func(s *story, w []string) {
		list := state.MembersListed{ClusterID: 1, Voters: s.memberIDs(w[2]), Confirmed: w[1] != "a member's list"}
		if w[1] == "another cluster's list" {
			list.ClusterID = 2
		}
		s.note("news: %v", s.view.IsNews(list))
		s.send(list)
	}),
	says(`the pod (\w+) (has|starts with) the UID (\w+)`, func(s *story, w []string) {
		listed := state.PodsListed{ID: firstJob[state.WatchPods](s), Endpoints: pods(w[1])}
		listed.Endpoints[0].PodUID = types.UID(w[3])
		if w[2] == "starts with" {
			listed.Advanced = []string{listed.Endpoints[0].Pod.Name}
		}
		s.send(listed)
	}),
	says(`the user accepts cluster (\d+)`, func(s *story, w []string) { s.send(state.EtcdAccepted{ClusterID: s.number(w[1])}) }),
	says(`a caller moves the leader`, func(s *story, _ []string) { s.send(state.RolesChanged{}) }),
	says(`a caller (begins|ceases) to defragment (\w+)`, func(s *story, w []string) {
		s.send(state.Defragmenting{Link: s.link(w[2]).ID, Ended: w[1] == "ceases"})
	}),
}

func (s *story) memberIDs(nodes string) (ids []uint64) {
	for node := range strings.FieldsSeq(nodes) {
		ids = append(ids, s.number(node))
	}
	return ids
}

// memberStatus is by default that of a voter in the cluster 1 that has a leader.
// Its ID is its node's name, read as hex.
func (s *story) memberStatus(dial state.Dial, details string) *state.MemberStatus {
	if strings.Contains(details, "refusal") {
		return nil
	}
	node := dial.Credentials.(state.EtcdCredentials).Endpoint.Node
	return &state.MemberStatus{
		Facts: state.Facts{
			ID: s.number(detail(details, "ID", node)), ClusterID: s.number(detail(details, "cluster", "1")), Term: s.number(detail(details, "term", "2")),
			Leaderless: strings.Contains(details, "no leader"), Learner: strings.Contains(details, "learner"),
		},
		Revision: int64(s.number(detail(details, "revision", "100"))), Confirmed: strings.Contains(details, "confirmed"),
	}
}
