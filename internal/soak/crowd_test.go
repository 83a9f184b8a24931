//go:build soak

package soak

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	// qps leaves room for the steady load, which takes about a third of it.
	qps, burst = 20, 10
	// crowdInterval has a crowd call at five times the limit.
	crowdInterval = time.Second / (5 * qps)
)

// crowdDeadlines are one that is shorter than maxQueueWait, one that is longer,
// and none. Their number is odd, so that reads and writes each get all of them.
var crowdDeadlines = []time.Duration{maxQueueWait / 2, 2 * maxQueueWait, 0}

// crowd is API callers who do not wait for each other.
type crowd struct {
	// The crowd calls while either is set. During an outage its calls are refused
	// before they queue, so it stays until one has been shed.
	summoned, noneShed atomic.Bool

	mu          sync.Mutex
	calls, shed int
}

func (c *crowd) summon() (dismiss func()) {
	c.noneShed.Store(true)
	c.summoned.Store(true)
	return func() { c.summoned.Store(false) }
}

func isShed(err error) bool {
	_, shed := errors.AsType[*remoteerr.OverloadError](err)
	return shed
}

// runCrowd returns when the load has stopped.
func (w *world) runCrowd(ctx context.Context) {
	tick := time.NewTicker(crowdInterval)
	defer tick.Stop()
	for n := 0; !w.stopped.Load(); n++ {
		<-tick.C
		if w.crowd.summoned.Load() || w.crowd.noneShed.Load() {
			w.running.Go(func() { w.callInCrowd(ctx, n) })
		}
	}
}

func (w *world) callInCrowd(ctx context.Context, n int) {
	name, writes := "crowd"+strconv.Itoa(n), n%2 == 0
	w.betweenRestores.RLock()
	defer w.betweenRestores.RUnlock()
	bound := callBound
	if deadline := crowdDeadlines[n%len(crowdDeadlines)]; deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadline)
		defer cancel()
		defer w.clock.start(name+" with its getter", deadline)()
		bound = deadline
	}
	c, err := w.getters.LiveClient(ctx, w.Key)
	if err == nil {
		stop := w.clock.start(name, bound)
		if writes {
			err = createAccount(ctx, c, name)
		} else {
			err = c.Get(ctx, sentinel, &corev1.ServiceAccount{})
		}
		stop()
	}
	w.checkError(name, remoteerr.APIServer, err)
	if writes {
		w.accounts.told(name, err)
	}
	w.crowd.note(err)
}

func (c *crowd) note(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls++
	if isShed(err) {
		c.shed++
		c.noneShed.Store(false)
	}
}

// awaitShedding fails the test if a crowd has come and none of it is ever shed.
func (w *world) awaitShedding() {
	testutil.Eventually(w.t, "a call of the last crowd to be shed", func() error {
		if w.crowd.noneShed.Load() {
			return fmt.Errorf("the pool says %+v", w.pool.Status(w.Key))
		}
		return nil
	})
}
