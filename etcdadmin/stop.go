package etcdadmin

import (
	"cmp"
	"slices"
)

// WithAcceptedOutage lets a voter be stopped although etcd then serves nothing until it is back, which is so in a
// cluster of one or two voters. It never allows a stop that would be safe once another member is repaired. It also
// lets [Admin.Restart] go on while an alarm keeps it from noting the restart in etcd.
func WithAcceptedOutage() ChangeOption {
	return func(t *terms) { t.acceptsOutage = true }
}

// MayStop says whether a member may be away for a while, as for a restart. A learner may be. A voter may be if the other
// healthy voters are a majority of all voters. That is stricter than [Report.MayRemove], since a member that is stopped
// still counts towards the size of the quorum. A member that is down may also be if there is no quorum. While there is
// one that the healthy voters do not account for, the member may be part of it, behind something that refuses.
//
// One or two voters cannot do without any of them, so there a stop needs [WithAcceptedOutage]. No member may be stopped
// while cluster IDs or the other members' lists disagree.
//
// A report does not show a member that has been told to stop and still runs. [Admin.Restart] knows of those too.
func (r Report) MayStop(id uint64, options ...ChangeOption) Verdict {
	t, m := termsOf(options), r.memberWithID(id)
	others, healthy := r.countVoters(t, id)
	switch conflict := r.conflict(id); {
	case conflict != "":
		return deny("%s", conflict)
	case m == nil:
		return deny("member %x is not listed", id)
	case m.isStopped() && (!r.Quorum || healthy > (others+1)/2):
		return allow("member %x is down already", id)
	case m.Learner:
		return allow("member %x is a learner, and has no vote", id)
	case !r.Quorum:
		return deny(noQuorumSeen)
	case others > 1 || healthy < others:
		return majorityOf(others+1, healthy)
	case t.acceptsOutage:
		return allow("etcd has an outage until member %x is back, and the caller has accepted that", id)
	default:
		return deny("stopping one of %d voters means an outage until it is back: grow to three voters, or pass WithAcceptedOutage", others+1)
	}
}

// NextToStop says which of these members to stop next, and gives [Report.MayStop]'s verdict on it. Broken members come
// first, since stopping them costs least, then the one in [Report.Restarting], which holds up the others, then learners
// and followers, and the leader last, so that leadership moves once. Ties go to the earlier argument. IDs that are not listed are ignored.
//
// The ID is 0 if the stop is refused, unless [WithAcceptedOutage] is all that it lacks.
func (r Report) NextToStop(ids ...uint64) (uint64, Verdict) {
	listed := slices.DeleteFunc(slices.Clone(ids), func(id uint64) bool { return r.memberWithID(id) == nil })
	if len(listed) == 0 {
		return 0, deny("none of the %d members that were given is listed", len(ids))
	}
	id := slices.MinFunc(listed, func(a, b uint64) int { return r.stopOrder(*r.memberWithID(a), *r.memberWithID(b)) })
	if !r.MayStop(id, WithAcceptedOutage()).Allowed {
		return 0, r.MayStop(id)
	}
	return id, r.MayStop(id)
}

func (r Report) stopOrder(a, b Member) int {
	return cmp.Or(
		trueFirst(a.isStopped(), b.isStopped()),
		trueFirst(a.Health == Unhealthy, b.Health == Unhealthy),
		trueFirst(a.Health == Unknown, b.Health == Unknown),
		trueFirst(a.ID == r.Restarting, b.ID == r.Restarting),
		trueFirst(a.Learner, b.Learner),
		r.leaderLast(a, b),
	)
}
