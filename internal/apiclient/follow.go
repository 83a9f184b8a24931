package apiclient

import (
	"context"
	"errors"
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

// Sink receives what a Follower sees. All its methods are called on the
// follower's goroutine, and may block until the follower's context ends.
type Sink interface {
	// Stale announces that what the sink holds is wrong until the next Replace.
	Stale()
	// Replace delivers the whole collection.
	Replace(list runtime.Object) error
	// Apply delivers one change.
	Apply(event watch.Event)
	// Watching announces that changes arrive for as long as serving lasts.
	Watching(serving context.Context)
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
	version string          // where to resume; empty if a list is needed
	history context.Context // to which version belongs
	// checked is the connection on which version is known to make sense, or 0.
	checked state.ID
	watched time.Duration // in the latest round
}

// Follow runs f until ctx or the cluster ends.
func (c *Client) Follow(ctx context.Context, f Follower) {
	f.client = c
	ctx = logr.NewContext(Own(ctx), logr.Discard()) // Failures go to the sink.
	for failures := 0; ctx.Err() == nil; {
		l := c.WaitForAPI(ctx)
		if l == nil {
			return
		}
		resumed := f.version != ""
		f.watched = 0
		err := f.round(ctx, l)
		plan := state.FollowRound{End: f.classify(ctx, l, err), Lasted: f.watched, Resumed: resumed, Failures: failures}.Next()

		if plan.Relist {
			f.startOver()
		}
		if plan.Poll {
			f.version = ""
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
		failures = plan.Failures
		if plan.Backoff > 0 {
			task.Pause(ctx, c.Backoff(plan.Backoff), l.Conn.Serving().Done())
		}
	}
}

func (f *Follower) classify(ctx context.Context, l *cluster.Link, err error) state.WatchEnd {
	switch {
	case ctx.Err() != nil, l.Conn.Superseded(), f.history.Err() != nil:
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

// round lists if need be, and watches until the watch ends.
func (f *Follower) round(ctx context.Context, l *cluster.Link) error {
	history, number := f.client.APIHistory()
	if f.version != "" && history != f.history {
		f.startOver()
	}
	f.history = history
	inHistory, cancel := task.Until(ctx, history)
	defer cancel()
	ctx, stop := task.Until(inHistory, l.Conn.Serving())
	defer stop()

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
	return f.watch(ctx, l, backlog)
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
