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
	proof      proof
	// cluster is etcd's cluster ID in the first report, and latest is the latest report.
	cluster uint64
	latest  Report
	// prepared is set once the call is known to have a request to send. From then on each inspection runs under
	// the lock, if there is one, and after the test writes that the field proof asks for. unproven is nil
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
func (c *operation) run(ctx context.Context, step func(Report) error) error {
	kinds := []turnKind{changeTurn}
	if c.onDatabase {
		kinds = []turnKind{databaseTurn, changeTurn}
	}
	turn := c.admin.newTurn(c.key, c.what, kinds...)
	defer turn.end()
	err := c.repeat(ctx, turn, step)
	if !errors.Is(err, errUnprepared) {
		return err
	}
	c.prepared = true
	if c.admin.locker != nil {
		return c.repeatLocked(ctx, turn, step)
	}
	return c.repeat(ctx, turn, step)
}

// repeatLocked runs repeat under the Admin's lock. It leaves the lock to run out, instead of
// releasing it, if a request may still take effect or hold up a member, and after a panic.
func (c *operation) repeatLocked(ctx context.Context, turn *turn, step func(Report) error) (err error) {
	c.lock, err = takeLock(ctx, c.admin.locker, c.key)
	if err != nil {
		return c.notLocked(ctx, err)
	}
	err = c.repeat(ctx, turn, step)
	if _, unknown := errors.AsType[*OutcomeUnknownError](err); !unknown && !c.leftRunning {
		c.lock.release(ctx)
	}
	c.lock = nil
	return err
}

func (c *operation) repeat(ctx context.Context, turn *turn, step func(Report) error) (err error) {
	for reading := range maxReadings {
		if reading > 0 && !pauseFor(ctx, firstPause<<(reading-1)) {
			if errors.Is(ctx.Err(), context.Canceled) {
				return ctx.Err()
			}
			break
		}
		c.outdated = false
		err = c.once(ctx, turn, step)
		if _, refused := errors.AsType[*UnsafeError](err); refused && ctx.Err() != nil {
			return c.notYet(fmt.Errorf("the time ran out before the members had answered: %w", ctx.Err()))
		}
		if err == nil || !c.outdated {
			break
		}
	}
	return err
}

func (c *operation) once(ctx context.Context, turn *turn, step func(Report) error) error {
	r, err := c.read(ctx, turn)
	if err != nil {
		return err
	}
	c.latest = r
	if c.cluster == 0 {
		c.cluster = r.ClusterID
	}
	if err := c.sameCluster(r.ClusterID); err != nil {
		return c.unsafe(err.Error())
	}
	switch doubt := r.identityInDoubt(); {
	case doubt != "":
		return c.unsafe(doubt)
	case !r.Quorum:
		return c.unsafe(noQuorumSeen)
	case !r.Linearizable:
		return c.again(errListUnconfirmed)
	case r.Leader == 0:
		return c.again(errLeaderMoving)
	}
	err = step(r)
	// News of a change takes a moment to reach every member. So if the step was refused while the
	// members disagree about the list, the leader or a promotion, another inspection may allow it.
	if refusal := (*UnsafeError)(nil); errors.As(err, &refusal) {
		c.outdated = r.disagrees(MemberListMismatch) || slices.ContainsFunc(r.Members, func(m Member) bool {
			return m.Answered && m.Health != Unhealthy && (m.Leader != r.Leader || errors.Is(m.Cause, errJustPromoted))
		})
	}
	return err
}

func (c *operation) sameCluster(id uint64) error {
	if id != c.cluster {
		return fmt.Errorf("the etcd cluster's ID went from %x to %x meanwhile: check that the change is still wanted", c.cluster, id)
	}
	return nil
}

// explain turns a request's error into the caller's. The outcome is unknown unless err proves that nothing changed.
func (c *operation) explain(err error) error {
	if failure, ok := remoteerr.Find(err); ok {
		if failure.MaybeSent {
			return c.unknown(err)
		}
		c.outdated = true // Nothing was sent, and the next inspection may choose another member.
		return err
	}
	is := func(answers ...error) bool {
		return slices.ContainsFunc(answers, func(answer error) bool { return errors.Is(err, answer) })
	}
	var answer rpctypes.EtcdError
	switch {
	case is(rpctypes.ErrNotLeader, rpctypes.ErrNoLeader, rpctypes.ErrLeaderChanged, rpctypes.ErrBadLeaderTransferee,
		rpctypes.ErrMemberNotFound, rpctypes.ErrMemberExist, rpctypes.ErrPeerURLExist, rpctypes.ErrMemberNotLearner):
		return c.again(err)
	case is(rpctypes.ErrMemberLearnerNotReady, rpctypes.ErrUnhealthy, rpctypes.ErrMemberNotEnoughStarted,
		rpctypes.ErrTooManyLearners, rpctypes.ErrTooManyRequests):
		return c.notYet(err)
	case errors.As(err, &answer) &&
		slices.Contains([]codes.Code{codes.InvalidArgument, codes.PermissionDenied, codes.Unauthenticated, codes.FailedPrecondition}, answer.Code()):
		return c.failed(err)
	}
	return c.unknown(err)
}

// again asks run to inspect again and repeat the step. After maxReadings, the caller gets the error returned here.
func (c *operation) again(cause error) error {
	c.outdated = true
	return c.notYet(cause)
}

func (c *operation) notYet(cause error) error {
	return &NotYetError{Name: c.key.String(), Change: c.what, Err: cause}
}

func (c *operation) unsafe(reason string) error {
	return &UnsafeError{Name: c.key.String(), Change: c.what, Reason: reason}
}

func (c *operation) unknown(cause error) error {
	return &OutcomeUnknownError{Name: c.key.String(), Change: c.what, Err: cause}
}

func (c *operation) failed(cause error) error {
	return fmt.Errorf("cluster %s: cannot %s: %w", c.key, c.what, cause)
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
func (c *operation) send(ctx context.Context, via *Member, do request) error {
	return c.sendWithin(clientv3.WithRequireLeader(ctx), sendLimit, via, do, c.explain)
}

// sendWithin makes one request of one member, under the lock if there is one. If
// the request itself fails, explain says what that means.
func (c *operation) sendWithin(ctx context.Context, limit time.Duration, via *Member, do request, explain func(error) error) error {
	client, err := c.clientOf(ctx, via)
	if err != nil {
		return err
	}
	covered, end, err := c.cover(ctx, limit)
	if err != nil {
		return err
	}
	defer func() { _ = end() }() // In case of a panic.
	err = do(covered, client)
	if limit == noLimit && err != nil && (covered.Err() != nil || errors.Is(err, remoteerr.ErrConnection)) {
		c.leftRunning = true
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
// the lock, if the Admin has one, and after the test writes, if c.proof asks for any. It then
// acts as [heldLock.cover] does or, for an Admin with no lock, only applies the limit.
func (c *operation) cover(ctx context.Context, limit time.Duration) (_ context.Context, end func() error, _ error) {
	switch {
	case !c.prepared && (c.admin.locker != nil || c.proof != proof{}):
		return nil, nil, errUnprepared
	case isForbidden(c.unproven):
		return nil, nil, c.failed(c.unproven)
	case c.unproven != nil:
		return nil, nil, c.again(c.unproven)
	case c.admin.locker == nil:
		ctx, cancel := withLimit(ctx, limit)
		return ctx, func() error { cancel(); return nil }, nil
	}
	covered, end, err := c.lock.cover(ctx, limit)
	if err != nil {
		return nil, nil, c.notLocked(ctx, err)
	}
	return covered, end, nil
}

// notLocked says what a failure of the lock means. Nothing was sent.
func (c *operation) notLocked(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, errLockRanOut): // We still hold the lock, but the report is too old to act on.
		return c.again(err)
	case errors.Is(err, ErrLocked), errors.Is(ctx.Err(), context.DeadlineExceeded):
		return c.notYet(err)
	default:
		return c.failed(err)
	}
}

// clientOf returns m's client, just before a request is sent. It fails if ctx has ended, as when the
// inspection has used up the time waiting for a silent member. The caller then learns that nothing was
// sent. If the request were left to fail on the ended context, its outcome would count as unknown.
func (c *operation) clientOf(ctx context.Context, m *Member) (*etcdpool.EtcdClient, error) {
	client, err := c.admin.pool.EtcdMember(ctx, c.key, m.Node)
	switch {
	case err != nil:
		return nil, err
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, c.notYet(fmt.Errorf("reading the state left no time for the request: %w", ctx.Err()))
	case ctx.Err() != nil:
		return nil, c.failed(ctx.Err())
	}
	return client, nil
}
