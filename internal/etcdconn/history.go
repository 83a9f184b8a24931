package etcdconn

import (
	"bytes"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file has the calls with which a watch checks that it resumes in its own history.

// LogPosition asks for the member's status. A refusal gives the zero position.
func (c *Conn) LogPosition(ctx context.Context) (state.LogPosition, error) {
	reply, err := pb.NewMaintenanceClient(c.grpc).Status(ctx, &pb.StatusRequest{})
	if err != nil && AnswerOf(err) == state.NoAnswer {
		return state.LogPosition{}, c.Cause(ctx, err)
	}
	return state.LogPosition{Revision: reply.GetHeader().GetRevision(), Applied: int64(reply.GetRaftAppliedIndex()), Committed: int64(reply.GetRaftIndex())}, nil
}

// Lacks reports whether the member's history is known not to have an event. A member that has
// compacted the revision, has yet to reach it or refuses the read shows nothing.
func (c *Conn) Lacks(ctx context.Context, event *mvccpb.Event) (bool, error) {
	revision := event.Kv.ModRevision
	after, known, err := c.keyAt(ctx, event.Kv.Key, revision)
	switch {
	case !known:
		return false, err
	case event.Type == mvccpb.PUT:
		return after == nil || after.ModRevision != revision || !bytes.Equal(after.Value, event.Kv.Value), nil
	}
	before, known, err := c.keyAt(ctx, event.Kv.Key, revision-1)
	return after != nil || known && before == nil, err
}

// keyAt returns nil for a key that did not exist at a revision. A refusal is no error, and leaves that unknown.
func (c *Conn) keyAt(ctx context.Context, key []byte, revision int64) (_ *mvccpb.KeyValue, known bool, _ error) {
	reply, err := pb.NewKVClient(c.grpc).Range(ctx, &pb.RangeRequest{Key: key, Revision: revision, Serializable: true})
	switch {
	case err != nil && AnswerOf(err) == state.NoAnswer:
		return nil, false, c.Cause(ctx, err)
	case len(reply.GetKvs()) == 0:
		return nil, err == nil, nil
	default:
		return reply.Kvs[0], true, nil
	}
}
