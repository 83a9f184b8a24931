package apiconn

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
	"k8s.io/utils/ptr"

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
	// Watching announces that changes arrive for as long as session lasts.
	Watching(session context.Context)
	// Failed reports why the list or the watch is not working. It will be tried again.
	Failed(err error)
}

// Follower keeps a sink up to date with one collection, across sessions. Unlike
// a reflector it waits out an outage in silence, resumes the moment that the
// cluster is back, and notices when it is no longer the same cluster.
type Follower struct {
	// Source must make its requests on the Conn's transport.
	Source toolscache.ListerWatcherWithContext
	Sink   Sink
	// ListTimeout bounds each page of a list.
	ListTimeout time.Duration
	// FirstFromMemory lets the API server answer the first list from its
	// memory, which may lag, and works while etcd has no quorum.
	FirstFromMemory bool

	conn     *Conn
	version  string // where to resume; empty if a list is needed
	identity types.UID
	era      context.Context
	trusted  *session // on which version is known to be meaningful
}

// Follow runs f until ctx ends, which must be no later than the Conn's end.
func (c *Conn) Follow(ctx context.Context, f Follower) {
	f.conn = c
	ctx = logr.NewContext(ctx, logr.Discard()) // failures go to the sink
	for failures := 0; ctx.Err() == nil; {
		changed := c.Changed()
		h := c.Held()
		if h == nil {
			task.Pause(ctx, task.Never, changed)
			continue
		}
		began, version := time.Now(), f.version
		err := f.round(ctx, h)
		switch {
		case ctx.Err() != nil, h.Serving().Err() != nil, f.era.Err() != nil:
			failures = 0
			continue
		case apierrors.IsResourceExpired(err), apierrors.IsGone(err):
			f.startOver()
			if version != "" {
				continue
			}
		case errors.Is(err, remoteerr.ErrConnection):
			f.trusted = nil
			if c.pause(ctx, c.Suspect()); failures > 0 && h.Serving().Err() == nil {
				f.Sink.Failed(err)
			}
		case err != nil:
			f.trusted = nil
			f.Sink.Failed(err)
		}
		if time.Since(began) > time.Second && err == nil {
			failures = 0
			continue
		}
		// The first retry comes at once. A watch that the server ends as soon
		// as it has begun counts as a failure.
		if failures++; failures > 1 {
			task.Pause(ctx, c.cfg.Breaker.Backoff(failures-1), h.Serving().Done())
		}
	}
}

func (f *Follower) startOver() {
	f.version = ""
	f.Sink.Stale()
}

// round lists if need be, and watches until the watch ends.
func (f *Follower) round(ctx context.Context, h *held) error {
	if f.version != "" && (f.era.Err() != nil || differ(f.identity, h.Link.identity)) {
		f.startOver()
	}
	f.era, f.identity = f.conn.currentEra(), cmp.Or(h.Link.identity, f.identity)
	serving, cancel := task.Until(h.Serving(), f.era)
	defer cancel()
	ctx, stop := task.Until(ctx, serving)
	defer stop()
	call := context.WithValue(ctx, pinKey{}, pin{h, f.conn.cfg.CallTimeout})

	var backlog uint64 // the version up to which events may be waiting
	if f.version != "" && f.trusted != h.Link {
		var err error
		if backlog, err = f.liveVersion(call, h.Link); err != nil {
			return err
		}
		if backlog < parseVersion(f.version) {
			f.conn.restored(f.era)
			return nil
		}
	}
	f.trusted = h.Link
	if f.version == "" {
		if err := f.list(context.WithValue(ctx, pinKey{}, pin{h, f.ListTimeout})); err != nil {
			return err
		}
	}
	return f.watch(call, h, backlog)
}

// liveVersion returns the server's latest resourceVersion. If that is before
// our position, the cluster has been restored.
func (f *Follower) liveVersion(ctx context.Context, s *session) (uint64, error) {
	bounded, cancel := context.WithTimeout(ctx, f.conn.cfg.CallTimeout)
	defer cancel()
	live, err := s.revision(bounded)
	if err != nil {
		return 0, f.conn.Blame(err)
	}
	if live >= parseVersion(f.version) {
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

func (f *Follower) list(ctx context.Context) error {
	var options metav1.ListOptions
	if f.FirstFromMemory {
		options.ResourceVersion = "0"
	}
	list, _, err := pager.New(f.Source.ListWithContext).ListWithAlloc(ctx, options)
	if err != nil {
		return err
	}
	version, err := meta.NewAccessor().ResourceVersion(list)
	if err == nil {
		err = f.Sink.Replace(list)
	}
	if err == nil {
		f.version, f.FirstFromMemory = version, false
	}
	return err
}

func (f *Follower) watch(ctx context.Context, h *held, backlog uint64) error {
	began := time.Now()
	w, err := f.Source.WatchWithContext(ctx, metav1.ListOptions{
		ResourceVersion:     f.version,
		AllowWatchBookmarks: true,
		TimeoutSeconds:      ptr.To(int64(task.Jitter(9 * time.Minute).Seconds())),
	})
	if err != nil {
		return err
	}
	defer func() {
		w.Stop()
		for range w.ResultChan() { //nolint:revive // A filtered watch's goroutine blocks on an event that no one takes.
		}
	}()

	// The server does not say when it has sent all that was missed. Take it to
	// have done so on reaching the backlog's end, or on falling quiet.
	lull := max(50*time.Millisecond, 2*time.Since(began))
	quiet := time.NewTimer(lull)
	defer quiet.Stop()
	for caughtUp := false; ; {
		if !caughtUp && parseVersion(f.version) >= backlog {
			caughtUp = true
			quiet.Stop()
			f.Sink.Watching(h.Serving())
		}
		select {
		case <-quiet.C:
			backlog = 0
		case event, open := <-w.ResultChan():
			if !open {
				return nil
			}
			if err := f.apply(event); err != nil {
				return err
			}
			if !caughtUp {
				quiet.Reset(lull)
			}
		}
	}
}

func (f *Follower) apply(event watch.Event) error {
	if event.Type == watch.Error {
		// Resuming would only meet the same fault again.
		f.startOver()
		return apierrors.FromObject(event.Object)
	}
	version, err := meta.NewAccessor().ResourceVersion(event.Object)
	if err != nil {
		return err
	}
	if event.Type != watch.Bookmark {
		f.Sink.Apply(event)
	}
	f.version = version
	return nil
}
