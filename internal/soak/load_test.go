package soak

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// load is callers that never set a deadline, and what they have seen.
type load struct {
	*world
	watchers
	workers    []*worker
	running    sync.WaitGroup
	stopped    atomic.Bool
	api, store *worker // the writers
}

// worker makes one kind of call again and again. Its goroutine owns its fields
// until the load has stopped, but for successes.
type worker struct {
	name      string
	successes atomic.Int64
	results   []error
	longest   time.Duration
}

var sentinel = client.ObjectKey{Namespace: "default", Name: "sentinel"}

func startLoad(w *world) *load {
	l := &load{world: w}
	ctx, admin := context.WithoutCancel(w.t.Context()), etcdadmin.New(w.pool)
	testutil.Must(w.API.Client.CoreV1().ServiceAccounts("default").Create(ctx,
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: sentinel.Name}}, metav1.CreateOptions{}))

	l.api = l.start("API write", 150*time.Millisecond, func(n int) error {
		c, err := w.pool.LiveClient(ctx, w.Key)
		if err != nil {
			return err
		}
		// A generated name lets a second attempt succeed too, and so show.
		return c.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: "default", GenerateName: strconv.Itoa(n) + "-"}})
	})
	l.store = l.start("etcd write", 30*time.Millisecond, func(n int) error {
		c, err := w.pool.Etcd(ctx, w.Key)
		if err == nil {
			_, err = c.Put(ctx, "write/"+strconv.Itoa(n), "")
		}
		return err
	})
	l.start("cached read", 20*time.Millisecond, func(int) error {
		c, err := w.pool.Client(ctx, w.Key)
		if err == nil {
			err = c.Get(ctx, sentinel, &corev1.ServiceAccount{})
		}
		if apierrors.IsNotFound(err) && !errors.Is(err, remoteerr.ErrConnection) {
			w.t.Errorf("the cache lied: %v", err)
		}
		return err
	})
	for _, node := range w.Nodes() {
		l.start("read on "+node.Name, 100*time.Millisecond, func(int) error {
			c, err := w.pool.EtcdMember(ctx, w.Key, node.Name)
			if err == nil {
				_, err = c.Get(ctx, "key")
			}
			return err
		})
	}
	l.start("inspection", 200*time.Millisecond, func(int) error {
		_, err := admin.Inspect(ctx, w.Key)
		return err
	})
	l.startWatchers(w)
	return l
}

func (l *load) start(name string, pause time.Duration, call func(n int) error) *worker {
	k := &worker{name: name}
	l.workers = append(l.workers, k)
	l.running.Go(func() {
		for ; !l.stopped.Load(); time.Sleep(pause) {
			overdue := time.AfterFunc(callBound, func() { l.t.Errorf("%s: a call has taken more than %v", name, callBound) })
			began := time.Now()
			err := call(len(k.results))
			overdue.Stop()
			k.results, k.longest = append(k.results, err), max(k.longest, time.Since(began))
			if err == nil {
				k.successes.Add(1)
			} else if !errors.Is(err, remoteerr.ErrConnection) && !isAnswer(err) {
				l.t.Errorf("%s: neither a connection error nor an answer: %T: %v", name, err, err)
			}
		}
	})
	return k
}

func isAnswer(err error) bool {
	_, fromAPI := errors.AsType[*apierrors.StatusError](err)
	_, fromEtcd := errors.AsType[rpctypes.EtcdError](err)
	s, isStatus := status.FromError(err)
	return fromAPI || fromEtcd || isStatus && (strings.Contains(s.Message(), "etcdserver:") || s.Message() == "raft proposal dropped")
}

func (l *load) stop() {
	l.stopped.Store(true)
	l.running.Wait()
}

func (l *load) awaitRecovery() {
	for _, k := range l.workers {
		target := k.successes.Load() + 3
		testutil.Eventually(l.t, k.name+" to recover", func() error {
			if k.successes.Load() < target {
				return fmt.Errorf("the pool says %+v", l.pool.Status(l.Key))
			}
			return nil
		})
	}
}

// checkWrites compares what the writers were told with what the servers hold.
func (l *load) checkWrites() {
	ctx := l.t.Context()
	applied := map[string]int{}
	for _, item := range testutil.Must(l.API.Client.CoreV1().ServiceAccounts("default").List(ctx, metav1.ListOptions{})).Items {
		applied[strings.TrimSuffix(item.GenerateName, "-")]++
	}
	l.compare(l.api, applied)
	clear(applied)
	for _, kv := range testutil.Must(l.Etcd.Admin().Get(ctx, "write/", clientv3.WithPrefix())).Kvs {
		applied[strings.TrimPrefix(string(kv.Key), "write/")] = int(kv.Version)
	}
	l.compare(l.store, applied)
}

func (l *load) compare(k *worker, applied map[string]int) {
	for n, err := range k.results {
		least, most := 0, 1
		if failure, ok := remoteerr.Find(err); ok && !failure.MaybeSent {
			most = 0
		} else if err == nil {
			least = 1
		}
		if times := applied[strconv.Itoa(n)]; times < least || times > most {
			l.t.Errorf("%s %d was applied %d times, and returned: %v", k.name, n, times, err)
		}
	}
}

func (l *load) summary() string {
	var calls, failed, maybeSent int
	var longest time.Duration
	for _, k := range l.workers {
		calls, failed, longest = calls+len(k.results), failed+len(k.results)-int(k.successes.Load()), max(longest, k.longest)
	}
	for _, err := range append(l.api.results, l.store.results...) {
		if failure, ok := remoteerr.Find(err); ok && failure.MaybeSent {
			maybeSent++
		}
	}
	return fmt.Sprintf("%d faults; %d calls, of which %d failed; %d writes acknowledged and %d with an unknown outcome; the longest call took %v",
		*faultCount, calls, failed, l.api.successes.Load()+l.store.successes.Load(), maybeSent, longest.Round(time.Millisecond))
}
