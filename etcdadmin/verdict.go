package etcdadmin

import (
	"fmt"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// Verdict says whether a change is safe, as of one report. A member of an idle cluster can
// be Healthy with a dead disk, since it has had nothing to write. So an [Admin] first makes
// a write of its own, and bases a change only on a report that was made after that write.
type Verdict struct {
	Allowed bool
	// Reason says why or why not. It holds no ports or timings.
	Reason string
}

// ChangeOption tells a verdict or a change what only the caller knows. An option
// that has no bearing on a call is ignored, so the same options can be passed to every call.
type ChangeOption func(*terms)

type terms struct {
	vouched, successors            []uint64
	withoutHandover, acceptsOutage bool
}

// WithAssumedHealthy counts these members as healthy if they could not be asked, for
// instance because their kubelets are dead. It has no effect on a member that is
// Unhealthy or has answered, nor on a report that is not Linearizable. Vouching for
// a member that is in fact down can cost the quorum.
func WithAssumedHealthy(ids ...uint64) ChangeOption {
	return func(t *terms) { t.vouched = append(t.vouched, ids...) }
}

// WithPreferredSuccessors names the members that should take over from a
// leader, best first. If none of them is a Healthy voter, another is chosen.
func WithPreferredSuccessors(ids ...uint64) ChangeOption {
	return func(t *terms) { t.successors = append(t.successors, ids...) }
}

// WithOptionalHandover lets [Admin.Remove] and [Admin.Restart] go on with a leader that cannot be
// reached, which stops writes until the others have elected a new one. A leader
// that answers still hands over first.
func WithOptionalHandover() ChangeOption {
	return func(t *terms) { t.withoutHandover = true }
}

func termsOf(options []ChangeOption) terms {
	var t terms
	for _, option := range options {
		if option != nil {
			option(&t)
		}
	}
	return t
}

func allow(format string, args ...any) Verdict {
	return Verdict{Allowed: true, Reason: fmt.Sprintf(format, args...)}
}

func deny(format string, args ...any) Verdict { return Verdict{Reason: fmt.Sprintf(format, args...)} }

const noQuorumSeen = "no quorum was seen: bring back a majority of the voters, or the paths to them"

// MayRemove says whether a member may be removed. A learner may be. A voter may be removed
// if there is a quorum and the healthy voters that remain are a majority of the new size.
// One of two voters may be removed only if both are healthy, and the last voter never. For
// a member that is not listed, the answer is yes if the report is Linearizable.
//
// No member may be removed while cluster IDs or member lists disagree, except that a
// member's own outdated list does not keep it from being removed.
//
// A caller that removes members by other means should first move leadership
// away: see [Report.NextLeader].
func (r Report) MayRemove(id uint64, options ...ChangeOption) Verdict {
	t, m := termsOf(options), r.memberWithID(id)
	voters, healthy := r.countVoters(t, id)
	switch conflict := r.conflict(id); {
	case conflict != "":
		return deny("%s", conflict)
	case m == nil && r.Linearizable:
		return allow("member %x is already gone", id)
	case m == nil:
		return deny("member %x is not listed, but no quorum confirmed the list", id)
	case m.Learner:
		return allow("member %x is a learner, and has no vote", id)
	case voters == 0:
		return deny("member %x is the last voter: add another first", id)
	case !r.Quorum:
		return deny(noQuorumSeen)
	case voters == 1 && !r.countsAsHealthy(m, t):
		return deny("member %x is %v, and going from two voters to one needs both healthy", id, m.Health)
	}
	return majorityOf(voters, healthy)
}

// MayAdd says whether the cluster may grow by a voter, at once or by way of a
// learner. It may if the healthy voters are a majority of the new size without
// the newcomer, or if the only voter is healthy. It may not without a quorum,
// while a member has never started, or while cluster IDs or member lists
// disagree. Before etcd 3.5.30 and 3.6.11 it may only if every voter is healthy,
// since etcd adds no member otherwise.
func (r Report) MayAdd(options ...ChangeOption) Verdict {
	t := termsOf(options)
	voters, healthy := r.countVoters(t, 0)
	ailing := r.filter(func(m Member) bool { return !m.Learner && !r.countsAsHealthy(&m, t) })
	strict := r.filter(func(m Member) bool { return !m.Learner && addsOnlyIfAllConnected.include(m.Version) })
	unstarted := slices.IndexFunc(r.Disagreements, func(d Disagreement) bool { return d.Kind == MemberNeverStarted })
	switch conflict := r.conflict(0); {
	case conflict != "":
		return deny("%s", conflict)
	case !r.Quorum:
		return deny(noQuorumSeen)
	case unstarted >= 0:
		return deny("member %x has never started: start it or remove it first", r.Disagreements[unstarted].MemberID)
	case voters == 1 && healthy == 1:
		return allow("the only voter is healthy")
	case len(ailing) > 0 && len(strict) > 0:
		return deny("member %x is %v, and etcd %s adds no member while a voter is down: repair or remove it first", ailing[0].ID, ailing[0].Health, printable.Name(strict[0].Version))
	}
	return majorityOf(voters+1, healthy)
}

// mayGainHealthyVoter says whether a healthy learner may be promoted.
func (r Report) mayGainHealthyVoter(t terms) Verdict {
	voters, healthy := r.countVoters(t, 0)
	return majorityOf(voters+1, healthy+1)
}

// NextLeader says who should lead once a member has gone. leaving is that member's ID, or 0 if no
// member is leaving. Among the other Healthy voters it chooses the first of
// [WithPreferredSuccessors], or else the present leader, or else the voter with the longest log.
// [WithAssumedHealthy] does not make a member eligible. The ID is 0 unless the verdict is Allowed.
func (r Report) NextLeader(leaving uint64, options ...ChangeOption) (uint64, Verdict) {
	if conflict := r.conflict(leaving); conflict != "" {
		return 0, deny("%s", conflict)
	}
	if !r.Quorum {
		return 0, deny(noQuorumSeen)
	}
	eligible := func(m *Member) bool { return m != nil && m.ID != leaving && m.isHealthyVoter() }
	for _, id := range termsOf(options).successors {
		if eligible(r.memberWithID(id)) {
			return id, allow("member %x is the first preferred successor that is a healthy voter", id)
		}
	}
	if eligible(r.memberWithID(r.Leader)) {
		return r.Leader, allow("member %x leads already", r.Leader)
	}
	var best *Member
	for i := range r.Members {
		if m := &r.Members[i]; eligible(m) && (best == nil || m.RaftIndex > best.RaftIndex) {
			best = m
		}
	}
	if best == nil {
		return 0, deny("no other voter is known to be healthy")
	}
	return best.ID, allow("member %x is a healthy voter, and none has a longer log", best.ID)
}

func majorityOf(voters, healthy int) Verdict {
	needed := voters/2 + 1
	if healthy < needed {
		return deny("%d of %d voters would be known to be healthy, and a quorum takes %d: repair or remove the others first", healthy, voters, needed)
	}
	return allow("%d of %d voters would be healthy, and a quorum takes %d", healthy, voters, needed)
}

// conflict returns why the report cannot be acted on, if the members disagree about the
// cluster's identity or its members. The list of the member that is leaving does not count: a
// member that is cut off from its peers keeps an old list for good, and removing it is the cure.
func (r Report) conflict(leaving uint64) string {
	if doubt := r.identityInDoubt(); doubt != "" {
		return doubt
	}
	for _, d := range r.Disagreements {
		if excused := leaving != 0 && d.MemberID == leaving && r.Linearizable; d.Kind == MemberListMismatch && !excused {
			return d.reason()
		}
	}
	return ""
}

// identityInDoubt returns why it is not known which etcd is the cluster's, or "". While there is
// doubt, no member's answer is trusted, not even an answer that shows that there is nothing to do.
func (r Report) identityInDoubt() string {
	for _, d := range r.Disagreements {
		switch d.Kind {
		case ClusterIDMismatch:
			return d.reason()
		case ClusterReplaced:
			return fmt.Sprintf("%s (%s); if it is the right one, call Pool.AcceptEtcd with the report's ClusterID", d.Message, d.Kind)
		case ClusterSplit:
			return fmt.Sprintf("%s (%s); stop the side that is wrong", d.Message, d.Kind)
		}
	}
	return ""
}

func (d Disagreement) reason() string {
	return fmt.Sprintf("the members disagree (%s): %s", d.Kind, d.Message)
}

// countVoters counts the voters other than leaving, and the healthy among them.
func (r Report) countVoters(t terms, leaving uint64) (voters, healthy int) {
	for i := range r.Members {
		if m := &r.Members[i]; !m.Learner && (leaving == 0 || m.ID != leaving) {
			voters++
			if r.countsAsHealthy(m, t) {
				healthy++
			}
		}
	}
	return voters, healthy
}

func (r Report) countsAsHealthy(m *Member, t terms) bool {
	return m.Health == Healthy || m.Health == Unknown && !m.Answered && r.Linearizable && slices.Contains(t.vouched, m.ID)
}
