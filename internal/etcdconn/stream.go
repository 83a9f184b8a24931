package etcdconn

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// streamRequest is a stream that clientv3 opens.
type streamRequest struct {
	desc    *grpc.StreamDesc
	method  string
	options []grpc.CallOption
}

// stream is what both kinds of stream share. It holds its link until ctx ends.
type stream struct {
	grpc.ClientStream
	caller context.Context
	member *member
	call   *call
	cancel context.CancelCauseFunc
}

// openStream opens a stream that ends with the caller's context, or with one of until.
func (m *member) openStream(caller context.Context, call *call, r streamRequest, until ...context.Context) (stream, error) {
	ctx, cancel := context.WithCancelCause(caller)
	stops := make([]func() bool, len(until))
	for i, other := range until {
		stops[i] = context.AfterFunc(other, func() { cancel(nil) })
	}
	m.conn.streams.Add(1)
	context.AfterFunc(ctx, func() {
		for _, stop := range stops {
			stop()
		}
		call.Release()
		m.conn.streams.Add(-1)
	})
	inner, err := call.Link.grpc.NewStream(ctx, r.desc, r.method, r.options...)
	call.Abandon() // Opening a stream waits for no answer.
	if err != nil {
		err = call.Explain(caller, call.Link.cause(ctx, err), false)
		cancel(nil)
	}
	return stream{ClientStream: inner, caller: caller, member: m, call: call, cancel: cancel}, err
}

// boundedStream is a snapshot or a single keep-alive. It stays on its member,
// and each message must come within the call timeout.
type boundedStream struct{ stream }

func (c *Conn) openBounded(ctx context.Context, node string, r streamRequest) (grpc.ClientStream, error) {
	m, err := c.choose(ctx, node, nil)
	if err != nil {
		return nil, err
	}
	call, err := m.Begin(ctx)
	if err != nil {
		return nil, err
	}
	s, err := m.openStream(ctx, call, r, c.ctx)
	if err != nil {
		return nil, err
	}
	return &boundedStream{s}, nil
}

// SendMsg leaves it to RecvMsg to say why the stream is over.
func (s *boundedStream) SendMsg(message any) error {
	if err := s.ClientStream.SendMsg(message); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (s *boundedStream) RecvMsg(message any) error {
	limit := s.member.conn.cfg.CallTimeout
	timer := time.AfterFunc(limit, func() { s.cancel(nil) })
	err := s.ClientStream.RecvMsg(message)
	late := !timer.Stop()
	if err == nil {
		return nil
	}
	defer s.cancel(nil)
	if errors.Is(err, io.EOF) || answered(err) {
		return err
	}
	cause := s.call.Link.cause(s.caller, err)
	if late {
		cause = fmt.Errorf("the stream was silent for %v: %w", limit, context.DeadlineExceeded)
	}
	s.member.Suspect()
	return s.call.Explain(s.caller, cause, true)
}

// lastingStream is a watch or a keep-alive. clientv3 opens it again and resumes
// if it ends with Unavailable, and gives up on any other error. So that is what
// it ends with whenever its member stops serving, and opening it waits for as
// long as an outage lasts.
type lastingStream struct {
	stream
	history context.Context
	// roaming is set if the stream may go to another member, and leaderless if
	// it should wait for a leader instead of telling the caller.
	roaming, leaderless bool
}

var errResume = status.Error(codes.Unavailable, "resuming on another connection")

func (c *Conn) openLasting(caller, history context.Context, node string, r streamRequest) (grpc.ClientStream, error) {
	c.streams.Add(1) // also while it waits
	defer c.streams.Add(-1)
	s := &lastingStream{history: history, roaming: node == AnyVoter}
	ctx := caller
	if s.leaderless = s.roaming && !requiresLeader(caller); s.leaderless {
		// A member that is cut off from the others would stay silent for ever.
		ctx = clientv3.WithRequireLeader(caller)
	}
	waiting, cancel := task.Until(caller, history)
	defer cancel()
	for waiting.Err() == nil {
		changed := c.changed.Next()
		m, err := c.choose(waiting, node, nil)
		if err != nil {
			task.Pause(waiting, task.Never, changed)
			continue
		}
		if f := m.facts.Load(); s.leaderless && f.id != 0 && f.leader == 0 {
			if task.Pause(waiting, time.Second/2, changed) {
				continue
			}
		}
		if call, err := m.Begin(waiting); err == nil {
			if s.stream, err = m.openStream(ctx, call, r, history, call.Serving()); err == nil && history.Err() == nil {
				return s, nil
			}
			task.Pause(waiting, c.cfg.ProbeTimeout, m.Suspect())
		}
	}
	if caller.Err() != nil {
		return nil, caller.Err()
	}
	return nil, c.Ended(history)
}

func requiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md.Get(rpctypes.MetadataRequireLeaderKey)) > 0
}

func (s *lastingStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil {
		s.member.notice(message)
		return nil
	}
	defer s.cancel(nil)
	switch {
	case s.caller.Err() != nil:
		return err
	case s.history.Err() != nil:
		return s.member.conn.Ended(s.history)
	case errors.Is(err, io.EOF), !answered(err):
		return errResume
	case !s.roaming || !s.member.askElsewhere(err, true):
		return err
	case errors.Is(err, rpctypes.ErrGRPCNoLeader) && !s.leaderless && !s.member.conn.hasLeader():
		return err
	default:
		return errResume
	}
}

// hasLeader reports whether a connected voter last said that it had a leader.
func (c *Conn) hasLeader() bool {
	m := c.bestVoter(nil)
	return m != nil && m.facts.Load().leader != 0
}
