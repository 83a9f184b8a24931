package etcdpool_test

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// neverDown runs a disturbance, waits for a probe to pass after it, and fails
// the test if the cluster was announced as down meanwhile.
func (f *fixture) neverDown(disturb func()) {
	f.t.Helper()
	ctx, cancel := context.WithCancel(f.t.Context())
	var listening sync.WaitGroup
	defer listening.Wait()
	defer cancel()
	events := f.pool.Subscribe(ctx)
	listening.Go(func() {
		for event := range events {
			if event.Type == etcdpool.EventDisconnected {
				f.t.Errorf("the cluster was announced as down: %v", event.Err)
			}
		}
	})
	disturb()
	ended := time.Now()
	testutil.EventuallyEqual(f.t, "a probe passes", func() bool {
		status := f.status()
		return status.State == etcdpool.StateConnected && status.LastSuccess.After(ended)
	}, true)
}

// counted has a hook count its requests.
func counted(n *atomic.Int32, hook testutil.Hook) testutil.Hook {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		n.Add(1)
		hook(w, r, next)
	}
}

func awaitAtLeast(t *testing.T, what string, n *atomic.Int32, want int32) {
	t.Helper()
	testutil.EventuallyEqual(t, what, func() bool { return n.Load() >= want }, true)
}

func TestTroubleThatIsNoOutageDoesNotMakeTheClusterDown(t *testing.T) {
	t.Parallel()
	for name, disturb := range map[string]func(cacheFixture){
		"a slow webhook": func(f cacheFixture) {
			f.Front.Intercept(only(func(r *http.Request) bool { return r.Method == http.MethodPost }, hangs))
			var callers sync.WaitGroup
			for range 5 {
				callers.Go(func() {
					if err := hasReason(f.live().Create(f.t.Context(), account(f.namespace, "slow")), remoteerr.Timeout); err != nil {
						f.t.Error(err)
					}
				})
			}
			callers.Wait()
		},
		"a broken aggregated API": func(f cacheFixture) {
			f.Front.Intercept(only(pathHas("metrics.k8s.io"), func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
				w.Header().Set("Audit-Id", "1")
				http.Error(w, "service unavailable", http.StatusServiceUnavailable)
			}))
			rest := testutil.Must(f.pool.Clientset(f.t.Context(), f.Key)).CoreV1().RESTClient()
			for range 10 {
				err := rest.Get().AbsPath("/apis/metrics.k8s.io/v1beta1/nodes").Do(f.t.Context()).Error()
				wantEqual(f.t, "the answer is passed on", apierrors.IsServiceUnavailable(err) && !errors.Is(err, remoteerr.ErrConnection), true)
			}
		},
		"probes that are throttled, also on a new connection": func(f cacheFixture) {
			var probes atomic.Int32
			f.Front.Intercept(only(pathHas(probePath), counted(&probes, answers(429, "text/plain", "slow down"))))
			awaitAtLeast(f.t, "probes", &probes, 3)
			f.Relay().Cut()
			awaitAtLeast(f.t, "probes", &probes, probes.Load()+3)
			testutil.NoError(f.t, readAPI(f.t.Context(), f.live()))
		},
		"a short burst of a gateway's errors": func(f cacheFixture) {
			var probes atomic.Int32
			f.Front.Intercept(only(needsEtcd, counted(&probes, answersStatus(503, "no healthy upstream"))))
			awaitAtLeast(f.t, "a probe and two attempts", &probes, 3)
		},
		"one probe that is never answered": func(f cacheFixture) { f.spoilOneProbe(hangs) },
		"one probe that gets a 500":        func(f cacheFixture) { f.spoilOneProbe(answersStatus(500, "etcdserver: leader changed")) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0), watchful, func(o *etcdpool.Options) { o.APITimeout, o.ProbeTimeout = 2*short, short })
			f.resumable()
			f.neverDown(func() {
				disturb(f)
				f.Front.Intercept(nil)
			})
			wantEqual(t, "lists", f.lists(), 1)
		})
	}
}

func (f *fixture) spoilOneProbe(hook testutil.Hook) {
	var probes atomic.Int32
	f.Front.Intercept(only(func(r *http.Request) bool { return needsEtcd(r) && probes.Add(1) == 1 }, hook))
	awaitAtLeast(f.t, "probes", &probes, 3)
}

// tenant returns a kubeconfig whose user has rights in the fixture's namespace alone.
func (f cacheFixture) tenant() testutil.Kubeconfig {
	k, user := f.Kubeconfig(), f.User+"-tenant"
	k.Client = testutil.Must(f.API.CA.Client(user))
	testutil.Must(f.API.Client.RbacV1().RoleBindings(f.namespace).Create(f.t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: user},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "User", Name: user}},
	}, metav1.CreateOptions{}))
	return k
}

func TestAUserWithRightsInOneNamespaceIsNeverDown(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, behindGateway(0), watchful)
	f.secrets.Set(f.kubeconfig(f.tenant()))
	live := f.live()
	f.neverDown(func() {
		testutil.Eventually(t, "a read", func() error {
			return live.List(t.Context(), &corev1.ServiceAccountList{}, client.InNamespace(f.namespace))
		})
		var probes atomic.Int32
		f.Front.Intercept(only(pathHas("/readyz"), counted(&probes, answers(500, "text/plain", "[+]etcd ok\n[-]shutdown failed: reason withheld\n"))))
		awaitAtLeast(t, "probes of a server that is shutting down", &probes, 5)
		f.Front.Intercept(nil)
	})
}

func TestThePoolsOwnDefragmentationDoesNotMakeTheClusterDown(t *testing.T) {
	t.Parallel()
	defragmenting := newStall(t)
	f := newFixture(t, behindGateway(1), watchful, func(o *etcdpool.Options) {
		o.APITimeout, o.ProbeTimeout = short, short
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				if _, ok := request.(*pb.DefragmentRequest); ok {
					defragmenting.enter()
				}
				return invoke(ctx, method, request, reply, conn, options...)
			})}
	})
	live, member := f.live(), f.member(0)
	testutil.NoError(t, readAPI(t.Context(), live))
	f.neverDown(func() {
		result := inBackground(t, func() error { return errOf(member.Defragment(t.Context(), "")) })
		defragmenting.await("the defragmentation")
		// Reads that need the member wait for it, as they do on a real server.
		f.Front.Intercept(only(func(r *http.Request) bool { return r.URL.RawQuery == "" && pathHas("/namespaces/")(r) },
			func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				select {
				case <-defragmenting.ended.Done():
					next.ServeHTTP(w, r)
				case <-r.Context().Done():
				}
			}))
		for range 3 {
			wantReason(t, readAPI(t.Context(), live), remoteerr.Timeout)
		}
		f.awaitState(etcdpool.StateDegraded)
		defragmenting.release()
		testutil.NoError(t, result())
	})
}
