package apiclient

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file is the half of a follower's round that watches.

var (
	errWentSilent  = errors.New("the watch has outlasted its time")
	errUnwatchable = errors.New("the resource cannot be watched")
	errOffThePath  = errors.New("the watch has been given a socket that probes may not use")
)

// watch opens the round's watch, and returns when that has caught up or ended.
// Events up to the version backlog may be waiting on the server.
func (f *Follower) watch(ctx context.Context, r *round, backlog uint64) error {
	l := r.link
	probed := l.Conn.API.OnePath()
	term := f.client.WatchTerm(probed)
	ctx, cancel := context.WithTimeoutCause(ctx, term.Overdue, errWentSilent)
	r.atEnd(cancel)

	r.watchCtx, r.watchBegan, r.flow = ctx, time.Now(), newFlow()
	r.trust = &Trust{serving: l.Conn.Serving()}
	if term.Trusted > 0 {
		r.trust.limit(r.watchBegan.Add(term.Trusted))
	}
	w, held, err := f.open(pin{link: l, timeout: task.Never, flow: r.flow}.onto(ctx), r, term.Life)
	if err != nil {
		return err
	}
	r.events = w
	r.atEnd(func() {
		w.Stop()
		for range w.ResultChan() { //nolint:revive // A filtered watch's goroutine blocks on an event that no one takes.
		}
	})
	if probed && !l.Conn.API.OnePath() {
		return errOffThePath
	}
	if held {
		backlog = 0
	}
	return f.catchUp(r, backlog, state.Lull(time.Since(r.watchBegan)))
}

// explainEnd returns why a round's watch has ended.
func (r *round) explainEnd(err error) error {
	switch {
	case errors.Is(context.Cause(r.watchCtx), errWentSilent):
		return errWentSilent
	case apierrors.IsMethodNotSupported(err):
		return errUnwatchable
	default:
		return err
	}
}

// open starts a watch. Some gateways hold its headers until the first event. If
// they are late and a probe overtakes them, no event is waiting: open then tells
// the sink so, goes on waiting, and reports that they were held.
func (f *Follower) open(ctx context.Context, r *round, life time.Duration) (w watch.Interface, held bool, err error) {
	options := metav1.ListOptions{ResourceVersion: f.version, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(life.Seconds()))}
	pending, opened := context.WithCancel(context.Background())
	go func() {
		defer opened()
		w, err = f.Source.WatchWithContext(ctx, options)
	}()
	for !held && pending.Err() == nil {
		task.Pause(pending, f.client.SlowCall()/2, nil)
		// client-go may be between requests, after a Retry-After. Nothing is held then.
		request := r.flow.unanswered.Load()
		task.Pause(pending, f.client.SlowCall()/2, nil)
		waiting := func() bool { return request != nil && request == r.flow.unanswered.Load() }
		held = waiting() && r.link.Probe(pending) == state.Passed && waiting()
	}
	if held {
		f.Sink.Watching(r.trust)
	}
	<-pending.Done()
	return w, held, err
}

// drained reports whether nothing is on its way to a watch. A lull alone does not
// show that, since a slow link may still hold much. But then a request that is
// made on the same socket after the lull is answered only after some of it has arrived.
func (f *Follower) drained(ctx context.Context, l *cluster.Link, flow *flow, lull time.Duration) bool {
	began := time.Now()
	if !flow.drySince(began.Add(-lull)) {
		return false
	}
	if l.Conn.API.OneSocket() {
		ctx, cancel := context.WithTimeout(ctx, f.client.APITimeout)
		defer cancel()
		answered := l.Conn.API.Ping(ctx)
		if answered || ctx.Err() != nil {
			return answered && flow.drySince(began.Add(-lull))
		}
	}
	return flow.drySince(began.Add(-lull - state.LongLull))
}

// catchUp passes on the events that were missed. The server does not say when it
// has sent them all, so that is taken to be at the backlog's end, or when the watch
// is drained after a lull.
func (f *Follower) catchUp(r *round, backlog uint64, lull time.Duration) error {
	quiet := time.NewTimer(lull)
	defer quiet.Stop()
	for parseVersion(f.version) < backlog {
		select {
		case <-quiet.C:
			if f.drained(r.watchCtx, r.link, r.flow, lull) {
				backlog = 0
			}
		case event, open := <-r.events.ResultChan():
			if !open {
				return nil
			}
			if err := f.apply(event); err != nil {
				return err
			}
		}
		quiet.Reset(lull)
	}
	f.Sink.Watching(r.trust)
	return nil
}

// receive passes on events until the watch ends, or until it waits for the network.
// The round then rests, and the next bytes to arrive make it go on.
func (f *Follower) receive(r *round) (resting bool, _ error) {
	// A StreamWatcher reads only when its last event has been taken. Any other
	// kind may hold one meanwhile, which would be left waiting.
	var reading <-chan struct{}
	if _, holdsNone := r.events.(*watch.StreamWatcher); holdsNone {
		reading = r.flow.began
	}
	for {
		select {
		case <-reading:
			if resting = r.flow.wakeAfterRead(func() { f.run(r) }); resting {
				return true, nil
			}
		case event, open := <-r.events.ResultChan():
			if !open {
				return false, nil
			}
			if err := f.apply(event); err != nil {
				return false, err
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
