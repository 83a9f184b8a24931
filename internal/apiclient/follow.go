package apiclient

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Sink receives what a Follower sees. Its methods are called one at a time,
// and may block until the follower's context ends.
type Sink interface {
	// Stale announces that what the sink holds is wrong until the next Replace.
	Stale()
	// Replace delivers the whole collection.
	Replace(list runtime.Object) error
	// Apply delivers one change.
	Apply(event watch.Event)
	// Watching announces that changes arrive for as long as trust holds.
	Watching(trust *Trust)
	// Failed reports why the list or the watch is not working. It will be tried again.
	Failed(err error)
}

// Follower keeps a sink up to date with one collection, across connections.
// Unlike a reflector it waits out an outage in silence, resumes the moment that
// the cluster is back, and notices when it is no longer the same cluster.
type Follower struct {
	// Source must make its requests through the Client.
	Source toolscache.ListerWatcherWithContext
	Sink   Sink
	// ListTimeout bounds each page of a list.
	ListTimeout time.Duration
	// FirstFromMemory lets the API server answer the first list from its
	// memory, which may lag, and works while etcd has no quorum.
	FirstFromMemory bool

	client  *Client
	ctx     context.Context
	done    func()
	version string          // where to resume; empty if a list is needed
	history context.Context // to which version belongs
	// checked is the connection on which version is known to make sense, or 0.
	checked  state.ID
	failures int // of rounds in a row
}

// round is a list, if one is needed, and a watch until that ends.
type round struct {
	link    *cluster.Link
	resumed bool
	// deferred is called, last first, when the round ends.
	deferred []func()

	// These are set once it asks for its watch.
	watchCtx   context.Context
	watchBegan time.Time
	trust      *Trust
	flow       *flow
	events     watch.Interface
}

func (r *round) atEnd(f func()) { r.deferred = append(r.deferred, f) }

// Follow starts f, which calls done once ctx or the cluster has ended. It has no
// goroutine while its watch is quiet.
func (c *Client) Follow(ctx context.Context, f Follower, done func()) {
	f.client, f.done = c, done
	f.ctx = logr.NewContext(Own(ctx), logr.Discard()) // Failures go to the sink.
	go f.run(nil)
}

// run goes on with a round that was resting, if it is given one, and then makes more.
func (f *Follower) run(r *round) {
	for {
		var err error
		if r == nil {
			l := f.client.WaitForAPI(f.ctx)
			if l == nil || f.ctx.Err() != nil {
				f.done()
				return
			}
			r = &round{link: l, resumed: f.version != ""}
			err = f.begin(r)
		}
		if err == nil && r.events != nil {
			var resting bool
			if resting, err = f.receive(r); resting {
				return
			}
		}
		f.end(r, err)
		r = nil
	}
}

// end does what follows from the way in which a round has ended.
func (f *Follower) end(r *round, err error) {
	ctx, l := f.ctx, r.link
	var watched time.Duration
	if r.watchCtx != nil {
		watched, err = time.Since(r.watchBegan), r.explainEnd(err)
		r.trust.limit(time.Now().Add(f.client.ProbeInterval)) // Reads go on while it is renewed, but not for ever.
	}
	for _, deferred := range slices.Backward(r.deferred) {
		deferred()
	}
	plan := state.FollowRound{End: f.classify(ctx, l, err), Lasted: watched, Resumed: r.resumed, Failures: f.failures}.Next()

	if plan.Relist {
		f.startOver()
	}
	if plan.Poll {
		f.version = ""
		f.Sink.Watching(&Trust{serving: l.Conn.Serving()}) // The last list is as current as it gets.
	}
	if plan.Recheck {
		f.checked = 0
	}
	if plan.Probe {
		l.Probe(ctx)
	}
	if plan.Report && !l.Conn.Superseded() {
		f.Sink.Failed(err)
	}
	f.failures = plan.Failures
	if plan.Backoff > 0 {
		task.Pause(ctx, f.client.Backoff(plan.Backoff), l.Conn.Serving().Done())
	}
}

func (f *Follower) classify(ctx context.Context, l *cluster.Link, err error) state.WatchEnd {
	switch {
	case ctx.Err() != nil, l.Conn.Superseded(), f.history.Err() != nil, errors.Is(err, errOffThePath):
		return state.Interrupted
	case err == nil:
		return state.ServerEnded
	case errors.Is(err, errWentSilent):
		return state.WentSilent
	case errors.Is(err, errUnwatchable):
		return state.Unwatchable
	case apierrors.IsResourceExpired(err), apierrors.IsGone(err):
		return state.Expired
	case errors.Is(err, remoteerr.ErrConnection):
		return state.Unreached
	default:
		return state.Rejected
	}
}

func (f *Follower) startOver() {
	f.version = ""
	f.Sink.Stale()
}

// begin takes a round as far as a watch that has caught up, unless it ends first.
func (f *Follower) begin(r *round) error {
	l := r.link
	history, number := f.client.APIHistory()
	if f.version != "" && history != f.history {
		f.startOver()
	}
	f.history = history
	inHistory, cancel := task.Until(f.ctx, history)
	r.atEnd(cancel)
	ctx, stop := task.Until(inHistory, l.Conn.Serving())
	r.atEnd(stop)

	var backlog uint64 // the version up to which events may be waiting
	if f.version != "" && f.checked != l.Use.Connection {
		var err error
		backlog, err = f.liveVersion(pin{link: l, timeout: f.client.APITimeout}.onto(ctx), l)
		if err != nil {
			return err
		}
		if backlog < parseVersion(f.version) {
			// One follower's position may show a restore that another's does
			// not, and all of them must list afresh.
			l.Send(state.APIRestored{History: number})
			return nil
		}
	}
	f.checked = l.Use.Connection
	if f.version == "" {
		if err := f.list(inHistory); err != nil || l.Conn.Superseded() {
			return err
		}
	}
	return f.watch(ctx, r, backlog)
}

// parseVersion returns 0 for a resourceVersion that is not a number.
func parseVersion(version string) uint64 {
	n, _ := strconv.ParseUint(version, 10, 64)
	return n
}

// liveVersion returns the server's latest resourceVersion. If that is before
// our position, the cluster has been restored.
func (f *Follower) liveVersion(ctx context.Context, l *cluster.Link) (uint64, error) {
	bounded, cancel := context.WithTimeout(ctx, f.client.APITimeout)
	defer cancel()
	latest, err := l.Conn.API.LatestVersion(bounded)
	if err != nil {
		return 0, l.Scope.Wrap(err)
	}
	if live := parseVersion(latest); live >= parseVersion(f.version) {
		return live, nil
	}
	// Namespaces are out of bounds, or this resource has a store of its own.
	list, err := f.Source.ListWithContext(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return 0, err
	}
	version, err := meta.NewAccessor().ResourceVersion(list)
	return parseVersion(version), err
}
