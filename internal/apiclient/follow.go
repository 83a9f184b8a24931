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

// Sink is the copy that a follower keeps. Its methods are called one at a time, and
// may block until the follower's context ends.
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

// Currency is how current a copy is.
type Currency struct {
	Proof follow.Proof
	// Breaks is the count of the API server's link for which the proof holds.
	Breaks int
	// Err may say why there is no proof. The follower keeps trying.
	Err error
}

// Follower keeps a sink up to date with one collection, across connections. Unlike a
// reflector it waits out an outage in silence, resumes the moment that the cluster is
// back, follows a restore, and knows how current the sink is.
type Follower struct {
	// Name is the collection's, for the log.
	Name string
	// Source must make its requests with what [Client.Own] returns.
	Source toolscache.ListerWatcherWithContext
	Sink   Sink
	// SpansNamespaces is set if the collection is that of a namespaced kind in all namespaces.
	SpansNamespaces bool
	// BeforeList, which may be nil, lets the source find out whether the collection has moved.
	BeforeList func(context.Context)
	// ListTimeout bounds each page of a list. Default: the APITimeout.
	ListTimeout time.Duration
	// FirstFromMemory lets the API server answer the first list from its memory. That
	// works while etcd has no quorum, and may lag, so the sink must need no proof.
	FirstFromMemory bool
	// Small is set if another list costs less than keeping a connection after a rotation.
	Small bool
	// Awaited has a value when a reader waits for the writes that Writes returns. Both may be nil.
	Awaited <-chan struct{}
	Writes  func() follow.Writes
}

// following is a Follower at work. Its jobs have goroutines of their own, which use only
// the Follower, the client and results.
type following struct {
	Follower
	client  *Client
	results chan jobResult

	ctx     context.Context
	machine *follow.Machine
	// link is the latest, and watchLink the one on which the latest watch began.
	link, watchLink *cluster.Link
	listed          bool
	jobs            map[follow.Job]context.CancelFunc
	running         sync.WaitGroup
}

// jobResult is an event, and the list or the change that it stands for.
type jobResult struct {
	event  follow.Event
	list   runtime.Object
	change watch.Event
	// ends is the job whose last event it is, or 0.
	ends follow.Job
}

// Follow runs a follower until ctx or the cluster has ended.
func (c *Client) Follow(ctx context.Context, follower Follower) {
	ctx, cancel := context.WithCancel(logr.NewContext(ctx, logr.Discard())) // Failures go to the sink.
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
		f.step(jobResult{event: follow.Connected{}})
		f.serve()
		f.step(jobResult{event: follow.Disconnected{}})
	}
}

// serve steps the machine until there is a break. A result that comes with the break is
// dropped, since the break ends every job.
func (f *following) serve() {
	timer := time.NewTimer(task.Never)
	defer timer.Stop()
	for {
		timer.Stop()
		if deadline := f.machine.Deadline(); !deadline.IsZero() {
			timer.Reset(time.Until(deadline))
		}
		next := f.next(timer.C)
		if f.ctx.Err() != nil || f.link.Conn.Superseded() && !f.followRotation() {
			return
		}
		f.step(next)
	}
}

// followRotation moves on to a connection that has taken over from a working one, and
// reports false if none has. The watch stays where it is. Only its own bookmark can show
// that it was still alive, and so that the next may go on from its position.
func (f *following) followRotation() bool {
	var next *cluster.Link
	f.client.cluster.WaitUntil(f.ctx, func(s *cluster.Snapshot) bool {
		next = s.APILink()
		return next != nil || !s.API.Serving()
	})
	if f.Small || next == nil || next.Breaks != f.link.Breaks {
		return false
	}
	f.link = next
	f.step(jobResult{event: follow.Connected{}})
	return true
}

// next prefers a result to a tick: if the sink has held the loop up, the job is not what is late.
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

func (f *following) step(r jobResult) {
	f.cancel(r.ends)
	for _, action := range f.machine.Step(time.Now(), r.event) {
		if err := f.perform(action, r); err != nil {
			f.step(jobResult{event: follow.Rejected{Err: err}}) // This takes the place of the step's Publish.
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
		f.start(a.Job, func(ctx context.Context) jobResult { return f.list(ctx, a.Job, fromMemory) })
	case follow.Mark:
		watched := f.watchLink // The mark must reach the watch's server, to move its cache on.
		f.start(a.Job, func(ctx context.Context) jobResult { return f.mark(ctx, a.Job, watched) })
	case follow.Watch:
		f.watchLink = l
		f.start(a.Job, func(ctx context.Context) jobResult { return f.watch(ctx, a, l) })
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
