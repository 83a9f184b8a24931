package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
)

// This file chooses the member that a snapshot comes from.

// hashLimit is the most data that is hashed for a snapshot. A member applies no write
// meanwhile, and this much takes about a tenth of a second.
const hashLimit = 100 << 20

const chooseAMember = "to take it all the same, choose a member (FromMember, or the command's --member)"

// source is the member that a snapshot is read from.
type source struct {
	member Member
	// sound is set if nothing shows that its data differs from the cluster's, and
	// crossChecked if another member also has the same hash.
	sound, crossChecked bool
}

// snapshotSource returns the member to read from, which is the chosen one unless that is nil.
func (c *operation) snapshotSource(ctx context.Context, r Report, chosen *uint64) (source, error) {
	answering := r.answering()
	if chosen != nil {
		switch m := r.memberWithID(*chosen); {
		case m == nil:
			return source{}, c.failed(fmt.Errorf("member %x: %w", *chosen, errNotListed))
		case !m.Answered || r.isForeign(*m):
			return source{}, c.failed(fmt.Errorf("member %s: %w", m.label(), m.Cause))
		}
	} else if doubt := r.snapshotInDoubt(); doubt != "" {
		return source{}, c.unsafe(doubt + "; " + chooseAMember)
	}

	suspects := c.admin.memory.of(c.key).suspects
	candidates := slices.DeleteFunc(slices.Clone(answering), func(m Member) bool { return slices.Contains(m.Alarms, AlarmCorrupt) || suspects.include(r, m) })
	compared := c.admin.compareLightly(ctx, c.key, r, candidates)
	// Where some are damaged, one that was not compared is no safe way out. A learner never
	// is compared, and may have its data from one of them.
	if agreeing := compared.agreeing(); len(agreeing) < len(compared.positions) {
		candidates = slices.DeleteFunc(candidates, func(m Member) bool {
			_, hashed := compared.digests[m.ID]
			return !slices.Contains(agreeing, m.ID) || !hashed && len(compared.digests) > 0
		})
	} else if len(candidates) < len(answering) {
		candidates = slices.DeleteFunc(candidates, func(m Member) bool { return m.Learner })
	}
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return source{}, ctx.Err()
	case ctx.Err() != nil:
		return source{}, c.notYet(fmt.Errorf("choosing a member left no time for it: %w", ctx.Err()))
	case chosen != nil:
		m, sound := *r.memberWithID(*chosen), slices.ContainsFunc(candidates, func(m Member) bool { return m.ID == *chosen })
		return source{member: m, sound: sound, crossChecked: sound && compared.isConfirmed(m)}, nil
	case len(candidates) > 0:
		m := r.bestSource(candidates, compared)
		return source{member: m, sound: true, crossChecked: compared.isConfirmed(m)}, nil
	case len(answering) > 0:
		return source{}, c.unsafe("every member that answers is corrupt, or has data that no majority shares; if that has been repaired, verify the data again; " + chooseAMember)
	default:
		return source{}, c.unsafe("every member is silent or of another cluster; bring a sound one back first")
	}
}

// bestSource chooses among sound members. A tie spares the leader.
func (r Report) bestSource(candidates []Member, compared comparison) Member {
	return slices.MinFunc(candidates, func(a, b Member) int {
		return cmp.Or(
			trueFirst(a.isHealthyVoter(), b.isHealthyVoter()),
			trueFirst(compared.isConfirmed(a), compared.isConfirmed(b)),
			cmp.Compare(b.RaftAppliedIndex, a.RaftAppliedIndex),
			r.leaderLast(a, b),
		)
	})
}

// answering returns the members that have answered for the report's cluster.
func (r Report) answering() []Member {
	return r.filter(func(m Member) bool { return m.Answered && !r.isForeign(m) })
}

func (r Report) isForeign(m Member) bool {
	return slices.ContainsFunc(r.Disagreements, func(d Disagreement) bool { return d.Kind == ClusterIDMismatch && d.Node == m.Node })
}

// snapshotInDoubt returns why the members that answer may not be the cluster's. Unlike
// a change, a snapshot can do with a stray member beside them, if they outnumber all
// strays and the pool does not take the strays for the cluster.
func (r Report) snapshotInDoubt() string {
	strays := 0
	for _, d := range r.Disagreements {
		if d.Kind == ClusterIDMismatch {
			strays++
		}
	}
	switch {
	case r.disagrees(ClusterSplit) || r.disagrees(ClusterReplaced):
		return r.identityInDoubt()
	case strays > 0 && (len(r.answering()) <= strays || r.Quorum && !r.Linearizable):
		return "the nodes that answer are of different etcd clusters; take the wrong ones out of the route"
	default:
		return ""
	}
}

// compareLightly compares the voters among some members, at little cost to them. A
// snapshot is most needed when things fail, so it leaves out what it cannot find out.
func (a *Admin) compareLightly(ctx context.Context, key types.NamespacedName, r Report, members []Member) comparison {
	// Beside a quorum, one that lags would hold up the others, and have them compared on old data.
	voters := slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return m.Learner || r.Quorum && m.Health != Healthy })
	if len(voters) < 2 || r.disagrees(ClusterSplit) {
		return comparison{}
	}
	slices.SortStableFunc(voters, r.leaderLast)
	compared, _ := a.locate(ctx, key, r, voters)
	large := slices.ContainsFunc(voters, func(m Member) bool { return m.DBSizeInUse > hashLimit })
	var revision int64
	if !large {
		revision = a.revisionToHash(ctx, key, compared)
	} else if revision = a.compactionRevision(ctx, key, voters[0]); revision == 0 {
		return compared
	}
	for _, p := range compared.inStep() {
		var reply *clientv3.HashKVResponse
		client, err := a.pool.EtcdMember(ctx, key, p.member.Node)
		if err == nil {
			reply, err = client.HashKV(ctx, p.member.Node, revision)
		}
		if err == nil {
			compared.note(p.member, revision, reply)
		}
		// A member that has no stored hash reads its data, and its reply then begins at that
		// compaction. If the compaction is still running, the others have none either.
		if large && (err != nil || reply.CompactRevision == revision) {
			break
		}
	}
	return compared
}

// compactionRevision returns the revision that a member has last compacted up to, or 0.
// etcd tells it only to a watch that begins before it.
func (a *Admin) compactionRevision(ctx context.Context, key types.NamespacedName, m Member) int64 {
	ctx, cancel := context.WithTimeout(ctx, a.patience(m.Latency))
	defer cancel()
	client, err := a.pool.EtcdMember(ctx, key, m.Node)
	if err != nil || !a.hasCompacted(ctx, key, m, 1) { // The watch would read the whole history.
		return 0
	}
	return (<-client.Watch(ctx, healthKey, clientv3.WithRev(1))).CompactRevision
}
