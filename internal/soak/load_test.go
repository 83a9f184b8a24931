//go:build soak

package soak

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// load is the callers, and what they have seen. Only the crowd sets deadlines.
type load struct {
	watchers
	crowd          crowd
	accounts, keys ledger
	history        history
	beats          beats

	clock   *stopwatch
	getters timedPool
	workers []*worker
	running sync.WaitGroup
	stopped atomic.Bool
	// betweenRestores is held for reading during each call whose result is recorded,
	// so that it falls on one side of a restore.
	betweenRestores sync.RWMutex

	// Only the schedule's goroutine uses these.
	faults, replacements, restores int
}

// worker makes one kind of call again and again.
type worker struct {
	name             string
	calls, successes atomic.Int64
}

func (w *world) startLoad(seed uint64) {
	w.clock = &stopwatch{t: w.t, longest: map[time.Duration]time.Duration{}}
	w.t.Cleanup(w.clock.own.Run())
	w.getters = timedPool{w.pool, w.clock}
	ctx, admin := context.WithoutCancel(w.t.Context()), etcdadmin.New(w.getters)

	w.startHeartbeat(ctx)
	w.startCachedReads(ctx)
	w.startWriters(ctx)
	w.startRegisterClients(ctx, seed)
	w.start("inspection", remoteerr.Etcd, 200*time.Millisecond, func(int) error {
		defer w.clock.start("an inspection", inspectBound)()
		_, err := admin.Inspect(ctx, w.Key)
		return err
	})
	w.running.Go(func() { w.runCrowd(ctx) })
	w.startWatchers()
}

// start repeats a call of the pool's, and checks its errors.
func (w *world) start(name string, target remoteerr.Target, pause time.Duration, call func(n int) error) {
	w.repeat(name, pause, func(n int) error {
		err := call(n)
		w.checkError(name, target, err)
		return err
	})
}

func (w *world) repeat(name string, pause time.Duration, call func(n int) error) {
	k := &worker{name: name}
	w.workers = append(w.workers, k)
	w.running.Go(func() {
		for ; !w.stopped.Load(); time.Sleep(pause) {
			err := call(int(k.calls.Add(1)))
			if err == nil {
				k.successes.Add(1)
			}
		}
	})
}

// recorded keeps a call from spanning a restore.
func (w *world) recorded(call func(n int) error) func(n int) error {
	return func(n int) error {
		w.betweenRestores.RLock()
		defer w.betweenRestores.RUnlock()
		return call(n)
	}
}

func (w *world) withWritersPaused(do func()) {
	w.betweenRestores.Lock()
	defer w.betweenRestores.Unlock()
	do()
}

// checkError accepts a success, a connection error, an answer and, for an API
// call, an overload.
func (w *world) checkError(name string, target remoteerr.Target, err error) {
	switch shed, connection := isShed(err), errors.Is(err, remoteerr.ErrConnection); {
	case shed && target != remoteerr.APIServer:
		w.t.Errorf("%s: shed, though the rate limit is not for etcd: %v", name, err)
	case shed && connection:
		w.t.Errorf("%s: both an overload and a connection error: %v", name, err)
	case err != nil && !shed && !connection && !isAnswer(err):
		w.t.Errorf("%s: not a connection error, an answer or an overload: %T: %v", name, err, err)
	}
}

func isAnswer(err error) bool {
	_, fromAPI := errors.AsType[*apierrors.StatusError](err)
	_, fromEtcd := errors.AsType[rpctypes.EtcdError](err)
	s, isStatus := status.FromError(err)
	return fromAPI || fromEtcd || isStatus && (strings.Contains(s.Message(), "etcdserver:") || s.Message() == "raft proposal dropped")
}

func (w *world) stopLoad() {
	w.stopped.Store(true)
	w.running.Wait()
}

// awaitRecovery waits until each worker has had three more successes.
func (w *world) awaitRecovery() {
	before := map[*worker]int64{}
	for _, k := range w.workers {
		before[k] = k.successes.Load()
	}
	for _, k := range w.workers {
		testutil.Eventually(w.t, k.name+" to recover", func() error {
			if k.successes.Load() < before[k]+3 {
				return fmt.Errorf("the pool says %+v", w.pool.Status(w.Key))
			}
			return nil
		})
	}
}

func (w *world) summary() string {
	var calls, successes int64
	for _, k := range w.workers {
		calls, successes = calls+k.calls.Load(), successes+k.successes.Load()
	}
	return fmt.Sprintf("%d faults, with %d nodes replaced, %d restores and %d changes by churn\n"+
		"%d calls, of which %d failed; %d more in crowds, of which %d were shed\n"+
		"API writes: %v\netcd writes: %v\nshared keys: %v\ncached reads: %v\n"+
		"the longest call took %v of %v, and the longest inspection %v of %v",
		w.faults, w.replacements, w.restores, w.churned.Load(), calls, calls-successes, w.crowd.calls, w.crowd.shed,
		&w.accounts, &w.keys, w.history.count(), &w.beats,
		w.clock.longestUnder(callBound), callBound, w.clock.longestUnder(inspectBound), inspectBound)
}
