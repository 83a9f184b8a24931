package etcdclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// defragmentLimit bounds a defragmentation whose caller has set no deadline.
const defragmentLimit = 10 * time.Minute

// invocation is one call, through all its attempts.
type invocation struct {
	*Client
	node  string
	unary etcdconn.Unary

	number int           // the attempt's number, not counting attempts that a member answered
	left   time.Duration // what remains of the EtcdTimeout
	tried  []state.ID
	last   error
	// refusal is the latest transient answer, such as "no leader". transients counts such answers.
	refusal    error
	transients int
}

// invoke makes a call on a node's member, or on any voter, in as many attempts as [rules.EtcdAttempt] allows. All the
// attempts share one EtcdTimeout, except that a lengthy call, such as a defragmentation, has a limit of its own.
func (c *Client) invoke(ctx context.Context, node string, u etcdconn.Unary) error {
	ctx = c.options.Budget.Begin(ctx)
	i := invocation{Client: c, node: node, unary: u, number: 1, left: c.options.EtcdTimeout}
	again, err := i.try(ctx)
	for again && i.refusal == nil {
		again, err = i.try(ctx)
	}
	if !again {
		return err
	}

	// A member has given a transient refusal, and the call is repeated in the hope of a better answer. If time runs out
	// meanwhile, the connection is not at fault, so the caller gets the refusal instead of a timeout.
	repeats, cancel := c.cluster.Clock().WithTimeout(ctx, cluster.Allow(ctx, i.left))
	defer cancel()
	for again {
		again, err = i.try(repeats)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return i.refusal
	}
	return err
}

// try makes one attempt, and reports whether another is to follow.
func (i *invocation) try(ctx context.Context) (again bool, err error) {
	call, err := i.begin(ctx, i.node, i.tried)
	if err != nil && len(i.tried) > 0 && ctx.Err() == nil {
		return false, i.last // The last attempt's error is more useful than "no voter is left".
	}
	if err != nil {
		return false, err
	}
	since := call.Clock().Start()
	i.left = cluster.Allow(ctx, i.left)
	answer, err := i.attempt(ctx, call, i.unary, i.left)
	if err == nil || ctx.Err() != nil {
		return false, err
	}
	i.last, i.left = err, i.left-since.Elapsed()
	// Each report to the machine causes a probe. So once this call has had a transient refusal, it does not report "no
	// leader" for a member that is already known to have none.
	if i.node == state.AnyVoter && (i.transients == 0 || answer != rules.HasNoLeader || !call.Facts.Leaderless) {
		reportRefusal(call, answer)
	}
	if answer.Transient() {
		i.refusal = err
		i.transients++
	}

	tried := append(slices.Clip(i.tried), call.ID)
	failure, failed := remoteerr.Find(err)
	next := rules.EtcdAttempt{
		Attempt: rules.Attempt{
			Number: i.number, Repeatable: etcdconn.Repeatable(i.unary.Request), MaybeSent: !failed || failure.MaybeSent,
			TimedOut: errors.Is(err, context.DeadlineExceeded), Superseded: call.Conn.Superseded(),
		},
		Answer: answer, Transients: i.transients, OutOfTime: i.left <= 0,
		AnyVoter: i.node == state.AnyVoter, LastVoter: i.cluster.Snapshot().Choose(state.AnyVoter, tried) == nil,
	}.Next()
	switch {
	case next == rules.RepeatElsewhere:
		i.tried = tried
	case next == rules.Repeat && answer.Transient():
		i.tried = nil
		return i.pause(ctx, rules.TransientPause(len(tried)))
	case next == rules.Repeat:
		i.number++
	default:
		return false, err
	}
	return true, err
}

// pause waits before the next attempt, and reports whether there is time for one.
func (i *invocation) pause(ctx context.Context, d time.Duration) (again bool, err error) {
	if d < i.left {
		task.Pause(ctx, d, i.cluster.Context().Done())
	}
	i.left -= d
	if errors.Is(ctx.Err(), context.Canceled) {
		return false, ctx.Err()
	}
	return ctx.Err() == nil && i.left > 0, i.last
}

// attempt sends a request once. If it fails, answer says what the member said.
func (c *Client) attempt(caller context.Context, call *cluster.Call, u etcdconn.Unary, limit time.Duration) (answer rules.EtcdAnswer, err error) {
	defer call.Release()
	if _, ok := u.Request.(*pb.StatusRequest); ok && call.Facts.Listing != state.Listed && hint.SkipUnlisted.In(caller) {
		call.Abandon()
		return rules.OtherAnswer, hint.ErrUnlisted
	}
	setBy := "Options.EtcdTimeout"
	if _, ok := u.Request.(*pb.DefragmentRequest); ok || hint.Lengthy.In(caller) {
		call.Send(state.Defragmenting{Link: call.ID})
		defer call.Send(state.Defragmenting{Link: call.ID, Ended: true})
		limit, setBy = defragmentLimit, "the limit for a lengthy call that has no deadline"
		if _, hasDeadline := caller.Deadline(); hasDeadline {
			limit = task.Never
		}
	}
	ctx, cancel := call.Clock().WithTimeout(caller, limit)
	defer cancel()

	maybeSent, err := call.Conn.Etcd.Invoke(ctx, u)
	if err == nil {
		call.Answered()
		c.reportReply(call, u)
		return rules.NoAnswer, nil
	}
	if answer := etcdconn.AnswerOf(err); answer != rules.NoAnswer {
		call.Answered()
		return answer, err
	}
	cause := call.Conn.Etcd.Cause(ctx, err)
	if cause == context.DeadlineExceeded { //nolint:errorlint // Only the unwrapped error lacks an explanation.
		cause = fmt.Errorf("no complete answer within %v (%s): %w", limit.Round(time.Millisecond), setBy, cause)
	}
	return rules.NoAnswer, call.Fail(caller, cause, maybeSent)
}

// The functions below tell the machine what callers' calls show about the members. Telling it takes the cluster's lock,
// so a reply is reported only if the machine would learn something from it.

func (c *Client) reportReply(call *cluster.Call, u etcdconn.Unary) {
	facts, tells := etcdconn.FactsOf(u)
	if _, isStatus := u.Reply.(*pb.StatusResponse); !isStatus && facts.ID != call.Facts.ID {
		// Behind etcd's gRPC proxy, each reply may come from a different member. Ignore the facts if the reply is not
		// from this link's member.
		tells = false
	}
	if tells && (call.Facts.With(facts) != call.Facts || call.Responsiveness == state.Overdue) {
		call.Send(state.MemberReported{ID: call.Use.Connection, Facts: facts})
	}
	if tells && !facts.Leaderless && !facts.Learner && call.Conn.Etcd.Behind() {
		// The member's revision was lower than on the previous connection, which may mean a restore. A probe needs a
		// quorum to decide that, and this reply shows that there is a leader. Probe now, before new writes raise the
		// revision and hide the restore.
		call.RequestProbe()
	}
	if list, tells := etcdconn.ListOf(u, call.Endpoint.Lists); tells && c.cluster.Snapshot().IsNews(list) {
		call.Send(list)
	}
	switch u.Reply.(type) {
	case *pb.MemberPromoteResponse, *pb.MoveLeaderResponse:
		call.Send(state.RolesChanged{})
	}
}

// reportRefusal tells the machine that a member is a learner or has no leader, so that calls for any voter avoid that
// member. A report causes a probe, so reportRefusal is not used for a call that names its member: such a call would go
// to the same member anyway.
func reportRefusal(call *cluster.Call, answer rules.EtcdAnswer) {
	if answer == rules.IsLearner || answer == rules.HasNoLeader {
		call.Send(state.MemberRefused{ID: call.Use.Connection, Answer: answer})
	}
}
