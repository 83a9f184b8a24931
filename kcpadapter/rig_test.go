package kcpadapter_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	testutil.Main(m, testutil.ManagerLeftover)
}

// rig is a workload cluster, and a manager whose API server holds its Secrets.
type rig struct {
	*testutil.Cluster
	t    *testing.T
	mgr  manager.Manager
	pool *etcdpool.Pool
	logs testutil.Logs
}

func newRig(t *testing.T, options testutil.ClusterOptions) *rig {
	r := &rig{t: t, Cluster: testutil.NewTestCluster(t, options)}
	for _, secret := range r.Secrets() {
		r.create(secret)
	}
	return r
}

// manage makes the manager and its pool. Timers are out of the picture, so only
// the watch or a failure makes the pool read a Secret again.
func (r *rig) manage(config *rest.Config, mgrOptions manager.Options, options kcpadapter.Options) {
	r.t.Helper()
	mgrOptions.Logger, mgrOptions.Metrics.BindAddress = r.logs.Logger(0), "0"
	r.mgr = testutil.Must(manager.New(config, mgrOptions))
	options.Pool.RefreshInterval, options.Pool.ProbeInterval = time.Hour, time.Hour
	options.Pool.Profile.Route = etcdpool.PortForward{Selector: r.Selector()}
	var err error
	r.pool, err = kcpadapter.NewPool(r.mgr, options)
	testutil.NoError(r.t, err)
	r.t.Cleanup(r.pool.Close)
}

// start runs the manager. stop returns when it has stopped.
func (r *rig) start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- r.mgr.Start(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Errorf("the manager: %v", err)
		}
	})
	r.t.Cleanup(stop)
	return stop
}

// control adds a controller, named as the cluster is, with one request queued.
func (r *rig) control(reconciler reconcile.Reconciler, needsLeader bool) {
	c := testutil.Must(controller.New(r.ID, r.mgr, controller.Options{Reconciler: reconciler, NeedLeaderElection: &needsLeader}))
	testutil.NoError(r.t, c.Watch(source.Func(func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
		queue.Add(reconcile.Request{NamespacedName: r.Key})
		return nil
	})))
}

func (r *rig) create(secret *corev1.Secret) {
	testutil.Must(r.API.Client.CoreV1().Secrets(r.Key.Namespace).Create(r.t.Context(), secret, metav1.CreateOptions{}))
}

func (r *rig) deleteKubeconfig() {
	testutil.NoError(r.t, r.API.Client.CoreV1().Secrets(r.Key.Namespace).Delete(r.t.Context(), r.KubeconfigSecret().Name, metav1.DeleteOptions{}))
}

// move changes the endpoint in the Secret. Old connections stay alive, and new
// ones to the old address are refused.
func (r *rig) move() (from, to *testutil.Relay) {
	from = r.Relay()
	to = testutil.Must(r.MoveEndpoint())
	from.Refuse()
	testutil.Must(r.API.Client.CoreV1().Secrets(r.Key.Namespace).Update(r.t.Context(), r.KubeconfigSecret(), metav1.UpdateOptions{}))
	return from, to
}

// callAPI gets a client and makes one call.
func (r *rig) callAPI(ctx context.Context) error {
	clientset, err := r.pool.Clientset(ctx, r.Key)
	if err == nil {
		_, err = clientset.CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})
	}
	return err
}

func (r *rig) awaitEndpoint(relay *testutil.Relay) {
	r.t.Helper()
	testutil.Eventually(r.t, "the pool uses the new address", func() error {
		config, err := r.pool.RESTConfig(r.t.Context(), r.Key)
		if err == nil && config.Host != relay.URL() {
			return fmt.Errorf("it uses %s", config.Host)
		}
		return err
	})
}

func (r *rig) reason() remoteerr.Reason {
	if err, ok := remoteerr.Find(r.callAPI(r.t.Context())); ok {
		return err.Reason
	}
	return ""
}

func await[T any](t *testing.T, what string, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(time.Minute):
		t.Fatalf("waited a minute until %s", what)
		panic("unreachable")
	}
}
