package etcdclient

import (
	"bytes"
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// trail is what a watch stream has seen of etcd's history. It resumes only on a member that has
// the same, since a restore uses revisions again.
type trail struct {
	// Each is nil until there is one. last is the latest event.
	landmark atomic.Pointer[state.Landmark]
	last     atomic.Pointer[mvccpb.Event]
}

// trailOf returns the trail of a watch stream, by the context with which clientv3 opens it each time.
func (c *Client) trailOf(stream context.Context) *trail {
	known, resumes := c.trails.LoadOrStore(stream, &trail{})
	if !resumes {
		context.AfterFunc(stream, func() { c.trails.Delete(stream) })
	}
	t, _ := known.(*trail)
	return t
}

// saw takes in a message of the stream.
func (t *trail) saw(message any) {
	if response, ok := message.(*pb.WatchResponse); ok && len(response.Events) > 0 {
		// The event itself goes to the caller, who may change it.
		event := response.Events[len(response.Events)-1]
		t.last.Store(&mvccpb.Event{Type: event.Type, Kv: &mvccpb.KeyValue{
			Key: bytes.Clone(event.Kv.Key), Value: bytes.Clone(event.Kv.Value), ModRevision: event.Kv.ModRevision,
		}})
	}
}

// begin takes the landmark, unless there is one. That comes before the stream's first message.
func (t *trail) begin(ctx context.Context, c *Client, call *cluster.Call) error {
	if t.landmark.Load() != nil {
		return nil
	}
	ctx, cancel := c.limitOn(ctx, call)
	defer cancel()
	first, err := logPosition(ctx, call)
	if err != nil {
		return err
	}
	second, err := logPosition(ctx, call)
	if err == nil {
		t.landmark.Store(new(state.LandmarkOf(first, second)))
	}
	return err
}

// isLost reports whether a member is known to be of another history.
func (t *trail) isLost(ctx context.Context, c *Client, call *cluster.Call) (bool, error) {
	landmark := t.landmark.Load()
	if landmark == nil {
		return false, nil
	}
	ctx, cancel := c.limitOn(ctx, call)
	defer cancel()
	now, err := logPosition(ctx, call)
	switch last := t.last.Load(); {
	case err != nil:
		return false, err
	case !now.Continues(*landmark):
		return true, nil
	case last == nil:
		return false, nil
	default:
		return call.Conn.Etcd.Lacks(ctx, last)
	}
}

// limitOn bounds requests beside a stream. They end when their connection ceases to serve.
func (c *Client) limitOn(ctx context.Context, call *cluster.Call) (context.Context, context.CancelFunc) {
	ctx, stop := task.Until(ctx, call.Conn.Serving())
	ctx, cancel := context.WithTimeout(ctx, c.EtcdTimeout)
	return ctx, func() { cancel(); stop() }
}

// logPosition does not ask a member that may have been removed, which would panic.
func logPosition(ctx context.Context, call *cluster.Call) (state.LogPosition, error) {
	if call.Facts.Listing != state.Listed {
		return state.LogPosition{}, nil
	}
	return call.Conn.Etcd.LogPosition(ctx)
}
