package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// This file finds the voters whose data differs, for Verify and for Snapshot.
// If a voter has lost writes, or has writes that the others lack, its revision
// shows that. Any other damage shows in its hash.

// comparison is what is known of some voters' data.
type comparison struct {
	positions []position
	// revision is the latest revision that all the members in step have reached. inStep defines "in step".
	revision int64
	// digests holds the hashes by member ID, for the members that have been hashed.
	digests map[uint64]digest
}

// position ties a member's revision to its log index. Undamaged members that have applied the same log
// entries have the same revision. A busy member applies more entries while it is being asked, so its revision
// and index cannot be read at one instant. position therefore holds two bounds instead of one exact pair.
type position struct {
	member Member
	// The member had reached early.revision after applying at most early.index entries of the
	// log. It had reached no more than late.revision after applying at least late.index entries.
	early, late point
}

type point struct {
	index    uint64
	revision int64
}

// digest is a hash of the history between two revisions.
type digest struct {
	compacted, revision int64
	hash                uint32
}

// lacksWritesOf reports whether p has a lower revision than q although it has applied at least as much of the log.
func (p position) lacksWritesOf(q position) bool {
	return p.late.index >= q.early.index && p.late.revision < q.early.revision
}

func (p position) differsFrom(q position) bool { return p.lacksWritesOf(q) || q.lacksWritesOf(p) }

func (c comparison) revisionsDiffer() bool {
	return slices.ContainsFunc(c.positions, func(p position) bool { return slices.ContainsFunc(c.positions, p.differsFrom) })
}

// lagging returns a member that is too far behind another for their revisions to compare.
func (c comparison) lagging() (_ Member, found bool) {
	for _, p := range c.positions {
		if slices.ContainsFunc(c.positions, func(q position) bool { return p.late.index < q.early.index }) {
			return p.member, true
		}
	}
	return Member{}, false
}

// inStep returns the positions of the members that are "in step". A member is in step if a majority
// of all the positions, its own included, do not differ from its position (see differsFrom).
func (c comparison) inStep() (kept []position) {
	for _, p := range c.positions {
		if fitting := slices.DeleteFunc(slices.Clone(c.positions), p.differsFrom); len(fitting) > len(c.positions)/2 {
			kept = append(kept, p)
		}
	}
	return kept
}

// agreeing returns the IDs of the members that are in step and whose hash has a majority among the
// hashes of the same range of revisions. A member that is in step and was not hashed counts as agreeing.
func (c comparison) agreeing() (ids []uint64) {
	for _, p := range c.inStep() {
		own, hashed := c.digests[p.member.ID]
		margin := 0
		for _, other := range c.digests {
			if other == own {
				margin++
			} else if other.compacted == own.compacted && other.revision == own.revision {
				margin--
			}
		}
		if margin > 0 || !hashed {
			ids = append(ids, p.member.ID)
		}
	}
	return ids
}

// isConfirmed reports whether another member has the same hash as m.
func (c comparison) isConfirmed(m Member) bool {
	for id, other := range c.digests {
		if own, hashed := c.digests[m.ID]; hashed && id != m.ID && other == own {
			return true
		}
	}
	return false
}

// note records a member's reply to a request for its hash at a revision.
func (c comparison) note(m Member, asked int64, reply *clientv3.HashKVResponse) {
	c.digests[m.ID] = digest{compacted: reply.CompactRevision, revision: cmp.Or(asked, reply.Header.GetRevision()), hash: reply.Hash}
}

// locate begins a comparison by reading the positions of some voters. Voters that
// fail to answer are left out, and the error of the first such voter is returned.
func (a *Admin) locate(ctx context.Context, key types.NamespacedName, r Report, voters []Member) (comparison, error) {
	positions, errs := make([]position, len(voters)), make([]error, len(voters))
	onEach := func(do func(*position, *etcdpool.EtcdClient) error) {
		var calls sync.WaitGroup
		for i, m := range voters {
			if errs[i] != nil {
				continue
			}
			positions[i].member = m
			calls.Go(func() {
				var client *etcdpool.EtcdClient
				if client, errs[i] = a.pool.EtcdMember(ctx, key, m.Node); errs[i] == nil {
					errs[i] = do(&positions[i], client)
				}
			})
		}
		calls.Wait()
	}
	// To answer a status request, etcd reads its revision first and its log indexes afterwards. So when it read
	// the revision, it had applied no more than the committed index of the same status. That pair is early. It had
	// also applied at least the applied index of any previous status, so late is made from two statuses in a row.
	onEach(func(p *position, client *etcdpool.EtcdClient) error {
		status, err := statusOf(ctx, client, r, p.member)
		if err == nil {
			p.early = point{status.RaftIndex, status.Header.GetRevision()}
		}
		return err
	})
	onEach(func(p *position, client *etcdpool.EtcdClient) error {
		if r.Quorum {
			bounded, cancel := a.withTimeout(ctx, p.member.Latency+a.grace)
			_ = catchUp(bounded, client) // If this fails, the applied index shows how far the member has come.
			cancel()
		}
		first, err := statusOf(ctx, client, r, p.member)
		if err != nil {
			return err
		}
		second, err := statusOf(ctx, client, r, p.member)
		if err == nil {
			p.late = point{first.RaftAppliedIndex, second.Header.GetRevision()}
		}
		return err
	})

	c := comparison{digests: map[uint64]digest{}}
	for i, p := range positions {
		if errs[i] == nil {
			c.positions = append(c.positions, p)
		}
	}
	c.revision = c.commonRevision()
	return c, cmp.Or(errs...)
}

// commonRevision returns the lowest revision of the members in step, or of all if none is. It is 0 with no members.
func (c comparison) commonRevision() (revision int64) {
	positions := c.inStep()
	if len(positions) == 0 {
		positions = c.positions
	}
	for i, p := range positions {
		if i == 0 || p.late.revision < revision {
			revision = p.late.revision
		}
	}
	return revision
}

// statusOf returns m's status. It fails if m's node now leads to a different member than it did in the report.
func statusOf(ctx context.Context, client *etcdpool.EtcdClient, r Report, m Member) (*clientv3.StatusResponse, error) {
	status, err := client.Status(ctx, m.Node)
	switch {
	case err != nil:
		return nil, fmt.Errorf("member %s: %w", m.label(), err)
	case status.Header.GetClusterId() != r.ClusterID || status.Header.GetMemberId() != m.ID:
		return nil, fmt.Errorf("node %s no longer leads to member %s: try again", m.Node, m.label())
	}
	return status, nil
}

// revisionToHash returns the revision to pass to HashKV so that members hash their data afresh. That is
// normally c.revision. But a member that is asked for the revision that it has compacted up to does not
// read its data: it returns the hash that it stored at that compaction. So if the compaction has reached
// c.revision, the result is 0, which asks for the latest revision and makes the member read its data.
func (a *Admin) revisionToHash(ctx context.Context, key types.NamespacedName, c comparison) int64 {
	if inStep := c.inStep(); len(inStep) > 0 && a.hasCompacted(ctx, key, inStep[0].member, c.revision-1) {
		return 0
	}
	return c.revision
}

// hasCompacted reports whether a member is known to have discarded a revision.
func (a *Admin) hasCompacted(ctx context.Context, key types.NamespacedName, m Member, revision int64) bool {
	client, err := a.pool.EtcdMember(ctx, key, m.Node)
	if err == nil {
		_, err = client.Get(ctx, healthKey, clientv3.WithRev(revision), clientv3.WithSerializable(), clientv3.WithCountOnly())
	}
	return errors.Is(err, rpctypes.ErrCompacted)
}
