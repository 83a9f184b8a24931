package etcdconn

import (
	"bytes"
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file has the calls with which a watch checks that it resumes in its own history.

// LogPosition asks for the member's status. After a refusal only the revision is known.
func (c *Conn) LogPosition(ctx context.Context) (rules.LogPosition, error) {
	reply, err := pb.NewMaintenanceClient(c.grpc).Status(ctx, &pb.StatusRequest{})
	if err != nil && AnswerOf(err) == rules.NoAnswer {
		return rules.LogPosition{}, c.Cause(ctx, err)
	}
	return rules.LogPosition{
		Revision: cmp.Or(reply.GetHeader().GetRevision(), c.Revision()), Applied: int64(reply.GetRaftAppliedIndex()), Committed: int64(reply.GetRaftIndex()),
	}, nil
}

// EventFrom waits for an event on any key, at a revision or after it. Its stream lasts until ctx ends.
// It returns nil if the member refuses that watch or the stream breaks.
func (c *Conn) EventFrom(ctx context.Context, revision int64) *mvccpb.Event {
	stream, err := pb.NewWatchClient(c.grpc).Watch(ctx)
	if err == nil {
		allKeys := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: revision}
		err = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: allKeys}})
	}
	for err == nil {
		var response *pb.WatchResponse
		if response, err = stream.Recv(); response.GetCanceled() {
			break
		}
		if events := response.GetEvents(); len(events) > 0 {
			return events[len(events)-1]
		}
	}
	return nil
}

// Match looks for an event in the member's history.
func (c *Conn) Match(ctx context.Context, event *mvccpb.Event) (rules.Match, error) {
	revision := event.Kv.ModRevision
	after, known, err := c.keyAt(ctx, event.Kv.Key, revision)
	var same bool
	switch {
	case !known:
	case event.Type == mvccpb.PUT:
		same = after != nil && after.ModRevision == revision && bytes.Equal(after.Value, event.Kv.Value) &&
			after.Version == event.Kv.Version && after.CreateRevision == event.Kv.CreateRevision && after.Lease == event.Kv.Lease
	case after == nil:
		var before *mvccpb.KeyValue
		before, known, err = c.keyAt(ctx, event.Kv.Key, revision-1)
		same = before != nil
	}
	switch {
	case !known:
		return rules.MatchUnknown, err
	case same:
		return rules.Matches, nil
	default:
		return rules.Differs, nil
	}
}

// keyAt returns nil for a key that did not exist at a revision. A refusal is no error, and leaves that unknown.
func (c *Conn) keyAt(ctx context.Context, key []byte, revision int64) (_ *mvccpb.KeyValue, known bool, _ error) {
	reply, err := pb.NewKVClient(c.grpc).Range(ctx, &pb.RangeRequest{Key: key, Revision: revision, Serializable: true})
	switch {
	case err != nil && AnswerOf(err) == rules.NoAnswer:
		return nil, false, c.Cause(ctx, err)
	case len(reply.GetKvs()) == 0:
		return nil, err == nil, nil
	default:
		return reply.Kvs[0], true, nil
	}
}
