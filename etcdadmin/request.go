package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file is the one way out for a request that changes or holds up a member.

// errUnprepared ends a step that has a request to send, and was given a report from
// before the lock and the proof. It never reaches the caller.
var errUnprepared = errors.New("the change has not been prepared")

type request func(context.Context, *etcdpool.EtcdClient) error

// send makes a short request of one member, and says what its failure means.
func (c *attempt) send(ctx context.Context, via *Member, do request) error {
	return c.sendWithin(clientv3.WithRequireLeader(ctx), sendLimit, via, do, c.explain)
}

// sendWithin makes one request of one member, under the lock if there is one. If
// the request itself fails, explain says what that means.
func (c *attempt) sendWithin(ctx context.Context, limit time.Duration, via *Member, do request, explain func(error) error) error {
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
		// Not %w: explain would take the lock's error for the request's.
		err = fmt.Errorf("gave up waiting for the answer: %s", lost.Error())
	}
	if err != nil {
		return explain(err)
	}
	return nil
}

// cover lets a request out only if the latest reading was a prepared one. It is then
// [hold.cover], also for an Admin with no lock.
func (c *attempt) cover(ctx context.Context, limit time.Duration) (_ context.Context, end func() error, _ error) {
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
	covered, end, err := c.hold.cover(ctx, limit)
	if err != nil {
		return nil, nil, c.notLocked(ctx, err)
	}
	return covered, end, nil
}

// notLocked says what a failure of the lock means. Nothing was sent.
func (c *attempt) notLocked(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, errLockRanOut): // It is still ours, but the report is too old to act on.
		return c.again(err)
	case errors.Is(err, ErrLocked), errors.Is(ctx.Err(), context.DeadlineExceeded):
		return c.notYet(err)
	default:
		return c.failed(err)
	}
}

// clientOf is the last step before a request. It fails if ctx has ended, as when
// a silent member has used up the time. At this point it is certain that nothing
// was sent, whereas a request that fails for the same reason has an unknown outcome.
func (c *attempt) clientOf(ctx context.Context, m *Member) (*etcdpool.EtcdClient, error) {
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
