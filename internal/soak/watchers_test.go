//go:build soak

package soak

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// watchers follow what the writers write. Only Forget may end their watches, and
// a restore that on etcd.
type watchers struct {
	stopWatchers func()
	// restoring is set from a restore until the watchers have caught up with it.
	restoring    atomic.Bool
	accountsSeen atomic.Pointer[atomic.Int64] // adds less deletions, by the latest watch
	putsSeen     atomic.Int64                 // since etcd's watch last began afresh
}

func (w *world) startWatchers() {
	ctx, cancel := context.WithCancel(w.t.Context())
	var wg sync.WaitGroup
	w.stopWatchers = func() {
		cancel()
		wg.Wait()
	}
	w.t.Cleanup(w.stopWatchers)
	w.accountsSeen.Store(new(atomic.Int64))
	wg.Go(func() { w.watchAccounts(ctx) })
	wg.Go(func() { w.watchEtcd(ctx) })
}

func (w *world) watchAccounts(ctx context.Context) {
	var last etcdpool.Watch
	for ; ctx.Err() == nil; task.Pause(ctx, 100*time.Millisecond, nil) {
		seen := new(atomic.Int64)
		watch, err := w.pool.Watch(w.Key, "soak", &corev1.ServiceAccount{}, toolscache.ResourceEventHandlerFuncs{
			AddFunc: func(any) { seen.Add(1) },
			DeleteFunc: func(any) {
				if !w.restoring.Load() {
					w.t.Error("a watch saw a deletion that never was")
				}
				seen.Add(-1)
			},
		})
		if err == nil && *watch != last {
			last = *watch
			w.accountsSeen.Store(seen)
		}
	}
}

func (w *world) watchEtcd(ctx context.Context) {
	var revision int64
	for ; ctx.Err() == nil; task.Pause(ctx, 50*time.Millisecond, nil) {
		c, err := w.pool.Etcd(ctx, w.Key)
		if err != nil {
			continue
		}
		for response := range c.Watch(ctx, keyPrefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
			switch err := response.Err(); {
			case err == nil, ctx.Err() != nil, endedWith(err, "the cluster was forgotten"):
			case endedWith(err, "restored") && w.restoring.Load():
				revision = 0
				w.putsSeen.Store(0)
			default:
				w.t.Errorf("the etcd watch ended: %v", err)
			}
			for _, event := range response.Events {
				if event.Kv.ModRevision <= revision {
					w.t.Errorf("revision %d followed %d", event.Kv.ModRevision, revision)
				}
				revision = event.Kv.ModRevision
				w.putsSeen.Add(1)
			}
		}
	}
}

func endedWith(err error, cause string) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Reason == remoteerr.Closed && strings.Contains(failure.Err.Error(), cause)
}

// awaitWatchers fails the test unless each watcher comes to have seen what is
// stored, no more and no less. The writers must be still.
func (w *world) awaitWatchers() {
	await := func(what string, e *testutil.Etcd, prefix string, seen func() int64) {
		testutil.Eventually(w.t, what+" to catch up", func() error {
			// A write whose outcome is unknown may still arrive, so this reads each time.
			stored, err := w.stored(e, prefix)
			if got := seen(); err == nil && got != int64(len(stored)) {
				err = fmt.Errorf("it has seen %d of %d", got, len(stored))
			}
			return err
		})
	}
	await("the API watch", w.API.Store, accountPrefix, func() int64 { return w.accountsSeen.Load().Load() })
	await("the etcd watch", w.Etcd, keyPrefix, w.putsSeen.Load)
}
