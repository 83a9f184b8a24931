package apiclient

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"hash/fnv"
	"io"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/pager"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file makes a follower's requests.

// markName is the made-up name, and namespace, that [following.mark] selects so that its list matches nothing.
const markName = "etcdpool-mark"

// list fetches the whole collection in pages, which may come over different connections.
func (f *following) list(ctx context.Context, job follow.Job, fromMemory bool) jobResult {
	var options metav1.ListOptions
	if fromMemory {
		options.ResourceVersion = "0"
	}
	if f.BeforeList != nil {
		f.BeforeList(ctx)
	}
	pages := f.newQuota("the list of " + f.Name)
	list, _, err := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return f.page(ctx, options, pages)
	}).ListWithAlloc(ctx, options)
	return answerTo(job, list, err)
}

func (f *following) newQuota(what string) *quota {
	return &quota{Limit: cmp.Or(f.MaxList, f.client.options.MaxList), what: what}
}

// answerTo turns the outcome of a list or a mark into the job's last event.
func answerTo(job follow.Job, list runtime.Object, err error) jobResult {
	if err != nil {
		return endOf(job, err)
	}
	version, err := meta.NewAccessor().ResourceVersion(list)
	if err != nil {
		return endOf(job, err)
	}
	return jobResult{event: follow.Answered{Job: job, Version: version}, list: list}
}

// endOf turns an error into the job's last event.
func endOf(job follow.Job, err error) jobResult {
	expired := apierrors.IsResourceExpired(err) || apierrors.IsGone(err)
	failure, unreached := remoteerr.Find(err)
	return jobResult{event: follow.Ended{
		Job: job, Err: err, Unreached: unreached, TooLarge: unreached && failure.Reason == remoteerr.TooLarge, Unresumable: expired,
	}}
}

// probeAfter waits for a probe of l if err is a connection error. That holds back the job's result until the probe has
// judged the connection. If the connection is broken, the follower's machine then learns of the break first, and
// readers get the cluster's error instead of this one job's.
func probeAfter(ctx context.Context, l *cluster.Link, err error) {
	if errors.Is(err, remoteerr.ErrConnection) && ctx.Err() == nil {
		l.Probe(ctx)
	}
}

// page fetches one page over the connection that serves now. If that connection is replaced meanwhile, no probe would
// notice it going silent. So from then on, page gives up once no bytes have arrived for a ProbeTimeout.
func (f *following) page(ctx context.Context, options metav1.ListOptions, pages *quota) (runtime.Object, error) {
	l := f.client.cluster.WaitForAPI(ctx)
	if l == nil {
		return nil, errReplaced
	}
	arriving, giveUp := context.WithCancel(ctx)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer giveUp()
	var moved task.Stamp
	moved.Touch()
	watchdog.Go(func() {
		defer giveUp()
		task.Pause(arriving, task.Never, l.Conn.Serving().Done())
		for arriving.Err() == nil && time.Since(moved.Time()) < f.client.options.ProbeTimeout {
			task.Pause(arriving, time.Until(moved.Time().Add(f.client.options.ProbeTimeout)), nil)
		}
	})
	timeout := f.client.apiTimeout(ctx)
	if f.ListTimeout > 0 {
		timeout = timeLimit{f.ListTimeout, "Cache.ListTimeout"}
	}
	page, err := f.Source.ListWithContext(pin{link: l, timeout: timeout, quota: pages, moved: &moved}.onto(arriving), options)
	if err != nil && arriving.Err() != nil {
		return nil, l.Scope.Wrap(errReplaced)
	}
	probeAfter(ctx, l, err)
	return page, err
}

// stampedBody records when a response's bytes last arrived.
type stampedBody struct {
	io.ReadCloser
	moved *task.Stamp
}

func (b stampedBody) Read(p []byte) (int, error) {
	defer b.moved.Touch()
	return b.ReadCloser.Read(p)
}

// mark fetches a mark, the version that the watch must reach to give a proof. It takes the version of a list that
// selects one made-up name, so that the server looks up one key and scans nothing. If the Source has a field selector
// of its own, that replaces the one given here, and the Limit of 1 keeps the answer small.
func (f *following) mark(ctx context.Context, job follow.Job, l *cluster.Link) jobResult {
	one := fields.Set{"metadata.name": markName}
	if f.SpansNamespaces {
		one["metadata.namespace"] = markName
	}
	pinned := pin{link: l, timeout: f.client.apiTimeout(ctx), quota: f.newQuota("a list of one name"), proves: true}
	list, err := f.Source.ListWithContext(pinned.onto(ctx), metav1.ListOptions{FieldSelector: one.String(), Limit: 1})
	probeAfter(ctx, l, err)
	return answerTo(job, list, err)
}

// watch runs one watch and sends its events to the loop. It sets no time limit: the machine cancels an overdue watch.
func (f *following) watch(ctx context.Context, a follow.Watch, l *cluster.Link, received *quota) jobResult {
	options := metav1.ListOptions{ResourceVersion: a.From, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(a.Life.Seconds()))}
	w, err := f.Source.WatchWithContext(pin{link: l, timeout: timeLimit{limit: task.Never}, quota: received, proves: true}.onto(ctx), options)
	if err != nil {
		probeAfter(ctx, l, err)
		return endOf(a.Job, err)
	}
	defer func() {
		w.Stop()
		// Drain the channel. A watch that is wrapped in watch.Filter has a goroutine, which would otherwise block for
		// ever on sending its last event.
		for range w.ResultChan() { //nolint:revive // See above.
		}
	}()
	f.send(ctx, jobResult{event: follow.Opened{Job: a.Job, At: time.Now()}})
	for change := range w.ResultChan() {
		event, err := describe(a.Job, change)
		if err != nil {
			return jobResult{event: follow.Ended{Job: a.Job, Err: err, Unresumable: true}}
		}
		f.send(ctx, jobResult{event: event, change: change})
	}
	return jobResult{event: follow.Ended{Job: a.Job}}
}

// describe puts an event of a watch into the machine's terms.
func describe(job follow.Job, change watch.Event) (follow.Event, error) {
	if change.Type == watch.Error {
		return nil, apierrors.FromObject(change.Object)
	}
	version, err := meta.NewAccessor().ResourceVersion(change.Object)
	if err != nil || change.Type == watch.Bookmark {
		return follow.Bookmarked{Job: job, Version: version}, err
	}
	digest := fnv.New64a()
	err = json.NewEncoder(digest).Encode(change)
	return follow.Changed{Job: job, Change: follow.Change{Version: version, Digest: digest.Sum64()}}, err
}
