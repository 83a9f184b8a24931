package etcdconn

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file has the calls that dials and probes make, and the calls with which a watch checks its history. Dials and
// probes never call Status: etcd 3.5 to 3.7 panic on it between a member's removal and its exit.

// probeKey need not exist. It is the key that etcd's own health check reads.
const probeKey = "health"

// maxOwnReply bounds a reply that no caller has asked for. It is well above the largest value that etcd stores.
const maxOwnReply = 16 << 20

// own makes a gRPC call that the pool needs for itself. It limits the reply to maxOwnReply, and turns a panic in the
// user's interceptor into an error.
func own[Request, Reply any](
	ctx context.Context, call func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request,
) (_ Reply, err error) {
	defer task.Recover(interceptor, &err)
	return call(ctx, request, grpc.MaxCallRecvMsgSize(maxOwnReply), ownCall{})
}

// Probe makes one serializable read. That read blocks while the member defragments. So once the read is overdue, Probe
// also sends a gRPC health check. Any answer to the check advances LastRead, which shows that the member is alive. The
// status is nil if the member refuses the probe in a way that says nothing about its state.
func (c *Conn) Probe(ctx context.Context) (*state.MemberStatus, error) {
	ctx, cancel := context.WithCancel(ctx)
	checked := make(chan struct{})
	check := time.AfterFunc(c.shared.Timings.OverdueAfter(), func() {
		defer close(checked)
		_, _ = own(ctx, healthpb.NewHealthClient(c.grpc).Check, &healthpb.HealthCheckRequest{}) // Only LastRead matters.
	})
	var status *state.MemberStatus
	err := c.login.maintain(ctx)
	if err == nil {
		status, err = c.ask(ctx)
	}
	if status != nil {
		c.confirm(ctx, status, c.shared.Timings.ProbeTimeout/2)
	}
	cancel()
	neverBegan := check.Stop()
	if !neverBegan {
		<-checked
	}
	return status, err
}

// greet is the first exchange on a connection. It takes one round trip, unless the member's revision is below the
// revision that the previous connection saw. previous may be nil.
func (c *Conn) greet(ctx context.Context, previous *Conn) (*state.MemberStatus, error) {
	var before int64
	if previous != nil {
		before = previous.Revision()
		c.behind.Store(previous.behind.Load())
	}
	// A member with no leader refuses the read in ask. This second read requires no leader, so even such a member
	// reports its ID and revision.
	var header *pb.ResponseHeader
	var beside sync.WaitGroup
	beside.Go(func() { header, _ = c.read(ctx, true) }) // If the connection fails, ask reports the error.
	status, err := c.ask(ctx)
	beside.Wait()
	if c.Revision() < before {
		c.behind.Store(true)
	}
	if status != nil {
		describe(status, header)
		c.confirm(ctx, status, c.shared.Timings.DialTimeout/2)
	}
	return status, err
}

// ask makes a serializable read that requires a leader. Until the member is known to vote, ask also requests the member
// list, for two reasons. A learner refuses that request, which shows that it is a learner. And a voter's reply gives
// its ID even to an etcd user who may not read probeKey. If the route finds its members in the member list, ask
// requests the list every time.
func (c *Conn) ask(ctx context.Context) (*state.MemberStatus, error) {
	var list *pb.MemberListResponse
	var listErr error
	var beside sync.WaitGroup
	if !c.voter.Load() || c.endpoint.Lists {
		beside.Go(func() { list, listErr = own(ctx, pb.NewClusterClient(c.grpc).MemberList, &pb.MemberListRequest{}) })
	}
	header, readErr := c.read(clientv3.WithRequireLeader(ctx), true)
	beside.Wait()

	for _, err := range [...]error{readErr, listErr} {
		if err != nil && AnswerOf(err) == rules.NoAnswer {
			return nil, c.Cause(ctx, err)
		}
	}
	status := &state.MemberStatus{}
	status.Leaderless = readErr != nil && AnswerOf(readErr) == rules.HasNoLeader
	status.Learner = listErr != nil && AnswerOf(listErr) == rules.IsLearner
	if !status.Leaderless && !gotThrough(readErr) || !status.Learner && !gotThrough(listErr) {
		return nil, nil //nolint:nilnil // The member answered, but its refusal says nothing about its state.
	}
	c.voter.Store(!status.Learner)
	describe(status, list.GetHeader())
	describe(status, header)
	if listed, tells := ListOf(Unary{Request: &pb.MemberListRequest{}, Reply: list}, c.endpoint.Lists); tells && c.endpoint.Lists {
		status.List = &listed
	}
	self := list.GetHeader().GetMemberId()
	isSelf := func(m *pb.Member) bool { return m.GetID() == self }
	if self != 0 && len(list.GetMembers()) > 0 && !slices.ContainsFunc(list.GetMembers(), isSelf) {
		status.Listing = state.Removed
	}
	return status, nil
}

// confirm does nothing unless the connection is Behind. It then makes a linearizable read, for which the member must
// catch up with a quorum, and puts the resulting revision into status. A member that only lagged now has the old
// revision or a later one, so a revision that is still lower shows a restore. If confirm does not succeed within limit,
// the next probe tries again.
func (c *Conn) confirm(ctx context.Context, status *state.MemberStatus, limit time.Duration) {
	if !c.behind.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	header, err := c.read(clientv3.WithRequireLeader(ctx), false)
	// A refusal for lack of permission counts too, because etcd checks permissions only after it has caught up.
	caughtUp := gotThrough(err)
	if header == nil && (caughtUp || status.Revision == 0) {
		// The read gave no revision, so get one from an empty transaction. That needs no permission, and the member
		// serves it from its own data.
		reply, _ := own(ctx, pb.NewKVClient(c.grpc).Txn, &pb.TxnRequest{})
		c.Saw(reply)
		header = reply.GetHeader()
	}
	describe(status, header)
	status.Confirmed = caughtUp && header != nil
	c.behind.Store(!status.Confirmed)
}

// Behind reports whether the member's revision began below the previous connection's revision, and no quorum has
// confirmed the member's revision since.
func (c *Conn) Behind() bool { return c.behind.Load() }

func (c *Conn) read(ctx context.Context, serializable bool) (*pb.ResponseHeader, error) {
	reply, err := own(ctx, pb.NewKVClient(c.grpc).Range, probeRead(serializable))
	c.Saw(reply)
	return reply.GetHeader(), err
}

func probeRead(serializable bool) *pb.RangeRequest {
	// The random limit makes each request differ, so that etcd's gRPC proxy does not answer from its cache. The limit
	// has no other effect, because a count-only read ignores it.
	limit := 1 + rand.Int64N(1<<48) //nolint:gosec // It needs no secrecy.
	return &pb.RangeRequest{Key: []byte(probeKey), Serializable: serializable, CountOnly: true, Limit: limit}
}

// gotThrough reports whether a call was served, or was refused only by etcd's own authentication. etcd authenticates a
// call after its checks for a learner and a leader, so such a call has passed those checks.
func gotThrough(err error) bool {
	s := status.Convert(err)
	return err == nil || s.Code() == codes.PermissionDenied || s.Code() == codes.Unauthenticated || refusesToken(err)
}

// describe adds what a header, which may be nil, says to a status.
func describe(status *state.MemberStatus, header *pb.ResponseHeader) {
	if header != nil {
		status.ID, status.ClusterID, status.Term = header.GetMemberId(), header.GetClusterId(), header.GetRaftTerm()
		status.Revision = max(status.Revision, header.GetRevision())
	}
}

// A watch uses the calls below to check that it resumes in the same history.

// LogPosition returns the member's revision and raft log indexes, from a Status call. If the member refuses that call,
// the result has only the highest revision that this connection has seen.
func (c *Conn) LogPosition(ctx context.Context) (rules.LogPosition, error) {
	reply, err := own(ctx, pb.NewMaintenanceClient(c.grpc).Status, &pb.StatusRequest{})
	if err != nil && AnswerOf(err) == rules.NoAnswer {
		return rules.LogPosition{}, c.Cause(ctx, err)
	}
	return rules.LogPosition{
		Revision: cmp.Or(reply.GetHeader().GetRevision(), c.Revision()), Applied: int64(reply.GetRaftAppliedIndex()), Committed: int64(reply.GetRaftIndex()),
	}, nil
}

// EventFrom waits for an event on any key, at the given revision or a later one. It returns nil if the member refuses
// the watch or the stream breaks. The watch stream stays open after the return, until ctx ends.
func (c *Conn) EventFrom(ctx context.Context, revision int64) *mvccpb.Event {
	event, err := c.eventFrom(ctx, revision)
	if errors.Is(err, errLapsed) {
		event, _ = c.eventFrom(ctx, revision)
	}
	return event
}

func (c *Conn) eventFrom(ctx context.Context, revision int64) (_ *mvccpb.Event, err error) {
	defer task.Recover(interceptor, &err) // The stream then counts as broken.
	on, err := c.connForStream(ctx)
	if err != nil {
		return nil, err
	}
	stream, err := pb.NewWatchClient(on.grpc).Watch(ctx, grpc.MaxCallRecvMsgSize(maxOwnReply))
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
			return events[len(events)-1], nil
		}
	}
	return nil, err
}

// Match reports whether the member's history contains an event.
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

// keyAt reads a key at a revision, and returns nil if the key did not exist then. If the member refuses the read, known
// is false and there is no error.
func (c *Conn) keyAt(ctx context.Context, key []byte, revision int64) (_ *mvccpb.KeyValue, known bool, _ error) {
	reply, err := own(ctx, pb.NewKVClient(c.grpc).Range, &pb.RangeRequest{Key: key, Revision: revision, Serializable: true})
	switch {
	case err != nil && AnswerOf(err) == rules.NoAnswer:
		return nil, false, c.Cause(ctx, err)
	case len(reply.GetKvs()) == 0:
		return nil, err == nil, nil
	default:
		return reply.Kvs[0], true, nil
	}
}
