package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

var key = types.NamespacedName{Namespace: "default", Name: "demo"}

// demo is the stage. One API server plays both clusters: the manager reaches it
// directly, and the pool through a relay that the steps break.
type demo struct {
	cluster    *testutil.Cluster
	relays     []*testutil.Relay // every endpoint that the cluster has had
	pool       *etcdpool.Pool
	goroutines *testutil.Goroutines

	stopManager context.CancelFunc
	manager     sync.WaitGroup

	began  time.Time // when the current step did
	latest atomic.Pointer[pass]
	passes atomic.Int64
}

// start may fail halfway. Call close either way.
func (d *demo) start(ctx context.Context) (err error) {
	d.cluster, err = testutil.NewCluster(ctx, testutil.ClusterOptions{Key: key, Etcd: testutil.EtcdOptions{Members: 3, NodePrefix: "cp"}})
	if err != nil {
		return err
	}
	d.relays = append(d.relays, d.cluster.Relay())

	options := ctrl.Options{Cache: cache.Options{DefaultNamespaces: map[string]cache.Config{key.Namespace: {}}}}
	options.Metrics.BindAddress = "0"
	mgr, err := ctrl.NewManager(d.cluster.API.AdminConfig(), options)
	if err != nil {
		return err
	}
	d.pool, err = addReconciler(mgr, func(p pass) {
		d.latest.Store(&p)
		d.passes.Add(1)
	})
	if err != nil {
		return err
	}
	subscription := testutil.GoroutineBaseline("etcdpool.(*Pool).Subscribe")
	ctx, d.stopManager = context.WithCancel(ctx)
	d.manager.Go(func() {
		if err := mgr.Start(ctx); err != nil {
			fmt.Fprintln(os.Stderr, "the manager stopped:", err)
		}
	})
	// The event source's goroutine belongs to the controller, and so in the baseline.
	if err := await(ctx, "the controller to start", func() error {
		if subscription.Count() == 0 {
			return errors.New("it has not subscribed to the pool's events")
		}
		return nil
	}); err != nil {
		return err
	}
	d.goroutines = testutil.GoroutineBaseline(testutil.CoreFrames("go-etcdpool/etcdadmin.")...)
	return nil
}

func (d *demo) close() {
	if d.stopManager != nil {
		d.stopManager()
		d.manager.Wait()
	}
	if d.cluster != nil {
		if err := d.cluster.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "cleaning up:", err)
		}
	}
}

// sockets counts the pool's connections, at their far end.
func (d *demo) sockets() (n int) {
	for _, relay := range d.relays {
		n += relay.Open()
	}
	return n
}
