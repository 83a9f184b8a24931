package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// defragmentFloor is the least gain that is worth a defragmentation.
const defragmentFloor = 256 << 10

// DefragmentOption changes a default of [Admin.Defragment].
type DefragmentOption func(*defragmentRule)

type defragmentRule struct {
	percent  int
	size     int64
	handOver bool
}

// futileDefragmentations records, by member ID, each member's latest
// defragmentation if it gained nothing. A freshly defragmented file can still hold
// megabytes of free pages, and only trying shows whether free space can be gained.
type futileDefragmentations map[uint64]futileDefragmentation

// futileDefragmentation has the file's size after the defragmentation, and the space that had seemed free before it.
type futileDefragmentation struct{ size, gain int64 }

// gain returns how much smaller a defragmentation should make a voter's file.
func (futile futileDefragmentations) gain(r Report, m Member) int64 {
	gain := r.freeSpace(m)
	if futile.isFresh(m) {
		gain -= futile[m.ID].gain
	}
	return gain
}

// isFresh reports whether a member's file still has about the size that a futile defragmentation left.
func (futile futileDefragmentations) isFresh(m Member) bool {
	last, tried := futile[m.ID]
	return tried && max(m.DBSize-last.size, last.size-m.DBSize) < defragmentFloor
}

func (r Report) isFull() bool {
	return slices.ContainsFunc(r.Alarms, func(a Alarm) bool { return a.Type == AlarmNoSpace })
}

// freeSpace returns how much of a voter's file is unused.
func (r Report) freeSpace(m Member) int64 {
	free := m.DBSize - m.DBSizeInUse
	if r.isFull() {
		// m.DBSizeInUse may be too high. etcd counts the pages that a compaction has freed only at a later
		// write, and a full cluster makes no writes. Only the member that served the compaction has
		// written, so its size in use is current. All voters hold the same data, so estimate m's size in
		// use from the smallest that any voter reports, plus a tenth for differences in the files' layout.
		for _, other := range r.voters() {
			free = max(free, m.DBSize-other.DBSizeInUse*11/10)
		}
	}
	return free
}

// WithThresholds makes a member due once at least percent of its database file
// is unused and the file has at least size bytes. The defaults are 45 and 100
// MiB. However low they are, a member with less than 256 KiB to gain is not
// due.
func WithThresholds(percent int, size int64) DefragmentOption {
	return func(r *defragmentRule) { r.percent, r.size = percent, size }
}

// WithHandover moves leadership to another voter before the leader is defragmented, so that
// writes go on meanwhile. A sole voter is defragmented without a handover.
func WithHandover() DefragmentOption { return func(r *defragmentRule) { r.handOver = true } }

// DefragmentResult says what a call to [Admin.Defragment] did.
type DefragmentResult struct {
	// Member is the member that was defragmented, as it was beforehand. It is nil
	// if none was due.
	Member *Member
	// Remaining is how many more members were due. Call again unless it is 0.
	Remaining int
}

// Defragment defragments at most one member. Of the members that are due (see
// [WithThresholds]) it takes the one with the largest file, but leaves the leader
// until last. It skips learners, since etcd does not let them be defragmented. It also
// skips a member if this Admin has just tried in vain to gain the same space from it.
//
// The member serves nothing meanwhile, so all members must be Healthy and agree
// on the cluster's ID and members, or the error is an [UnsafeError]. Even so, a
// cluster of one or two voters stalls. The call blocks until the member has
// finished, or until ctx's deadline, or for 10 min if there is none. etcd
// carries on if the caller gives up or the reply is lost: that is an
// [OutcomeUnknownError], and further calls are unsafe until the member answers
// again. During this Admin's [Admin.Snapshot] of the cluster the error is a
// [NotYetError].
//
// While there is a NOSPACE alarm the thresholds do not apply, and every voter
// with space to gain is due. [Admin.RecoverSpace] cures that alarm.
func (a *Admin) Defragment(ctx context.Context, key types.NamespacedName, options ...DefragmentOption) (DefragmentResult, error) {
	const change = "defragment etcd"
	rule := defragmentRule{percent: 45, size: 100 << 20}
	for _, option := range options {
		option(&rule)
	}
	if rule.percent < 0 || rule.percent > 100 || rule.size < 0 {
		return DefragmentResult{}, fmt.Errorf("cluster %s: cannot %s at %d%% and %d bytes: give 0 to 100 percent and a size that is not negative", key, change, rule.percent, rule.size)
	}

	var result DefragmentResult
	op := &operation{admin: a, key: key, what: change, onDatabase: true, writes: ofVoters}
	err := op.run(ctx, func(r Report) error {
		due, unsafe := rule.plan(r, a.memory.of(key).futile)
		if unsafe != "" {
			return op.unsafe(unsafe)
		}
		if len(due) == 0 {
			return nil
		}
		m := &due[0]
		if _, err := op.checkRestartNote(ctx, r, 0); err != nil {
			return err
		}
		// The leader is last in due, so if m is the leader, no other member is due. The new leader
		// will therefore not need a defragmentation, and a second handover, of its own.
		if next, verdict := r.NextLeader(m.ID); rule.handOver && m.ID == r.Leader && verdict.Allowed {
			if err := op.handOver(ctx, m, next); err != nil {
				return err
			}
			return op.again(errLeaderMoving)
		}
		if _, err := op.defragment(ctx, r, m); err != nil {
			return err
		}
		result = DefragmentResult{Member: m, Remaining: len(due) - 1}
		return nil
	})
	return result, err
}

// defragment defragments m. It reports whether that freed less than defragmentFloor, and records this in the
// Admin's memory.
func (op *operation) defragment(ctx context.Context, r Report, m *Member) (futile bool, err error) {
	var size int64
	err = op.sendWithin(ctx, noLimit, m, func(ctx context.Context, client *etcdpool.EtcdClient) error {
		if _, err := client.Defragment(ctx, m.Node); err != nil {
			return err
		}
		if after, err := client.Status(ctx, m.Node); err == nil { // The defragmentation has succeeded even if this fails.
			size, futile = after.DbSize, m.DBSize-after.DbSize < defragmentFloor
		}
		return nil
	}, func(err error) error {
		err = fmt.Errorf("member %s: %w", m.label(), err)
		if answer, ok := status.FromError(err); ok && answer.Code() == codes.Unknown && !errors.Is(err, remoteerr.ErrConnection) {
			// The member itself has reported a failure, such as a full disk. op.explain would make that an
			// OutcomeUnknownError, which invites the caller to retry at once and so to stall the member again.
			return op.failed(err)
		}
		return op.explain(err)
	})
	if err != nil {
		return false, err
	}
	op.admin.memory.update(op.key, func(known *recollection) {
		all := futileDefragmentations{}
		maps.Copy(all, known.futile)
		maps.DeleteFunc(all, func(id uint64, _ futileDefragmentation) bool { return id == m.ID || r.memberWithID(id) == nil })
		if futile {
			all[m.ID] = futileDefragmentation{size: size, gain: r.freeSpace(*m)}
		}
		known.futile = all
	})
	return futile, nil
}

// plan returns the members that are due, in order, or why it is unsafe to start.
func (rule defragmentRule) plan(r Report, futile futileDefragmentations) (due []Member, unsafe string) {
	if conflict := r.conflict(0); conflict != "" {
		return nil, conflict
	}
	for _, m := range r.Members {
		if m.Health != Healthy {
			return nil, notAllHealthy(m)
		}
	}
	for _, m := range r.voters() {
		if gain := futile.gain(r, m); gain >= defragmentFloor && (r.isFull() || m.DBSize >= rule.size && gain*100 >= m.DBSize*int64(rule.percent)) {
			due = append(due, m)
		}
	}
	slices.SortStableFunc(due, func(a, b Member) int { return cmp.Or(r.leaderLast(a, b), cmp.Compare(b.DBSize, a.DBSize)) })
	return due, ""
}

func notAllHealthy(m Member) string {
	return fmt.Sprintf("member %s is %v; wait until all are Healthy, or remove it", m.label(), m.Health)
}

func (r Report) leaderLast(a, b Member) int { return trueFirst(a.ID != r.Leader, b.ID != r.Leader) }

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}
