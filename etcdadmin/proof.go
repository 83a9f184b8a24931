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
// An idle cluster writes nothing, so a member with a dead disk, or a learner that is cut off
// from the leader, can look healthy. So a change first puts new entries in the log, and then
// inspects. Only a member that has stored and applied them is Healthy in that report.

// testWrites describes the test writes that the members must have stored before a request is
// sent. The zero value is for a request whose safety does not depend on any member's health.
type testWrites struct {
	// entries is how many new entries to add to the log.
	entries int
	// database is set if the members must also write to their database, which
	// may be on another disk than the log.
	database bool
}

var (
	// ofVoters needs only one entry. A voter's linearizable read then shows that
	// the voter has stored the entry, and that the leader hears from the voter.
	ofVoters = testWrites{entries: 1}
	// forMembership also checks the database. A member whose database hangs goes on
	// acknowledging entries, and stops only when it comes to a change of membership.
	forMembership = testWrites{entries: 1, database: true}
	// forPromotion makes up for the linearizable read that a learner does not serve. A learner's
	// index advances even while its messages to the leader are lost, or while its latest write hangs.
	// But a leader sends at most maxUnacknowledged appends without hearing back. So a learner that
	// has applied more new entries than that must have stored and acknowledged at least one of them.
	forPromotion = testWrites{entries: maxUnacknowledged + 1, database: true}
)

// entriesAtOnce is enough to add many entries in a few round trips, and is below any usual limit on streams.
const entriesAtOnce = 64

// healthKey need not exist. It is the key that "etcdctl endpoint health" reads.
const healthKey = "health"

// catchUp returns nil once a voter has applied all that a quorum had committed when the call began. It
// reads a key, because that is linearizable on every etcd release, whereas listing the members is not.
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

// read inspects the cluster. If the operation is prepared, read first makes the writes that its proof asks
// for. It sets op.unproven if the writes failed, or if the report has a Healthy member that they did not test.
func (op *operation) read(ctx context.Context, turn *turn) (Report, error) {
	op.unproven = nil
	if op.prepared && op.writes.entries > 0 {
		op.unproven = op.appendEntries(ctx, op.writes.entries)
	}
	if !op.prepared || !op.writes.database || op.unproven != nil {
		return turn.inspect(ctx)
	}
	asked := op.latest.filter(func(m Member) bool { return m.Health == Healthy })
	failures := make([]error, len(asked))
	var calls sync.WaitGroup
	for i, m := range asked {
		calls.Go(func() { failures[i] = op.commitDatabase(ctx, m) })
	}
	calls.Wait()

	r, err := turn.inspect(ctx)
	for _, m := range r.filter(func(m Member) bool { return m.Health == Healthy }) {
		if i := slices.IndexFunc(asked, func(before Member) bool { return before.ID == m.ID }); i < 0 {
			op.unproven = fmt.Errorf("member %s has only just become healthy", m.label())
		} else if failures[i] != nil {
			op.unproven = fmt.Errorf("member %s could not be made to write its database: %w", m.label(), failures[i])
		}
	}
	return r, err
}

// commitDatabase makes a member write its database file. If that write hangs, the member serves no
// more reads, which the next inspection sees. A member writes the file before it sends a snapshot,
// even when an alarm makes it refuse other writes. So commitDatabase begins a snapshot, and drops it.
func (op *operation) commitDatabase(ctx context.Context, m Member) error {
	ctx, cancel := op.admin.withTimeout(ctx, op.admin.patience(m.Latency))
	defer cancel()
	client, err := op.admin.pool.EtcdMember(ctx, op.key, m.Node)
	if err != nil {
		return err
	}
	stream, err := client.SnapshotWithVersion(ctx) // It returns with the first chunk.
	switch {
	case isLearnersRefusal(err): // Only a learner on 3.4 refuses, and 3.4 changes membership without this write.
		return nil
	case err != nil:
		return err
	}
	return stream.Snapshot.Close()
}

// nudge appends an entry to the log if some member's applied index is behind. A member that has caught up from a
// snapshot reports its old applied index until it applies another entry, so one entry may be all that it needs.
func (op *operation) nudge(ctx context.Context) {
	if slices.ContainsFunc(op.latest.Members, func(m Member) bool { return m.RaftAppliedIndex < m.RaftIndex }) {
		_ = op.appendEntries(ctx, 1) // The next call finds out whether it has helped.
	}
}

// appendEntries puts count entries in the log, through a voter that was Healthy in the
// latest report. Each request to list the alarms adds one entry, and changes nothing.
func (op *operation) appendEntries(ctx context.Context, count int) error {
	via, err := op.latest.healthyVoter()
	if err != nil {
		return err
	}
	client, err := op.admin.pool.EtcdMember(ctx, op.key, via.Node)
	if err == nil {
		calls, ctx := errgroup.WithContext(clientv3.WithRequireLeader(ctx))
		calls.SetLimit(entriesAtOnce)
		for range count {
			calls.Go(func() error {
				ctx, cancel := op.admin.withTimeout(ctx, op.admin.patience(via.Latency))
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
