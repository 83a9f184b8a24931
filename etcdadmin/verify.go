package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
)

var errDataMoved = errors.New("a write came while the voters were being compared")

// Verification says whether the voters hold the same data.
type Verification struct {
	// Consistent is set if all of them do.
	Consistent bool
	// Odd holds the voters that differ from a majority. It is empty if the voters
	// differ and there is no majority.
	Odd []Member
	// Unchecked holds the learners, which etcd does not let be hashed.
	Unchecked []Member
	// Revision is the revision at which the voters were compared.
	Revision int64
}

// Verify compares the voters' revisions, and their hashes of their keys at one
// revision. Leases, users and alarms are not compared. A difference is a finding, not
// an error: remove the odd member, and then add another. Until a later call finds
// otherwise, this Admin's snapshots avoid a voter that was not in a majority.
//
// A member applies no write while it hashes, so the voters are asked one at a time,
// the leader last. Verify takes the same turn as [Admin.Defragment], and has the same
// time limit. All voters must answer, or the error is an [UnsafeError]. If a voter
// lags, or a compaction comes between their hashes, the error is a [NotYetError].
func (a *Admin) Verify(ctx context.Context, key types.NamespacedName) (Verification, error) {
	var result Verification
	var found suspects
	op := &operation{admin: a, key: key, what: "verify etcd's data", onDatabase: true}
	err := op.run(ctx, func(r Report) error {
		voters, err := op.votersToCompare(r)
		if err != nil {
			return err
		}
		compared, err := op.compare(ctx, r, voters)
		if err != nil {
			return err
		}
		sound := compared.agreeing()
		result = Verification{Consistent: len(sound) == len(voters), Revision: compared.revision, Unchecked: r.filter(func(m Member) bool { return m.Learner })}
		outvoted := r.filter(func(m Member) bool { return !m.Learner && !slices.Contains(sound, m.ID) })
		found = suspects{cluster: r.ClusterID, disputed: len(sound) <= len(voters)/2}
		if found.disputed {
			outvoted = voters
		} else {
			result.Odd = outvoted
		}
		for _, m := range outvoted {
			found.ids = append(found.ids, m.ID)
		}
		return nil
	})
	if err != nil {
		return Verification{}, err
	}
	a.memory.update(key, func(known *recollection) { known.suspects = found })
	return result, nil
}

// suspects are the voters that a verification did not find in a majority.
type suspects struct {
	cluster uint64
	ids     []uint64
	// disputed is set if there was no majority, so that any of them may be the sound one.
	disputed bool
}

// include reports whether a member of a later report is still suspect. If the verification
// found no majority, every voter is suspect. The user then chooses the right one by removing
// all the others, and the one that is left is no longer suspect.
func (s suspects) include(r Report, m Member) bool {
	left := r.filter(func(other Member) bool { return slices.Contains(s.ids, other.ID) })
	return s.cluster == r.ClusterID && slices.Contains(s.ids, m.ID) && (!s.disputed || len(left) > 1)
}

// votersToCompare returns the voters, with the leader last. It fails unless each
// voter is Healthy, or has answered and is Unhealthy because of a CORRUPT alarm.
func (op *operation) votersToCompare(r Report) ([]Member, error) {
	if conflict := r.conflict(0); conflict != "" {
		return nil, op.unsafe(conflict)
	}
	voters := r.voters()
	for _, m := range voters {
		switch {
		case m.Health == Healthy, m.Answered && errors.Is(m.Cause, errCorrupt):
		case m.Answered && m.Health == Unknown:
			return nil, op.notYet(fmt.Errorf("member %s: %w", m.label(), m.Cause))
		default:
			return nil, op.unsafe(notAllHealthy(m))
		}
	}
	slices.SortStableFunc(voters, r.leaderLast)
	return voters, nil
}

// compare reads every voter's position (see locate), and hashes the voters that are in step
// (see inStep). If any part of that fails, it returns the first failure.
func (op *operation) compare(ctx context.Context, r Report, voters []Member) (comparison, error) {
	compared, err := op.admin.locate(ctx, op.key, r, voters)
	if err != nil {
		return comparison{}, op.failed(err)
	}
	if m, lags := compared.lagging(); lags {
		op.nudge(ctx)
		return comparison{}, op.notYet(fmt.Errorf("member %s lags behind the others", m.label()))
	}
	inStep, revision := compared.inStep(), op.admin.revisionToHash(ctx, op.key, compared)
	for _, p := range inStep {
		reply, err := op.hashOf(ctx, &p.member, revision)
		if err != nil {
			return comparison{}, err
		}
		compared.note(p.member, revision, reply)
		switch first, latest := compared.digests[inStep[0].member.ID], compared.digests[p.member.ID]; {
		case latest.revision != compared.revision:
			return comparison{}, op.again(errDataMoved)
		case latest.compacted != first.compacted:
			return comparison{}, op.notYet(fmt.Errorf("members %s and %s have not compacted up to the same revision", inStep[0].member.label(), p.member.label()))
		}
	}
	// If all the hashes are equal but the revisions differ, writes began during the comparison, and the voters
	// differ only after the revision that was hashed. Compare again, so that the hashes include those writes.
	if len(compared.agreeing()) == len(voters) && compared.revisionsDiffer() {
		return comparison{}, op.again(errDataMoved)
	}
	return compared, nil
}

func (op *operation) hashOf(ctx context.Context, m *Member, revision int64) (reply *clientv3.HashKVResponse, err error) {
	err = op.sendWithin(ctx, noLimit, m, func(ctx context.Context, client *etcdpool.EtcdClient) (err error) {
		reply, err = client.HashKV(hint.Lengthy.On(ctx), m.Node, revision)
		return err
	}, func(err error) error {
		switch {
		case errors.Is(err, rpctypes.ErrFutureRev):
			return op.notYet(fmt.Errorf("member %s has gone back behind the revision meanwhile: %w", m.label(), err))
		case errors.Is(err, rpctypes.ErrCompacted):
			return op.notYet(fmt.Errorf("member %s has compacted the revision meanwhile: %w", m.label(), err))
		default:
			return op.failed(fmt.Errorf("member %s: %w", m.label(), err))
		}
	})
	return reply, err
}
