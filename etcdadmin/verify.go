package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/lengthy"
)

var errLeaderLags = errors.New("the leader has applied less than another voter")

// Verification says whether the voters hold the same data.
type Verification struct {
	// Consistent is set if all of them do.
	Consistent bool
	// Odd holds the voters that differ from a majority. It is empty if the voters
	// differ and there is no majority.
	Odd []Member
	// Unchecked holds the learners, which etcd does not let be hashed.
	Unchecked []Member
	// Revision is the one at which they were compared.
	Revision int64
}

// Verify compares the voters' hashes of their keys at one revision. Leases, users
// and alarms are not compared. A difference is a finding, not an error: replace
// the odd member.
//
// A member applies no write while it hashes, so they are asked one at a time and
// the leader last, with the turn and the time limit of [Admin.Defragment]. All
// voters must answer and follow the leader, or the error is an [UnsafeError].
//
// If a voter lags, or they have not compacted up to the same revision, the error
// is a [NotYetError]. But voters that have applied the same log and have
// different revisions differ. Only those that are at the same entry have a say in
// which is odd, so on a busy cluster it may take another call to name one.
//
// On a cluster that is compacted up to its latest revision, etcd may give hashes
// that do not compare until the next write.
func (a *Admin) Verify(ctx context.Context, key types.NamespacedName) (Verification, error) {
	var result Verification
	c := &attempt{admin: a, key: key, what: "verify etcd's data", onDatabase: true}
	err := c.run(ctx, func(r Report) error {
		voters, unsafe := r.votersToHash()
		if unsafe != "" {
			return c.unsafe(unsafe)
		}
		positions, err := c.locate(ctx, voters)
		if err != nil {
			return err
		}
		result.Unchecked = r.filter(func(m Member) bool { return m.Learner })
		result.Revision = positions[len(voters)-1].revision
		if revisions := diverged(positions); revisions != nil {
			result.Odd = outvoted(voters, revisions)
			return nil
		}
		if slices.ContainsFunc(positions, func(p position) bool { return p.revision > result.Revision }) {
			return c.again(errLeaderLags) // Its revision would leave a part of another's data out.
		}
		hashes, err := c.hash(ctx, voters, result.Revision)
		if err != nil {
			return err
		}
		result.Consistent, result.Odd = len(tally(hashes)) == 1, outvoted(voters, hashes)
		return nil
	})
	if err != nil {
		return Verification{}, err
	}
	return result, nil
}

// votersToHash returns the voters, with the leader last, or why it is unsafe to
// start. One with a CORRUPT alarm is welcome.
func (r Report) votersToHash() (voters []Member, unsafe string) {
	if conflict := r.conflict(0); conflict != "" {
		return nil, conflict
	}
	voters = r.filter(func(m Member) bool { return !m.Learner })
	for _, m := range voters {
		if !m.Answered || m.Leader != r.Leader {
			return nil, notAllHealthy(m)
		}
	}
	slices.SortStableFunc(voters, r.leaderLast)
	return voters, ""
}

// position is how far a member has come.
type position struct {
	member   uint64
	revision int64
	// index is the log entry that revision is known to be the result of, or 0.
	index uint64
}

// locate asks each voter for its status twice. A status has the revision from
// before its indexes. So if the second has nothing committed beyond what the first
// had applied, its revision is exactly that entry's.
func (c *attempt) locate(ctx context.Context, voters []Member) (positions []position, err error) {
	for _, m := range voters {
		client, err := c.clientOf(ctx, &m)
		if err != nil {
			return nil, err
		}
		first, err := client.Status(ctx, m.Node)
		if err != nil {
			return nil, c.failed(err)
		}
		second, err := client.Status(ctx, m.Node)
		if err != nil {
			return nil, c.failed(err)
		}
		p := position{member: m.ID, revision: second.Header.GetRevision()}
		if second.RaftIndex == first.RaftAppliedIndex {
			p.index = second.RaftIndex
		}
		positions = append(positions, p)
	}
	return positions, nil
}

// diverged returns the revisions of the members at one index, if those differ.
func diverged(positions []position) map[uint64]int64 {
	for _, at := range positions {
		revisions := map[uint64]int64{}
		for _, p := range positions {
			if p.index != 0 && p.index == at.index {
				revisions[p.member] = p.revision
			}
		}
		if len(tally(revisions)) > 1 {
			return revisions
		}
	}
	return nil
}

// hash returns each voter's hash at a revision.
func (c *attempt) hash(ctx context.Context, voters []Member, revision int64) (map[uint64]uint32, error) {
	hashes, compacted := map[uint64]uint32{}, int64(0)
	for i, m := range voters {
		reply, err := c.hashOf(ctx, &m, revision)
		if err != nil {
			return nil, err
		}
		if i > 0 && reply.CompactRevision != compacted {
			return nil, c.notYet(fmt.Errorf("members %s and %s have not compacted up to the same revision", voters[0].label(), m.label()))
		}
		hashes[m.ID], compacted = reply.Hash, reply.CompactRevision
	}
	return hashes, nil
}

func (c *attempt) hashOf(ctx context.Context, m *Member, revision int64) (reply *clientv3.HashKVResponse, err error) {
	err = c.sendWithin(ctx, noLimit, m, func(ctx context.Context, client *etcdpool.EtcdClient) (err error) {
		// A member answers a linearizable call once it has caught up. If it has not, the hash says so.
		catchingUp, cancel := context.WithTimeout(ctx, m.Latency+c.admin.grace)
		_, _ = client.MemberList(catchingUp)
		cancel()

		reply, err = client.HashKV(lengthy.Mark(ctx), m.Node, revision)
		return err
	}, func(err error) error {
		switch {
		case errors.Is(err, rpctypes.ErrFutureRev):
			return c.notYet(fmt.Errorf("member %s lags behind the leader: %w", m.label(), err))
		case errors.Is(err, rpctypes.ErrCompacted):
			return c.notYet(fmt.Errorf("member %s has compacted the revision meanwhile: %w", m.label(), err))
		default:
			return c.failed(fmt.Errorf("member %s: %w", m.label(), err))
		}
	})
	return reply, err
}

// tally counts how many members have each value.
func tally[T int64 | uint32](values map[uint64]T) map[T]int {
	counts := map[T]int{}
	for _, value := range values {
		counts[value]++
	}
	return counts
}

// outvoted returns the voters whose value is known and differs from one that a
// majority of all voters has.
func outvoted[T int64 | uint32](voters []Member, values map[uint64]T) (odd []Member) {
	for usual, count := range tally(values) {
		for _, m := range voters {
			if value, known := values[m.ID]; count > len(voters)/2 && known && value != usual {
				odd = append(odd, m)
			}
		}
	}
	slices.SortFunc(odd, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return odd
}
