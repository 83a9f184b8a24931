package etcdclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// stream is what bounded and resumable streams share. It keeps its connection,
// and keeps the cluster from eviction, until it is cancelled.
type stream struct {
	grpc.ClientStream
	caller context.Context
	call   *cluster.Call
	cancel context.CancelFunc
}

// openStream opens a stream that ends with the caller's context, or with one of until.
func (c *Client) openStream(caller context.Context, call *cluster.Call, r etcdconn.Stream, until ...context.Context) (stream, error) {
	ctx, cancel := context.WithCancel(caller)
	stops := make([]func() bool, len(until))
	for i, other := range until {
		stops[i] = context.AfterFunc(other, cancel)
	}
	release := c.Hold()
	context.AfterFunc(ctx, func() {
		for _, stop := range stops {
			stop()
		}
		call.Release()
		release()
	})
	inner, err := call.Conn.Etcd.NewStream(ctx, r)
	call.Abandon() // Opening a stream waits for no answer.
	if err != nil {
		err = call.Explain(caller, call.Conn.Etcd.Cause(ctx, err), false)
		cancel()
	}
	return stream{ClientStream: inner, caller: caller, call: call, cancel: cancel}, err
}

// boundedStream is a snapshot or a single keep-alive. It stays on its member,
// and each message must come within the limit.
type boundedStream struct {
	stream
	limit time.Duration
}

func (c *Client) openBounded(ctx context.Context, node string, r etcdconn.Stream) (grpc.ClientStream, error) {
	call, err := c.begin(ctx, node, nil)
	if err != nil {
		return nil, err
	}
	s, err := c.openStream(ctx, call, r, call.Conn.Life())
	if err != nil {
		return nil, err
	}
	return &boundedStream{stream: s, limit: c.EtcdTimeout}, nil
}

// SendMsg leaves it to RecvMsg to say why the stream is over.
func (s *boundedStream) SendMsg(message any) error {
	if err := s.ClientStream.SendMsg(message); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (s *boundedStream) RecvMsg(message any) error {
	timer := time.AfterFunc(s.limit, s.cancel)
	err := s.ClientStream.RecvMsg(message)
	late := !timer.Stop()
	if err == nil {
		return nil
	}
	defer s.cancel()
	if errors.Is(err, io.EOF) || etcdconn.AnswerOf(err) != rules.NoAnswer {
		return etcdconn.Current(err)
	}
	cause := s.call.Conn.Etcd.Cause(s.caller, err)
	if late {
		cause = fmt.Errorf("the stream was silent for %v: %w", s.limit, context.DeadlineExceeded)
	}
	s.call.RequestProbe()
	return s.call.Explain(s.caller, cause, true)
}
