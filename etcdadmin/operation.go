package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	// maxReadings bounds how often one change reads the state. The pauses in
	// between double from firstPause, and add up to about 1.5 s.
	maxReadings = 6
	firstPause  = 50 * time.Millisecond
	// sendLimit bounds a short request. It outlasts etcd's own request timeout, 7 s by
	// default. It is the only bound on a handover of leadership that never completes.
	sendLimit = 10 * time.Second
)

var (
	errListUnconfirmed = errors.New("no quorum has confirmed the member list")
	errLeaderMoving    = errors.New("leadership is changing")
)

// operation is one call that changes a cluster.
type operation struct {
	admin *Admin
	key   types.NamespacedName
	what  string
	// onDatabase is set if the operation needs the databaseTurn as well as the changeTurn.
	onDatabase bool
	writes     testWrites
	// restarts is the member that the operation restarts, or 0.
	restarts uint64
	// cluster is etcd's cluster ID in the first report, and latest is the latest report.
	cluster uint64
	latest  Report
	// prepared is set once the call is known to have a request to send. From then on each inspection runs under
	// the lock, if there is one, and after the test writes that the field writes asks for. unproven is nil
	// unless those writes failed or missed a Healthy member in the latest inspection, and then it says why.
	prepared bool
	unproven error
	// outdated is set if another inspection may give a different result.
	outdated bool
	// lock is set once the Admin's lock has been taken.
	lock *heldLock
	// leftRunning is set if a member may still be working on a lengthy request that the call gave up on.
	leftRunning bool
}

// run takes the cluster's turn and calls step with fresh, linearizable reports until step succeeds,
// or fails in a way that another inspection will not cure. step sends at most one request that
// changes anything, except in RecoverSpace, which may repeat a compaction or disarm several alarms.
func (op *operation) run(ctx context.Context, step func(Report) error) error {
	kinds := []turnKind{changeTurn}
	if op.onDatabase {
		kinds = []turnKind{databaseTurn, changeTurn}
	}
	turn := op.admin.newTurn(op.key, op.what, kinds...)
	defer turn.end()
	err := op.repeat(ctx, turn, step)
	if !errors.Is(err, errUnprepared) {
		return err
	}
	op.prepared = true
	if op.admin.locker != nil {
		return op.repeatLocked(ctx, turn, step)
	}
	return op.repeat(ctx, turn, step)
}

// repeatLocked runs repeat under the Admin's lock. It leaves the lock to run out, instead of
// releasing it, if a request may still take effect or hold up a member, and after a panic.
func (op *operation) repeatLocked(ctx context.Context, turn *turn, step func(Report) error) (err error) {
	op.lock, err = takeLock(ctx, op.admin.locker, op.key)
	if err != nil {
		return op.notLocked(ctx, err)
	}
	err = op.repeat(ctx, turn, step)
	if _, unknown := errors.AsType[*OutcomeUnknownError](err); !unknown && !op.leftRunning {
		op.lock.release(ctx)
	}
	op.lock = nil
	return err
}

func (op *operation) repeat(ctx context.Context, turn *turn, step func(Report) error) (err error) {
	for reading := range maxReadings {
		if reading > 0 && !pauseFor(ctx, firstPause<<(reading-1)) {
			if errors.Is(ctx.Err(), context.Canceled) {
				return ctx.Err()
			}
			break
		}
		op.outdated = false
		err = op.once(ctx, turn, step)
		if _, refused := errors.AsType[*UnsafeError](err); refused && ctx.Err() != nil {
			return op.notYet(fmt.Errorf("the time ran out before the members had answered: %w", ctx.Err()))
		}
		if err == nil || !op.outdated {
			break
		}
	}
	return err
}

func (op *operation) once(ctx context.Context, turn *turn, step func(Report) error) error {
	r, err := op.read(ctx, turn)
	if err != nil {
		return err
	}
	op.latest = r
	if op.cluster == 0 {
		op.cluster = r.ClusterID
	}
	if err := op.sameCluster(r.ClusterID); err != nil {
		return op.unsafe(err.Error())
	}
	switch doubt := r.identityInDoubt(); {
	case doubt != "":
		return op.unsafe(doubt)
	case op.onlyStarts():
	case !r.Quorum:
		return op.unsafe(noQuorumSeen)
	case !r.Linearizable:
		return op.again(errListUnconfirmed)
	case r.Leader == 0:
		return op.again(errLeaderMoving)
	}
	err = step(r)
	// News of a change takes a moment to reach every member. So if the step was refused while the
	// members disagree about the list, the leader or a promotion, another inspection may allow it.
	if _, refused := err.(*UnsafeError); refused { //nolint:errorlint // One that is wrapped is from a user's function, which must not run again.
		op.outdated = r.disagrees(MemberListMismatch) || slices.ContainsFunc(r.Members, func(m Member) bool {
			return m.Answered && m.Health != Unhealthy && (m.Leader != r.Leader || errors.Is(m.Cause, errJustPromoted))
		})
	}
	return err
}

// onlyStarts reports whether the operation restarts a member that is down, while there is no quorum. That may be what
// brings the quorum back, so it must do without one, and without test writes.
func (op *operation) onlyStarts() bool {
	m := op.latest.memberWithID(op.restarts)
	return op.restarts != 0 && m != nil && m.isStopped() && !op.latest.Quorum
}

func (op *operation) sameCluster(id uint64) error {
	if id != op.cluster {
		return fmt.Errorf("the etcd cluster's ID went from %x to %x meanwhile: check that the change is still wanted", op.cluster, id)
	}
	return nil
}

// explain turns a request's error into the caller's. The outcome is unknown unless err proves that nothing changed.
func (op *operation) explain(err error) error {
	if failure, ok := remoteerr.Find(err); ok {
		if failure.MaybeSent {
			return op.unknown(err)
		}
		op.outdated = true // Nothing was sent, and the next inspection may choose another member.
		return err
	}
	is := func(answers ...error) bool {
		return slices.ContainsFunc(answers, func(answer error) bool { return errors.Is(err, answer) })
	}
	var answer rpctypes.EtcdError
	switch {
	case is(rpctypes.ErrNotLeader, rpctypes.ErrNoLeader, rpctypes.ErrLeaderChanged, rpctypes.ErrBadLeaderTransferee,
		rpctypes.ErrMemberNotFound, rpctypes.ErrMemberExist, rpctypes.ErrPeerURLExist, rpctypes.ErrMemberNotLearner):
		return op.again(err)
	case is(rpctypes.ErrMemberLearnerNotReady, rpctypes.ErrUnhealthy, rpctypes.ErrMemberNotEnoughStarted,
		rpctypes.ErrTooManyLearners, rpctypes.ErrTooManyRequests):
		return op.notYet(err)
	case errors.As(err, &answer) &&
		slices.Contains([]codes.Code{codes.InvalidArgument, codes.PermissionDenied, codes.Unauthenticated, codes.FailedPrecondition}, answer.Code()):
		return op.failed(err)
	}
	return op.unknown(err)
}

// again asks run to inspect again and repeat the step. After maxReadings, the caller gets the error returned here.
func (op *operation) again(cause error) error {
	op.outdated = true
	return op.notYet(cause)
}

func (op *operation) notYet(cause error) error {
	return &NotYetError{Name: op.key.String(), Change: op.what, Err: cause}
}

func (op *operation) unsafe(reason string) error {
	return &UnsafeError{Name: op.key.String(), Change: op.what, Reason: reason}
}

func (op *operation) unknown(cause error) error {
	return &OutcomeUnknownError{Name: op.key.String(), Change: op.what, Err: cause}
}

func (op *operation) failed(cause error) error {
	return fmt.Errorf("cluster %s: cannot %s: %w", op.key, op.what, cause)
}

// pauseFor reports whether d passed before ctx ended.
func pauseFor(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Every request that changes or holds up a member is sent through the functions below.

// errUnprepared stops a step from sending a request on the strength of the first inspection, if the change
// needs the lock or test writes (see proof.go). run then takes the lock and makes the writes, as needed,
// inspects again and repeats the step. The caller never sees this error.
var errUnprepared = errors.New("the change has not been prepared")

type request func(context.Context, *etcdpool.EtcdClient) error

// send makes a short request of one member, and says what its failure means.
func (op *operation) send(ctx context.Context, via *Member, do request) error {
	return op.sendWithin(clientv3.WithRequireLeader(ctx), sendLimit, via, do, op.explain)
}

// sendWithin makes one request of one member, under the lock if there is one. If
// the request itself fails, explain says what that means.
func (op *operation) sendWithin(ctx context.Context, limit time.Duration, via *Member, do request, explain func(error) error) error {
	client, err := op.clientOf(ctx, via)
	if err != nil {
		return err
	}
	covered, end, err := op.cover(ctx, limit)
	if err != nil {
		return err
	}
	defer func() { _ = end() }() // In case of a panic.
	err = do(covered, client)
	if limit == noLimit && err != nil && (covered.Err() != nil || errors.Is(err, remoteerr.ErrConnection)) {
		op.leftRunning = true
	}
	if lost := end(); lost != nil && errors.Is(err, context.Canceled) {
		// Do not wrap lost with %w: explain would mistake the lock's error for the request's error.
		err = fmt.Errorf("gave up waiting for the answer: %s", lost.Error())
	}
	if err != nil {
		return explain(err)
	}
	return nil
}

// cover returns the context for one request. It fails unless the latest report was made under
// the lock, if the Admin has one, and after the test writes, if op.writes asks for any. It then
// acts as [heldLock.cover] does or, for an Admin with no lock, only applies the limit.
func (op *operation) cover(ctx context.Context, limit time.Duration) (_ context.Context, end func() error, _ error) {
	switch {
	case !op.prepared && (op.admin.locker != nil || op.writes != testWrites{}):
		return nil, nil, errUnprepared
	case isForbidden(op.unproven):
		return nil, nil, op.failed(op.unproven)
	case op.unproven != nil && !op.onlyStarts():
		return nil, nil, op.again(op.unproven)
	case op.admin.locker == nil:
		ctx, cancel := withLimit(ctx, limit)
		return ctx, func() error { cancel(); return nil }, nil
	}
	covered, end, err := op.lock.cover(ctx, limit)
	if err != nil {
		return nil, nil, op.notLocked(ctx, err)
	}
	return covered, end, nil
}

// notLocked says what a failure of the lock means. Nothing was sent.
func (op *operation) notLocked(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, errLockRanOut): // We still hold the lock, but the report is too old to act on.
		return op.again(err)
	case errors.Is(err, ErrLocked), errors.Is(ctx.Err(), context.DeadlineExceeded):
		return op.notYet(err)
	default:
		return op.failed(err)
	}
}

// clientOf returns m's client, just before a request is sent. It fails if ctx has ended, as when the
// inspection has used up the time waiting for a silent member. The caller then learns that nothing was
// sent. If the request were left to fail on the ended context, its outcome would count as unknown.
func (op *operation) clientOf(ctx context.Context, m *Member) (*etcdpool.EtcdClient, error) {
	client, err := op.admin.pool.EtcdMember(ctx, op.key, m.Node)
	switch {
	case err != nil:
		return nil, err
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, op.notYet(fmt.Errorf("reading the state left no time for the request: %w", ctx.Err()))
	case ctx.Err() != nil:
		return nil, op.failed(ctx.Err())
	}
	return client, nil
}
