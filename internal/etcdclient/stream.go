package etcdclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

// stream is the part that bounded and resumable streams share. Until it is cancelled, it keeps its connection borrowed
// and keeps the cluster from being evicted.
type stream struct {
	grpc.ClientStream
	caller context.Context
	call   *cluster.Call
	cancel context.CancelFunc
}

// openStream opens a stream that ends when the caller's context, or any context in until, ends.
func (c *Client) openStream(caller context.Context, call *cluster.Call, r etcdconn.Stream, until ...context.Context) (stream, error) {
	ctx, cancel := context.WithCancel(caller)
	stops := make([]func() bool, len(until))
	for i, other := range until {
		stops[i] = context.AfterFunc(other, cancel)
	}
	release := c.cluster.Hold()
	context.AfterFunc(ctx, func() {
		for _, stop := range stops {
			stop()
		}
		call.Release()
		release()
	})
	inner, err := call.Conn.Etcd.NewStream(ctx, r)
	// Opening a stream waits for no answer, so the outcome tells the breaker nothing about the member.
	call.Abandon()
	if err != nil {
		err = call.Explain(caller, call.Conn.Etcd.Cause(ctx, err), false)
		cancel()
	}
	return stream{ClientStream: inner, caller: caller, call: call, cancel: cancel}, err
}

// boundedStream is the stream of a database snapshot or of a KeepAliveOnce. It never moves to another connection, and
// each message must arrive within limit.
type boundedStream struct {
	stream
	limit time.Duration
}

func (c *Client) openBounded(ctx context.Context, node string, r etcdconn.Stream) (grpc.ClientStream, error) {
	call, err := c.begin(ctx, node, nil)
	if err != nil {
		return nil, err
	}
	r.OneRequest = true
	s, err := c.openStream(ctx, call, r, call.Conn.Life())
	if err != nil {
		return nil, err
	}
	return &boundedStream{stream: s, limit: c.options.EtcdTimeout}, nil
}

// SendMsg hides io.EOF, which only says that the stream is over. The next RecvMsg returns the reason.
func (s *boundedStream) SendMsg(message any) error {
	if err := s.ClientStream.SendMsg(message); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (s *boundedStream) RecvMsg(message any) error {
	timer := s.call.Clock().AfterFunc(s.limit, s.cancel)
	err := s.ClientStream.RecvMsg(message)
	late := !timer.Stop()
	if err == nil {
		return nil
	}
	defer s.cancel()
	if errors.Is(err, io.EOF) || etcdconn.AnswerOf(err) != rules.NoAnswer {
		return etcdconn.WithCurrentCode(err)
	}
	cause := s.call.Conn.Etcd.Cause(s.caller, err)
	if late {
		cause = fmt.Errorf("the stream was silent for %v: %w", s.limit, context.DeadlineExceeded)
	}
	s.call.RequestProbe()
	return s.call.Explain(s.caller, cause, true)
}

// leaderWait is how long a stream waits for news of a leader before it asks a member again.
const leaderWait = time.Second / 2

var errResume = status.Error(codes.Unavailable, "resuming on another connection")

// resumable is the call option for a stream that survives outages. The stream ends when the context in the field
// history ends. That happens when etcd is replaced or restored, or when the cluster ends.
type resumable struct {
	grpc.EmptyCallOption
	client  *Client // nil if the cluster has ended for good
	history context.Context
	// trails is set if the stream is a watch, which resumes from a revision.
	trails *trails
}

// resumableStream is a watch or a keep-alive. clientv3 reopens and resumes a stream that ends with Unavailable, and
// gives up on any other error. So a resumableStream ends with Unavailable whenever its connection stops serving, and
// reopening it blocks for as long as an outage lasts.
type resumableStream struct {
	stream
	resumable
	// opener is the context with which clientv3 has opened the stream.
	opener                   context.Context
	anyVoter, waitsForLeader bool
	trail                    *trail // nil for a keep-alive
}

// open opens a resumable stream, and keeps trying until that works, or the caller's context or the history ends. It
// refuses to resume a watch on a member whose history may differ from what the watch has seen.
func (r resumable) open(caller context.Context, node string, request etcdconn.Stream) (grpc.ClientStream, error) {
	c := r.client
	if c == nil {
		return nil, context.Cause(r.history)
	}
	defer c.cluster.Hold()() // The cluster must not be evicted while open waits, either.
	s := &resumableStream{resumable: r, opener: caller, anyVoter: node == state.AnyVoter}
	s.waitsForLeader = s.anyVoter && !requiresLeader(caller)
	if r.trails != nil {
		s.trail = r.trails.take(caller)
	}
	ctx := caller
	if s.waitsForLeader {
		// Require a leader, so that a member that is cut off from the others ends the stream, which can then move to
		// another voter. Otherwise the stream would stay open and silent for ever.
		ctx = clientv3.WithRequireLeader(caller)
	}

	waiting, cancel := task.Until(caller, r.history)
	defer cancel()
	var full crowding
	for failures := 0; waiting.Err() == nil && r.history.Err() == nil; {
		if s.waitsForLeader {
			c.awaitLeader(waiting)
		}
		call, err := c.begin(waiting, node, full.tried)
		if err != nil {
			full.tried = nil
			c.cluster.WaitUntil(waiting, func(now *cluster.Snapshot) bool { return now.MemberLink(node, nil) != nil })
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
		case task.Panicked(err):
			return nil, err
		case err != nil, r.history.Err() != nil:
		case refusal != nil:
			return nil, refusal
		default:
			return s, nil
		}
		switch {
		case !errors.Is(err, etcdconn.ErrNoRoom) || call.Conn.Superseded():
			full = crowding{}
		case full.note(call) > c.options.EtcdTimeout:
			return nil, err // The member works, so waiting in silence would hide the trouble.
		case s.anyVoter && c.cluster.Snapshot().MemberLink(node, full.tried) != nil:
			continue
		default:
			full.tried = nil
		}
		call.Probe(waiting)
		// Back off before the next try, unless the connection stops serving. If it still serves after the probe, the
		// fault is in this process (in an interceptor, say), and an immediate retry would spin.
		failures++
		task.Pause(waiting, c.options.Backoff(failures), call.Conn.Serving().Done())
	}
	if caller.Err() != nil {
		return nil, caller.Err()
	}
	return nil, cluster.Ended(r.history, c.Scope)
}

// crowding is a run of attempts at a stream that have found no room on a working connection.
type crowding struct {
	since *task.Stopwatch
	tried []state.ID
}

// note adds an attempt, and returns how long the run has lasted.
func (r *crowding) note(call *cluster.Call) time.Duration {
	r.since, r.tried = cmp.Or(r.since, new(call.Clock().Start())), append(r.tried, call.ID)
	return r.since.Elapsed()
}

// awaitLeader waits a little if the best voter is known to have no leader.
func (c *Client) awaitLeader(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaderWait)
	defer cancel()
	c.cluster.WaitUntil(ctx, func(s *cluster.Snapshot) bool {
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

// RecvMsg receives a message. If a watch's stream ends with an error after which clientv3 may reopen it, RecvMsg saves
// the trail for the next stream.
func (s *resumableStream) RecvMsg(message any) error {
	err := s.receive(message)
	mayReopen := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Internal
	if s.trail != nil && mayReopen && !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		s.trails.keep(s.opener, s.trail)
	}
	return err
}

// receive reads a message, and returns errResume if the stream has failed in a way that clientv3 should resume from.
func (s *resumableStream) receive(message any) error {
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
	case s.caller.Err() != nil, task.Panicked(err):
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
	end := rules.StreamEnd{Answer: answer, AnyVoter: s.anyVoter, WaitsForLeader: s.waitsForLeader, HasLeader: s.client.cluster.Snapshot().HasLeader()}
	if end.Resumes() {
		return errResume
	}
	return etcdconn.WithCurrentCode(err)
}
