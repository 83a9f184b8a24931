package etcdclient

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/metadata"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// trail is what a watch stream has seen of etcd's history. The stream resumes only on a member that has the same
// history, because etcd reuses revisions after a restore. internal/rules/history.go explains the two checks for that:
// the landmark, which is a position in the raft log, and the anchor, which is an event that the member must have.
type trail struct {
	landmark atomic.Pointer[rules.Landmark] // nil before the stream's first message

	mu sync.Mutex
	// reached is the highest revision up to which any watch on the stream believes that it has seen all events.
	reached int64
	// anchor is the newest known event on any key, and delivered is the latest event that a watch has received. Before
	// the stream resumes on a member, check looks for both events there. Either may be nil.
	anchor, delivered *mvccpb.Event
	// start is the revision that the latest watch has asked to begin at, or 0 for the present.
	start int64
	// seeker is the call on which an anchor is being fetched, or nil.
	seeker *cluster.Call
}

// trails passes the trail of a broken stream to the stream that clientv3 opens in its place. A clientv3.Watcher may
// have several streams, one for each set of gRPC metadata in its watches' contexts. So trails are stored by that
// metadata.
type trails struct {
	mu       sync.Mutex
	byStream map[string]*trail
}

func metadataOf(stream context.Context) string {
	md, _ := metadata.FromOutgoingContext(stream)
	return fmt.Sprintf("%q", map[string][]string(md))
}

// keep stores the trail of a broken stream. stream is the context that the stream was opened with.
func (all *trails) keep(stream context.Context, t *trail) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.byStream[metadataOf(stream)] = t
}

// take returns the trail that was kept for a stream, or else a new one.
func (all *trails) take(stream context.Context) *trail {
	all.mu.Lock()
	defer all.mu.Unlock()
	key := metadataOf(stream)
	defer delete(all.byStream, key)
	return cmp.Or(all.byStream[key], &trail{})
}

// sent records the start revision of a new watch. One field is enough, since clientv3 creates one watch at a time.
func (t *trail) sent(request *pb.WatchRequest) {
	if create := request.GetCreateRequest(); create != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.start = create.StartRevision
	}
}

// saw records a response on the stream, whose context is ctx. If the response has no event but moves a watch past the
// anchor's revision, a newer anchor is fetched in the background.
func (t *trail) saw(ctx context.Context, call *cluster.Call, response *pb.WatchResponse) {
	t.mu.Lock()
	defer t.mu.Unlock()
	present := response.GetHeader().GetRevision()
	switch events := response.GetEvents(); {
	case len(events) > 0:
		t.delivered = copyOf(events[len(events)-1])
		t.reached = max(t.reached, t.delivered.Kv.ModRevision)
		t.anchorAt(t.delivered)
	case response.GetCanceled():
	case response.GetCreated() && t.start > 0:
		t.reached = max(t.reached, min(t.start-1, present))
	default:
		t.reached = max(t.reached, present)
	}
	if t.anchorRevision() < t.reached && t.seeker != call {
		t.seeker = call
		go t.seek(ctx, call, present)
	}
}

// seek fetches anchors until the anchor's revision is at least t.reached, or no anchor can be fetched.
func (t *trail) seek(ctx context.Context, call *cluster.Call, revision int64) {
	for done := false; !done; {
		fetch, cancel := context.WithCancel(ctx)
		event := call.Conn.Etcd.EventFrom(fetch, revision)
		t.mu.Lock()
		if event != nil && t.seeker == call {
			t.anchorAt(event)
		}
		revision, done = t.reached, event == nil || t.seeker != call || t.anchorRevision() >= t.reached
		if done && t.seeker == call {
			t.seeker = nil
		}
		t.mu.Unlock()
		cancel()
	}
}

// copyOf copies an event, because the original goes on to a caller, who may change it.
func copyOf(event *mvccpb.Event) *mvccpb.Event {
	kv := event.Kv
	return &mvccpb.Event{Type: event.Type, Kv: &mvccpb.KeyValue{
		Key: bytes.Clone(kv.Key), Value: bytes.Clone(kv.Value),
		CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version, Lease: kv.Lease,
	}}
}

// anchorAt makes event the anchor, if it is newer than the present anchor. t.mu must be held.
func (t *trail) anchorAt(event *mvccpb.Event) {
	if event.Kv.ModRevision > t.anchorRevision() {
		t.anchor = event
	}
}

func (t *trail) anchorRevision() int64 {
	if t.anchor == nil {
		return 0
	}
	return t.anchor.Kv.ModRevision
}

// begin records the landmark, unless the trail has one already. It is called before the stream's first message is read.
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
		t.landmark.Store(new(rules.LandmarkOf(first, second)))
	}
	return err
}

// check returns why the stream must not resume on a member, or nil. err is set if the member could not be asked.
func (t *trail) check(ctx context.Context, c *Client, call *cluster.Call) (refusal *rules.Error, err error) {
	t.mu.Lock()
	anchor, delivered, r := t.anchor, t.delivered, rules.Resumption{Reached: t.reached, AnchorRevision: t.anchorRevision()}
	t.mu.Unlock()
	if r.Reached == 0 {
		return nil, nil
	}
	ctx, cancel := c.limitOn(ctx, call)
	defer cancel()
	r.Landmark = *t.landmark.Load()
	if r.Now, err = logPosition(ctx, call); err == nil && anchor != nil {
		r.Anchor, err = call.Conn.Etcd.Match(ctx, anchor)
	}
	if err == nil && delivered != nil && delivered != anchor {
		// Check the delivered event too, because the anchor may match by chance. For example, a restored cluster may
		// repeat a periodic write with the same value at the same revision.
		r.Delivered, err = call.Conn.Etcd.Match(ctx, delivered)
	}
	if err != nil {
		return nil, err
	}
	return r.Refusal(c.Scope), nil
}

// limitOn returns a context for the trail's own requests. It ends after EtcdTimeout, or when call's connection stops
// serving.
func (c *Client) limitOn(ctx context.Context, call *cluster.Call) (context.Context, context.CancelFunc) {
	ctx, stop := task.Until(ctx, call.Conn.Serving())
	ctx, cancel := call.Clock().WithTimeout(ctx, c.options.EtcdTimeout)
	return ctx, func() { cancel(); stop() }
}

// logPosition returns a member's position in its log. A member that may have been removed would panic if it were asked,
// so the result for such a member has only the revision that its connection has seen.
func logPosition(ctx context.Context, call *cluster.Call) (rules.LogPosition, error) {
	if call.Facts.Listing != state.Listed {
		return rules.LogPosition{Revision: call.Conn.Etcd.Revision()}, nil
	}
	return call.Conn.Etcd.LogPosition(ctx)
}
