package state_test

import (
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// memberSentences are what callers learn of etcd's members, and do to them.
var memberSentences = []sentence{
	says(`c(\d+) refuses a call: (.+)`, func(s *story, w []string) {
		answers := map[string]state.EtcdAnswer{"learner": state.IsLearner, "no leader": state.HasNoLeader, "stopping": state.IsStopping}
		s.send(state.MemberRefused{ID: s.dial(w[1]).ID, Answer: answers[w[2]]})
	}),
	says(`c(\d+) tells a caller its status(.*)`, func(s *story, w []string) {
		s.send(state.MemberReported{ID: s.dial(w[1]).ID, Facts: s.memberStatus(s.dial(w[1]), w[2]).Facts})
	}),
	says(`a caller removes all members but (.+)`, func(s *story, w []string) {
		var remaining []uint64
		for node := range strings.FieldsSeq(w[1]) {
			remaining = append(remaining, s.number(node))
		}
		s.send(state.MemberRemoved{Remaining: remaining})
	}),
	says(`a caller moves the leader`, func(s *story, _ []string) { s.send(state.RolesChanged{}) }),
	says(`a caller (begins|ceases) to defragment (\w+)`, func(s *story, w []string) {
		s.send(state.Defragmenting{Link: s.link(w[2]).ID, Ended: w[1] == "ceases"})
	}),
}

// memberStatus is by default that of a voter in the cluster 1, which a leads.
// Its ID is its node's name, read as hex.
func (s *story) memberStatus(dial state.Dial, details string) *state.MemberStatus {
	if strings.Contains(details, "refusal") {
		return nil
	}
	node := dial.Credentials.(state.EtcdCredentials).Endpoint.Node
	return &state.MemberStatus{
		Facts: state.Facts{
			ID: s.number(detail(details, "ID", node)), ClusterID: s.number(detail(details, "cluster", "1")),
			Leader: s.number(detail(details, "leader", "a")), Learner: strings.Contains(details, "learner"),
		},
		Revision: int64(s.number(detail(details, "revision", "100"))),
	}
}
