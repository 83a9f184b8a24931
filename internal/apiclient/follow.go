package apiclient

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file is the loop around a [follow.Machine]. It decides nothing.

// Sink holds the copy of a collection that a follower keeps up to date. Its methods are called one at a time, and may
// block until the follower's context ends.
type Sink interface {
	// Replace delivers the whole collection.
	Replace(list runtime.Object) error
	// Apply delivers one change.
	Apply(event watch.Event)
	// Flush returns when all that was delivered can be read.
	Flush() error
	// Publish says how current the copy is.
	Publish(Currency)
}

// Currency says how up to date a sink's copy of a collection is.
type Currency struct {
	Proof follow.Proof
	// Breaks is the API link's count of breaks. The proof holds only while that count stays the same.
	Breaks int
	// Err may say why there is no proof. The follower keeps trying.
	Err error
}

// Follower keeps a sink up to date with one collection, across connections. Unlike client-go's reflector, it waits out
// an outage without logging, resumes the moment that the cluster is back, corrects the sink after a restore, and knows
// how current the sink is.
type Follower struct {
	// Name names the collection in the log.
	Name string
	// Source must make its requests with what [Client.Own] returns.
	Source toolscache.ListerWatcherWithContext
	Sink   Sink
	// SpansNamespaces is set if the kind is namespaced, and the collection covers all namespaces.
	SpansNamespaces bool
	// BeforeList, which may be nil, is called before each list of the whole collection. It lets the source check
	// whether the collection has moved, as when a CRD is recreated with another plural.
	BeforeList func(context.Context)
	// ListTimeout bounds each page of a list. Default: the APITimeout.
	ListTimeout time.Duration
	// MaxList bounds the bytes of all the pages of a list together. Default: Options.MaxList. The watches that come
	// after a list have a second allowance of the same size. When they have used it up, the follower lists afresh, so
	// that events cannot make the sink grow without limit.
	MaxList Limit
	// FirstFromMemory lets the API server answer the first list from its watch cache. Such a list works while etcd has
	// no quorum, but may be out of date, so set this only for a sink that needs no proof.
	FirstFromMemory bool
	// ListsAfterRotation makes the follower treat a change of connection as a break, instead of leaving its watch on
	// the old connection. Set it if listing again costs less than keeping the old connection open.
	ListsAfterRotation bool
	// Awaited delivers a value when a reader waits for the writes that Writes returns. Both fields may be nil.
	Awaited <-chan struct{}
	Writes  func() follow.Writes
}

// following is a running Follower. Each job has a goroutine of its own, which may use only the fields Follower, client
// and results.
type following struct {
	Follower
	client  *Client
	results chan jobResult

	ctx     context.Context
	machine *follow.Machine
	// link is the API server's latest link, and watchLink is the link on which the latest watch began.
	link, watchLink *cluster.Link
	listed          bool
	// watchQuota counts, against MaxList, the bytes that all watches have received since the latest list.
	watchQuota *quota
	jobs       map[follow.Job]context.CancelFunc
	running    sync.WaitGroup
}

// jobResult is an event for the machine. The machine sees no objects, so the list or the change that the event
// describes travels beside it, to be delivered to the sink.
type jobResult struct {
	event  follow.Event
	list   runtime.Object
	change watch.Event
	// ends names the job if this is its last event, and is 0 otherwise.
	ends follow.Job
}

// Follow runs a follower until ctx or the cluster has ended.
func (c *Client) Follow(ctx context.Context, follower Follower) {
	// Silence client-go's logging. Failures are reported to the sink instead.
	ctx, cancel := context.WithCancel(logr.NewContext(ctx, logr.Discard()))
	f := &following{
		Follower: follower, client: c, results: make(chan jobResult), ctx: ctx, jobs: map[follow.Job]context.CancelFunc{},
		machine: follow.New(follow.Timings{Bound: c.options.MaxStaleness, Backoff: c.options.Backoff}),
	}
	defer f.running.Wait()
	defer cancel()

	for {
		if f.link = c.cluster.WaitForAPI(ctx); f.link == nil || ctx.Err() != nil {
			return
		}
		f.serve()
		f.step(jobResult{event: follow.Disconnected{}})
	}
}

// serve steps the machine until there is a break or the follower ends. If a job's result arrives together with the
// break, serve drops the result, since the break cancels every job anyway.
//
// A long pause of this process counts as a break. Behind a gateway the connection outlasts a restore, so an answer that
// has waited out the pause may be from a history that is gone.
func (f *following) serve() {
	clock := f.client.cluster.Clock()
	resumed := clock.Resumed()
	f.step(jobResult{event: follow.Connected{}})
	timer := time.NewTimer(task.Never)
	defer timer.Stop()
	for {
		timer.Stop()
		if deadline := f.machine.Deadline(); !deadline.IsZero() {
			timer.Reset(time.Until(deadline))
		}
		next := f.next(timer.C)
		if f.ctx.Err() != nil || clock.Resumed().After(resumed) || f.link.Conn.Superseded() && !f.followRotation() {
			return
		}
		f.step(next)
	}
}

// followRotation is called when f.link's connection has stopped serving. If another connection has taken over with no
// break, followRotation switches to it and reports true. The running watch stays on the old connection until it ends.
// The next watch may resume from its position only if it was alive to the end, and only a bookmark on that same watch
// can show this.
func (f *following) followRotation() bool {
	var next *cluster.Link
	f.client.cluster.WaitUntil(f.ctx, func(s *cluster.Snapshot) bool {
		next = s.APILink()
		return next != nil || !s.API.Serving()
	})
	if f.ListsAfterRotation || next == nil || next.Breaks != f.link.Breaks {
		return false
	}
	f.link = next
	f.step(jobResult{event: follow.Connected{}})
	return true
}

// next waits for the next event. It prefers a result to a tick, so that a slow sink does not make a job look overdue.
func (f *following) next(tick <-chan time.Time) jobResult {
	select {
	case <-f.Awaited:
		return jobResult{event: follow.Awaited{Writes: f.Writes()}}
	case r := <-f.results:
		return r
	default:
	}
	select {
	case <-f.Awaited:
		return jobResult{event: follow.Awaited{Writes: f.Writes()}}
	case r := <-f.results:
		return r
	case <-tick:
	case <-f.link.Conn.Serving().Done():
	case <-f.ctx.Done():
	}
	return jobResult{event: follow.Tick{}}
}

// step gives the machine an event, and performs the actions that the machine returns.
func (f *following) step(r jobResult) {
	f.cancel(r.ends)
	for _, action := range f.machine.Step(time.Now(), r.event) {
		if err := f.perform(action, r); err != nil {
			// The sink has failed, so skip the remaining actions: they could publish a proof for a copy that is
			// incomplete. The machine publishes the error instead.
			f.step(jobResult{event: follow.Rejected{Err: err}})
			return
		}
	}
}

// perform fails only if the sink does.
func (f *following) perform(action follow.Action, r jobResult) error {
	l := f.link
	switch a := action.(type) {
	case follow.List:
		fromMemory := f.FirstFromMemory && !f.listed
		f.watchQuota = f.newQuota("what the watches have brought since the last list")
		f.start(a.Job, func(ctx context.Context) jobResult { return f.list(ctx, a.Job, fromMemory) })
	case follow.Mark:
		// Ask for the mark on the watch's own connection. The request makes that server's watch cache catch up with
		// etcd, so that the watch's bookmark can reach the mark.
		watchLink := f.watchLink
		f.start(a.Job, func(ctx context.Context) jobResult { return f.mark(ctx, a.Job, watchLink) })
	case follow.Watch:
		f.watchLink = l
		received := f.watchQuota
		f.start(a.Job, func(ctx context.Context) jobResult { return f.watch(ctx, a, l, received) })
	case follow.Cancel:
		f.cancel(a.Job)
	case follow.Deliver:
		if r.list != nil {
			f.listed = true
			return f.Sink.Replace(r.list)
		}
		f.Sink.Apply(r.change)
	case follow.Publish:
		if !a.Proof.At.IsZero() {
			if err := f.Sink.Flush(); err != nil {
				return err
			}
		}
		f.Sink.Publish(Currency{Proof: a.Proof, Breaks: l.Breaks, Err: a.Err})
	case follow.ReportPolling:
		f.client.cluster.Log().Info("Listing again and again, since no watch shows that the copy is current", "collection", f.Name, "cause", printable.Compact(a.Cause))
	}
	return nil
}

func (f *following) start(job follow.Job, run func(context.Context) jobResult) {
	if f.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(f.ctx)
	f.jobs[job] = cancel
	f.running.Go(func() {
		defer cancel()
		last := run(ctx)
		last.ends = job
		f.send(ctx, last)
	})
}

func (f *following) cancel(job follow.Job) {
	if cancel := f.jobs[job]; cancel != nil {
		cancel()
		delete(f.jobs, job)
	}
}

// send gives the loop a job's result, unless the job is cancelled first.
func (f *following) send(ctx context.Context, r jobResult) {
	select {
	case f.results <- r:
	case <-ctx.Done():
	}
}
