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

// load is the callers, and what they have seen. Only the crowd sets deadlines.
type load struct {
	*world
	watchers
	clock     *stopwatch
	getters   timedPool
	workers   []*worker
	running   sync.WaitGroup
	stopped   atomic.Bool
	api, etcd *worker // the writers
}

// worker makes one kind of call again and again. Its goroutine owns its fields
// until the load has stopped, but for successes.
type worker struct {
	name      string
	successes atomic.Int64
	results   []error
}

var sentinel = client.ObjectKey{Namespace: "default", Name: "sentinel"}

func startLoad(w *world) *load {
	clock := &stopwatch{t: w.t, longest: map[time.Duration]time.Duration{}}
	l := &load{world: w, clock: clock, getters: timedPool{w.pool, clock}}
	ctx, admin := context.WithoutCancel(w.t.Context()), etcdadmin.New(l.getters)
	testutil.Must(w.API.Client.CoreV1().ServiceAccounts("default").Create(ctx,
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: sentinel.Name}}, metav1.CreateOptions{}))

	l.api = l.start("API write", remoteerr.APIServer, 150*time.Millisecond, func(n int) error {
		c, err := l.getters.LiveClient(ctx, w.Key)
		if err != nil {
			return err
		}
		defer clock.start("an API write", callBound)()
		return createAccount(ctx, c, strconv.Itoa(n))
	})
	l.etcd = l.start("etcd write", remoteerr.Etcd, 30*time.Millisecond, func(n int) error {
		c, err := l.getters.Etcd(ctx, w.Key)
		if err != nil {
			return err
		}
		defer clock.start("an etcd write", callBound)()
		_, err = c.Put(ctx, "write/"+strconv.Itoa(n), "")
		return err
	})
	l.start("cached read", remoteerr.APIServer, 20*time.Millisecond, func(int) error {
		c, err := l.getters.Client(ctx, w.Key)
		if err != nil {
			return err
		}
		defer clock.start("a cached read", callBound)()
		err = c.Get(ctx, sentinel, &corev1.ServiceAccount{})
		if apierrors.IsNotFound(err) && !errors.Is(err, remoteerr.ErrConnection) {
			w.t.Errorf("the cache lied: %v", err)
		}
		return err
	})
	for _, node := range w.Nodes() {
		l.start("read on "+node.Name, remoteerr.Etcd, 100*time.Millisecond, func(int) error {
			c, err := l.getters.EtcdMember(ctx, w.Key, node.Name)
			if err != nil {
				return err
			}
			defer clock.start("a read on "+node.Name, callBound)()
			_, err = c.Get(ctx, "key")
			return err
		})
	}
	l.start("inspection", remoteerr.Etcd, 200*time.Millisecond, func(int) error {
		defer clock.start("an inspection", inspectBound)()
		_, err := admin.Inspect(ctx, w.Key)
		return err
	})
	l.running.Go(func() { l.runCrowd(ctx) })
	l.startWatchers(w)
	return l
}

// createAccount has the server complete the name, which lets a second attempt
// succeed too, and so show.
func createAccount(ctx context.Context, c client.Client, name string) error {
	return c.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: "default", GenerateName: name + "-"}})
}

func (l *load) start(name string, target remoteerr.Target, pause time.Duration, call func(n int) error) *worker {
	k := &worker{name: name}
	l.workers = append(l.workers, k)
	l.running.Go(func() {
		for ; !l.stopped.Load(); time.Sleep(pause) {
			err := call(len(k.results))
			k.results = append(k.results, err)
			if err == nil {
				k.successes.Add(1)
			}
			l.checkError(name, target, err)
		}
	})
	return k
}

// checkError accepts a success, a connection error, an answer and, for an API
// call, an overload.
func (l *load) checkError(name string, target remoteerr.Target, err error) {
	switch shed, connection := isShed(err), errors.Is(err, remoteerr.ErrConnection); {
	case shed && target != remoteerr.APIServer:
		l.t.Errorf("%s: shed, though the rate limit is not for etcd: %v", name, err)
	case shed && connection:
		l.t.Errorf("%s: both an overload and a connection error: %v", name, err)
	case err != nil && !shed && !connection && !isAnswer(err):
		l.t.Errorf("%s: not a connection error, an answer or an overload: %T: %v", name, err, err)
	}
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
	for name, err := range l.crowd.writes {
		l.checkWrite(name, err, applied[name])
	}
	clear(applied)
	for _, kv := range testutil.Must(l.Etcd.Admin().Get(ctx, "write/", clientv3.WithPrefix())).Kvs {
		applied[strings.TrimPrefix(string(kv.Key), "write/")] = int(kv.Version)
	}
	l.compare(l.etcd, applied)
}

func (l *load) compare(k *worker, applied map[string]int) {
	for n, err := range k.results {
		l.checkWrite(fmt.Sprint(k.name, " ", n), err, applied[strconv.Itoa(n)])
	}
}

func (l *load) checkWrite(name string, err error, times int) {
	least, most := 0, 1
	switch failure, failed := remoteerr.Find(err); {
	case err == nil:
		least = 1
	case isShed(err), failed && !failure.MaybeSent:
		most = 0
	}
	if times < least || times > most {
		l.t.Errorf("%s was applied %d times, and returned: %v", name, times, err)
	}
}

func (l *load) summary() string {
	var calls, failed, maybeSent int
	for _, k := range l.workers {
		calls, failed = calls+len(k.results), failed+len(k.results)-int(k.successes.Load())
	}
	for _, err := range append(l.api.results, l.etcd.results...) {
		if failure, ok := remoteerr.Find(err); ok && failure.MaybeSent {
			maybeSent++
		}
	}
	return fmt.Sprintf("%d faults; %d calls, of which %d failed; %d writes acknowledged and %d with an unknown outcome; "+
		"%d more calls in crowds, of which %d were shed; %d changes by churn; the longest call took %v of %v, and the longest inspection %v of %v",
		*faultCount, calls, failed, l.api.successes.Load()+l.etcd.successes.Load(), maybeSent, l.crowd.calls, l.crowd.shed, l.churned.Load(),
		l.clock.longestUnder(callBound), callBound, l.clock.longestUnder(inspectBound), inspectBound)
}
