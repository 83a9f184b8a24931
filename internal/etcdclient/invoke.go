package etcdclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// defragmentLimit bounds a defragmentation whose caller has set no deadline.
const defragmentLimit = 10 * time.Minute

// invoke makes a call on a node's member, or on any voter, in as many attempts
// as [state.EtcdAttempt] allows. They share the EtcdTimeout.
func (c *Client) invoke(ctx context.Context, node string, u etcdconn.Unary) error {
	var tried []state.ID
	var last error
	for number, limit := 1, c.EtcdTimeout; ; {
		call, err := c.begin(ctx, node, tried)
		if err != nil && len(tried) > 0 && ctx.Err() == nil {
			return last // It says more than that no voter is left.
		}
		if err != nil {
			return err
		}
		began := time.Now()
		answer, err := attempt(ctx, call, u, limit)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if node == state.AnyVoter {
			reportRefusal(call, answer)
		}
		last, limit = err, limit-time.Since(began)

		failure, failed := remoteerr.Find(err)
		switch (state.EtcdAttempt{
			Attempt: state.Attempt{
				Number: number, Repeatable: etcdconn.Repeatable(u.Request), MaybeSent: !failed || failure.MaybeSent,
				TimedOut: errors.Is(err, context.DeadlineExceeded), Superseded: call.Conn.Superseded(),
			},
			Answer: answer, AnyVoter: node == state.AnyVoter, OutOfTime: limit <= 0,
		}).Next() {
		case state.Repeat:
			number++
		case state.RepeatElsewhere:
			tried = append(tried, call.ID)
		default:
			return err
		}
	}
}

// attempt sends a request once. If it fails, answer says what the member said.
func attempt(caller context.Context, call *cluster.Call, u etcdconn.Unary, limit time.Duration) (answer state.EtcdAnswer, err error) {
	defer call.Release()
	if _, ok := u.Request.(*pb.DefragmentRequest); ok {
		call.Send(state.Defragmenting{Link: call.ID})
		defer call.Send(state.Defragmenting{Link: call.ID, Ended: true})
		limit = defragmentLimit
		if _, hasDeadline := caller.Deadline(); hasDeadline {
			limit = task.Never
		}
	}
	ctx, cancel := context.WithTimeout(caller, limit)
	defer cancel()

	maybeSent, err := call.Conn.Etcd.Invoke(ctx, u)
	if err == nil {
		call.Answered()
		reportReply(call, u)
		return state.NoAnswer, nil
	}
	if answer := etcdconn.AnswerOf(err); answer != state.NoAnswer {
		call.Answered()
		return answer, err
	}
	cause := call.Conn.Etcd.Cause(ctx, err)
	if cause == context.DeadlineExceeded { //nolint:errorlint // Only the bare one needs words.
		cause = fmt.Errorf("no answer within %v: %w", limit.Round(time.Millisecond), cause)
	}
	return state.NoAnswer, call.Fail(caller, cause, maybeSent)
}

// reportReply tells the machine what a caller's reply shows about the members.
func reportReply(call *cluster.Call, u etcdconn.Unary) {
	switch r := u.Reply.(type) {
	case *pb.StatusResponse:
		if facts := etcdconn.FactsOf(r); facts != call.Facts || call.Standing == state.Overdue {
			call.Send(state.MemberReported{ID: call.Use.Connection, Facts: facts})
		}
	case *pb.MemberRemoveResponse:
		var remaining []uint64
		for _, member := range r.GetMembers() {
			remaining = append(remaining, member.GetID())
		}
		call.Send(state.MemberRemoved{Remaining: remaining})
	case *pb.MemberPromoteResponse, *pb.MoveLeaderResponse:
		call.Send(state.RolesChanged{})
	}
}

// reportRefusal steers calls to any voter away from a member. It costs a probe,
// so it is not done for a caller who has named the member and will ask it again.
func reportRefusal(call *cluster.Call, answer state.EtcdAnswer) {
	if answer == state.IsLearner || answer == state.HasNoLeader {
		call.Send(state.MemberRefused{ID: call.Use.Connection, Answer: answer})
	}
}
