package etcdconn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// defragmentLimit bounds a defragmentation whose caller has set no deadline.
const defragmentLimit = 10 * time.Minute

// unary is one call that clientv3 makes. gRPC leaves its messages untyped.
type unary struct {
	method         string
	request, reply any
	options        []grpc.CallOption
}

// invoke makes a call on a node's member, or on any voter. It tries again, on a
// new connection or another voter, only if that cannot apply a change twice.
func (c *Conn) invoke(ctx context.Context, node string, u unary) error {
	var tried []*member
	var last error
	limit := c.cfg.CallTimeout
	for redials := 0; ; {
		m, err := c.choose(ctx, node, tried)
		if err != nil && len(tried) > 0 && ctx.Err() == nil {
			return last
		}
		if err != nil {
			return err
		}
		call, err := m.Begin(ctx)
		if err == nil {
			began := time.Now()
			err = m.invoke(ctx, call, u, limit)
			limit -= time.Since(began)
		}
		if last = err; err == nil || ctx.Err() != nil {
			return err
		}

		failure, failed := remoteerr.Find(err)
		switch {
		case !failed:
			if node != AnyVoter || !m.askElsewhere(err, repeatable(u.request)) {
				return err
			}
		case failure.MaybeSent && !repeatable(u.request), limit <= 0, errors.Is(err, context.DeadlineExceeded) && call != nil && call.Serving().Err() == nil:
			return err
		case call != nil && call.Serving().Err() != nil && redials < 2:
			redials++ // The member may be fine, on a new connection.
			continue
		case node != AnyVoter:
			return err
		}
		tried = append(tried, m)
	}
}

// invoke sends a request once.
func (m *member) invoke(caller context.Context, call *call, u unary, limit time.Duration) error {
	defer call.Release()
	if _, ok := u.request.(*pb.DefragmentRequest); ok {
		m.defragmenting.Add(1)
		defer m.defragmenting.Add(-1)
		if limit = defragmentLimit; hasDeadline(caller) {
			limit = task.Never
		}
	}
	ctx, cancel := context.WithTimeout(caller, limit)
	defer cancel()

	var sentTo peer.Peer // stays empty if no stream was opened
	err := call.Link.grpc.Invoke(ctx, u.method, u.request, u.reply, append(slices.Clip(u.options), grpc.Peer(&sentTo))...)
	if err == nil || answered(err) {
		call.Answered()
		if err == nil {
			m.notice(u.reply)
		}
		return err
	}

	cause := call.Link.cause(ctx, err)
	if cause == context.DeadlineExceeded { //nolint:errorlint // Only the bare one needs words.
		cause = fmt.Errorf("no answer within %v: %w", limit.Round(time.Millisecond), cause)
	}
	if m.defragmenting.Load() > 0 && errors.Is(cause, context.DeadlineExceeded) {
		call.Abandon() // It is silent because we asked it to be.
		return call.Explain(caller, cause, sentTo.Addr != nil)
	}
	return call.Fail(caller, cause, sentTo.Addr != nil)
}

func hasDeadline(ctx context.Context) bool {
	_, ok := ctx.Deadline()
	return ok
}

// notice keeps what is known of the members current, from a passing reply.
func (m *member) notice(reply any) {
	switch r := reply.(type) {
	case *pb.StatusResponse:
		m.learn(r)
	case *pb.MemberRemoveResponse:
		// Calls should avoid the member that is leaving. So should probes: etcd
		// 3.6 panics if it is asked for its status now.
		for _, other := range m.conn.view.Load().members {
			f := *other.facts.Load()
			if !slices.ContainsFunc(r.GetMembers(), func(left *pb.Member) bool { return left.GetID() == f.id }) {
				f.leader = 0
				other.facts.Store(&f)
			}
		}
	case *pb.MemberPromoteResponse, *pb.MoveLeaderResponse:
		for _, other := range m.conn.view.Load().members {
			other.Suspect()
		}
	case interface{ GetHeader() *pb.ResponseHeader }:
		m.saw(r.GetHeader())
	}
}
