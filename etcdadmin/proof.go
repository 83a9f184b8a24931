package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// This file has the calls by which members prove that they work.
//
// An idle cluster hides a dead disk and a learner's cut link. So a change first puts
// new entries in the log, and then inspects. Only a member that has stored and applied
// them is Healthy in that report.

// proof is what the members must have stored before a request is sent. The zero value
// is for a request that counts on none of them.
type proof struct {
	// entries is how many new entries of the log.
	entries int
	// database is set if they must also have written to their database, which may be on
	// another disk than the log.
	database bool
}

var (
	// ofVoters has one entry, because a voter's linearizable read shows the rest: that it
	// has stored the entry, and that the leader hears it.
	ofVoters = proof{entries: 1}
	// forMembership adds the database. A member acknowledges entries while that hangs,
	// until it comes to a change of membership.
	forMembership = proof{entries: 1, database: true}
	// forPromotion makes up for the read that a learner does not serve. Its index also
	// follows while its own messages are lost, or while its latest write hangs. But once
	// it has applied more entries than a leader sends unacknowledged, it has stored and
	// acknowledged one.
	forPromotion = proof{entries: maxUnacknowledged + 1, database: true}
)

// entriesAtOnce keeps many entries to a few round trips, and under any usual limit on streams.
const entriesAtOnce = 64

// healthKey need not exist. It is the key that "etcdctl endpoint health" reads.
const healthKey = "health"

// catchUp returns nil once a voter has applied all that a quorum had committed when
// the call began. It makes a linearizable read, which is one on every release.
func catchUp(ctx context.Context, client *etcdpool.EtcdClient) error {
	_, err := client.Get(ctx, healthKey, clientv3.WithCountOnly())
	if isForbidden(err) { // etcd checks permissions after it has caught up.
		return nil
	}
	return err
}

func isForbidden(err error) bool {
	return errors.Is(err, rpctypes.ErrPermissionDenied) || errors.Is(err, rpctypes.ErrUserEmpty)
}

func isLearnersRefusal(err error) bool {
	return err != nil && rpctypes.ErrorDesc(err) == rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner)
}

// read inspects, after the writes of the proof if the attempt is prepared. It sets
// unproven if the report has a Healthy member that may have had nothing to store.
func (c *operation) read(ctx context.Context, turn *turn) (Report, error) {
	c.unproven = nil
	if c.prepared && c.proof.entries > 0 {
		c.unproven = c.appendEntries(ctx, c.proof.entries)
	}
	if !c.prepared || !c.proof.database || c.unproven != nil {
		return turn.inspect(ctx)
	}
	asked := c.latest.filter(func(m Member) bool { return m.Health == Healthy })
	failures := make([]error, len(asked))
	var calls sync.WaitGroup
	for i, m := range asked {
		calls.Go(func() { failures[i] = c.commitDatabase(ctx, m) })
	}
	calls.Wait()

	r, err := turn.inspect(ctx)
	for _, m := range r.filter(func(m Member) bool { return m.Health == Healthy }) {
		if i := slices.IndexFunc(asked, func(before Member) bool { return before.ID == m.ID }); i < 0 {
			c.unproven = fmt.Errorf("member %s has only just become healthy", m.label())
		} else if failures[i] != nil {
			c.unproven = fmt.Errorf("member %s could not be made to write its database: %w", m.label(), failures[i])
		}
	}
	return r, err
}

// commitDatabase has a member write its database file. One that hangs at that serves no
// read afterwards. A member does so before it sends a snapshot, also under an alarm, when
// it takes no write. So this begins a snapshot, and drops it.
func (c *operation) commitDatabase(ctx context.Context, m Member) error {
	ctx, cancel := context.WithTimeout(ctx, c.admin.patience(m.Latency))
	defer cancel()
	client, err := c.admin.pool.EtcdMember(ctx, c.key, m.Node)
	if err != nil {
		return err
	}
	stream, err := client.SnapshotWithVersion(ctx) // It returns with the first chunk.
	switch {
	case isLearnersRefusal(err): // Only etcd 3.4 refuses. It changes its membership without writing the file.
		return nil
	case err != nil:
		return err
	}
	return stream.Snapshot.Close()
}

// nudge appends an entry if that may be all that a member needs to count. One that has
// caught up by a snapshot reports its old applied index until it applies another entry.
func (c *operation) nudge(ctx context.Context) {
	if slices.ContainsFunc(c.latest.Members, func(m Member) bool { return m.RaftAppliedIndex < m.RaftIndex }) {
		_ = c.appendEntries(ctx, 1) // The next call finds out whether it has helped.
	}
}

// appendEntries puts entries in the log, through a voter that was Healthy in the latest
// reading. Listing the alarms makes one, and changes nothing.
func (c *operation) appendEntries(ctx context.Context, count int) error {
	voters := c.latest.filter(Member.isHealthyVoter)
	if len(voters) == 0 {
		return errors.New("no voter was healthy a moment ago")
	}
	via := &voters[0]
	if leader := c.latest.memberWithID(c.latest.Leader); leader != nil && leader.Health == Healthy {
		via = leader // Another's disk may be the one that has stalled, with the quorum intact.
	}
	client, err := c.admin.pool.EtcdMember(ctx, c.key, via.Node)
	if err == nil {
		calls, ctx := errgroup.WithContext(clientv3.WithRequireLeader(ctx))
		calls.SetLimit(entriesAtOnce)
		for range count {
			calls.Go(func() error {
				ctx, cancel := context.WithTimeout(ctx, c.admin.patience(via.Latency))
				defer cancel()
				_, err := client.AlarmList(ctx)
				return err
			})
		}
		err = calls.Wait()
	}
	if err != nil {
		return fmt.Errorf("member %s could not add an entry to the log: %w", via.label(), err)
	}
	return nil
}
