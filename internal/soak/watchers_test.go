package soak

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// watchers follow what the writers write. Only Forget may end their watches.
type watchers struct {
	stopWatchers func()
	accounts     atomic.Pointer[atomic.Int64] // adds that the latest watch has had
	revision     atomic.Int64                 // the last that the etcd watch has had
}

func (s *watchers) startWatchers(w *world) {
	ctx, cancel := context.WithCancel(w.t.Context())
	var wg sync.WaitGroup
	s.stopWatchers = func() {
		cancel()
		wg.Wait()
	}
	w.t.Cleanup(s.stopWatchers)
	s.accounts.Store(new(atomic.Int64))
	s.revision.Store(1)
	wg.Go(func() { s.watchAccounts(ctx, w) })
	wg.Go(func() { s.watchEtcd(ctx, w) })
}

func (s *watchers) watchAccounts(ctx context.Context, w *world) {
	var last etcdpool.Watch
	for ; ctx.Err() == nil; task.Pause(ctx, 100*time.Millisecond, nil) {
		adds := new(atomic.Int64)
		watch, err := w.pool.Watch(w.Key, "soak", &corev1.ServiceAccount{}, toolscache.ResourceEventHandlerFuncs{
			AddFunc:    func(any) { adds.Add(1) },
			DeleteFunc: func(any) { w.t.Error("a watch saw a deletion that never was") },
		})
		if err == nil && *watch != last {
			last = *watch
			s.accounts.Store(adds)
		}
	}
}

func (s *watchers) watchEtcd(ctx context.Context, w *world) {
	for ; ctx.Err() == nil; task.Pause(ctx, 50*time.Millisecond, nil) {
		c, err := w.pool.Etcd(ctx, w.Key)
		if err != nil {
			continue
		}
		for response := range c.Watch(ctx, "write/", clientv3.WithPrefix(), clientv3.WithRev(s.revision.Load()+1)) {
			if err := response.Err(); err != nil && ctx.Err() == nil {
				if failure, ok := remoteerr.Find(err); !ok || failure.Err.Error() != "the cluster was forgotten" {
					w.t.Errorf("the etcd watch ended: %v", err)
				}
			}
			for _, event := range response.Events {
				if before := s.revision.Swap(event.Kv.ModRevision); event.Kv.ModRevision != before+1 {
					w.t.Errorf("revision %d followed %d", event.Kv.ModRevision, before)
				}
			}
		}
	}
}

func (l *load) checkWatchers() {
	ctx := l.t.Context()
	accounts := testutil.Must(l.API.Client.CoreV1().ServiceAccounts("").List(ctx, metav1.ListOptions{}))
	testutil.EventuallyEqual(l.t, "the API watch", func() int { return int(l.accounts.Load().Load()) }, len(accounts.Items))
	testutil.EventuallyEqual(l.t, "the etcd watch", l.revision.Load, testutil.Must(l.Etcd.Admin().Get(ctx, "key")).Header.Revision)
}
