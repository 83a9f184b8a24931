package apiclient

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file is the half of a follower's round that lists. A long list may span
// several connections.

func (f *Follower) list(ctx context.Context) error {
	var options metav1.ListOptions
	if f.FirstFromMemory {
		options.ResourceVersion = "0"
	}
	list, _, err := pager.New(f.page).ListWithAlloc(ctx, options)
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

// page asks on the connection that serves now. If that is replaced, no probe
// looks after it any more, so the page is given up once it stops arriving.
func (f *Follower) page(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	l := f.client.WaitForAPI(ctx)
	if l == nil {
		return nil, errReplaced
	}
	ctx, cancel := context.WithCancel(ctx)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer cancel()
	flow := newFlow()
	watchdog.Go(func() {
		defer cancel()
		task.Pause(ctx, task.Never, l.Conn.Serving().Done())
		for ctx.Err() == nil && time.Since(flow.moved.Time()) < f.client.ProbeTimeout {
			task.Pause(ctx, time.Until(flow.moved.Time().Add(f.client.ProbeTimeout)), nil)
		}
	})
	return f.Source.ListWithContext(pin{link: l, timeout: f.ListTimeout, flow: flow}.onto(ctx), options)
}
