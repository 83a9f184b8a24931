package etcdclient

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// leaderWait is how long a stream waits for news of a leader before it asks a
// member again.
const leaderWait = time.Second / 2

var errResume = status.Error(codes.Unavailable, "resuming on another connection")

// resumable is the call option of a stream that outlasts outages, for as long
// as its history lasts.
type resumable struct {
	grpc.EmptyCallOption
	client  *Client // nil if the cluster has ended for good
	history context.Context
	// isWatch is set if the stream resumes from a revision.
	isWatch bool
}

// resumableStream is a watch or a keep-alive. clientv3 opens it again and
// resumes if it ends with Unavailable, and gives up on any other error. So that
// is what it ends with whenever its connection ceases to serve, and opening it
// waits for as long as an outage lasts.
type resumableStream struct {
	stream
	resumable
	anyVoter, waitsForLeader bool
	trail                    *trail // nil for a keep-alive
}

func (r resumable) open(caller context.Context, node string, request etcdconn.Stream) (grpc.ClientStream, error) {
	c := r.client
	if c == nil {
		return nil, context.Cause(r.history)
	}
	defer c.Hold()() // also while it waits
	s := &resumableStream{resumable: r, anyVoter: node == state.AnyVoter}
	s.waitsForLeader = s.anyVoter && !requiresLeader(caller)
	if r.isWatch {
		s.trail = c.trails.of(caller)
	}
	ctx := caller
	if s.waitsForLeader {
		// A member that is cut off from the others would stay silent for ever.
		ctx = clientv3.WithRequireLeader(caller)
	}

	waiting, cancel := task.Until(caller, r.history)
	defer cancel()
	for failures := 0; waiting.Err() == nil && r.history.Err() == nil; {
		if s.waitsForLeader {
			c.awaitLeader(waiting)
		}
		call, err := c.begin(waiting, node, nil)
		if err != nil {
			c.WaitUntil(waiting, func(now *cluster.Snapshot) bool { return now.MemberLink(node, nil) != nil })
			continue
		}
		var refusal *rules.Error
		if s.trail != nil {
			refusal, err = s.trail.check(waiting, c, call)
		}
		if refusal != nil || err != nil {
			call.Abandon()
			call.Release()
		} else {
			s.stream, err = c.openStream(ctx, call, request, r.history, call.Conn.Serving())
		}
		switch {
		case err != nil, r.history.Err() != nil:
		case refusal != nil:
			return nil, refusal
		default:
			return s, nil
		}
		call.Probe(waiting)
		// If the connection still serves, the fault is on our side: in an interceptor, say.
		failures++
		task.Pause(waiting, c.Backoff(failures), call.Conn.Serving().Done())
	}
	if caller.Err() != nil {
		return nil, caller.Err()
	}
	return nil, cluster.Ended(r.history, c.Scope)
}

// awaitLeader waits a little if the best voter is known to have no leader.
func (c *Client) awaitLeader(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaderWait)
	defer cancel()
	c.WaitUntil(ctx, func(s *cluster.Snapshot) bool {
		best := s.Choose(state.AnyVoter, nil)
		return best == nil || !best.Facts.Leaderless
	})
}

func requiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md.Get(rpctypes.MetadataRequireLeaderKey)) > 0
}

func (s *resumableStream) SendMsg(message any) error {
	if request, ok := message.(*pb.WatchRequest); ok {
		s.trail.sent(request)
	}
	return s.ClientStream.SendMsg(message)
}

func (s *resumableStream) RecvMsg(message any) error {
	if s.trail != nil && s.trail.begin(s.caller, s.client, s.call) != nil {
		s.cancel()
		return cmp.Or(s.caller.Err(), errResume)
	}
	err := s.ClientStream.RecvMsg(message)
	if err == nil {
		s.call.Conn.Etcd.Saw(message)
		if response, ok := message.(*pb.WatchResponse); ok {
			s.trail.saw(s.Context(), s.call, response)
		}
		return nil
	}
	defer s.cancel()
	switch {
	case s.caller.Err() != nil:
		return err
	case s.history.Err() != nil:
		return cluster.Ended(s.history, s.client.Scope)
	case errors.Is(err, io.EOF):
		return errResume
	}
	answer := etcdconn.AnswerOf(err)
	if s.anyVoter {
		reportRefusal(s.call, answer)
	}
	end := rules.StreamEnd{Answer: answer, AnyVoter: s.anyVoter, WaitsForLeader: s.waitsForLeader, HasLeader: s.client.Snapshot().HasLeader()}
	if end.Resumes() {
		return errResume
	}
	return etcdconn.Current(err)
}
