package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestKeptClientsFailFastAndHeal(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	live, etcd := f.live(), f.etcd()
	clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
	calls := map[string]func() error{
		"client":    func() error { return readAPI(t.Context(), live) },
		"clientset": func() error { return errOf(clientset.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})) },
		"discovery": func() error { return errOf(clientset.Discovery().ServerVersion()) },
		"watch": func() error {
			w, err := clientset.CoreV1().Nodes().Watch(t.Context(), metav1.ListOptions{})
			if err == nil {
				w.Stop()
			}
			return err
		},
		"etcd":        func() error { return readEtcd(t.Context(), etcd) },
		"etcd getter": func() error { return errOf(f.pool.Etcd(t.Context(), f.Key)) },
		"RESTConfig":  func() error { return errOf(f.pool.RESTConfig(t.Context(), f.Key)) },
	}
	f.logs.Reset()
	f.cutOff()
	f.awaitState(etcdpool.StateDown)
	f.awaitMemberState(0, etcdpool.StateDown)
	for name, call := range calls {
		if failure := wantReason(t, call(), remoteerr.Refused); !failure.BreakerOpen || failure.MaybeSent || failure.Target != remoteerr.APIServer {
			t.Errorf("%s: got %+v", name, failure)
		}
	}
	testutil.Eventually(t, "several trials", func() error {
		if n := f.status().Failures; n < 3 {
			return fmt.Errorf("%d failures", n)
		}
		return nil
	})

	f.Relay().Heal()
	f.awaitState(etcdpool.StateConnected)
	f.awaitMemberState(0, etcdpool.StateConnected)
	for name, call := range calls {
		if err := call(); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	testutil.EventuallyEqual(t, "log lines", func() int { return len(f.logs.Lines()) }, 2)
	wantEqual(t, "failures", f.status().Failures, 0)
}

func TestASilentClusterGetsOneDialAndDelaysNoOther(t *testing.T) {
	t.Parallel()
	sick := newFixture(t, members(0), noTrials, func(o *etcdpool.Options) { o.DialTimeout = 2 * short })
	well := testutil.NewTestCluster(t, members(0))
	sick.secrets.Set(well.Secrets()...)
	sick.Relay().Freeze()

	var waiting, served sync.WaitGroup
	var failed atomic.Int32
	for range 50 {
		waiting.Go(func() {
			if err := hasReason(errOf(sick.pool.LiveClient(t.Context(), sick.Key)), remoteerr.Timeout); err != nil {
				t.Error(err)
			}
			failed.Add(1)
		})
		served.Go(func() {
			if _, err := sick.pool.LiveClient(t.Context(), well.Key); err != nil {
				t.Error(err)
			}
		})
	}
	served.Wait()
	wantEqual(t, "callers of the silent cluster that had returned", failed.Load(), 0)
	waiting.Wait()

	failure := wantReason(t, errOf(sick.pool.LiveClient(t.Context(), sick.Key)), remoteerr.Timeout)
	wantEqual(t, "breaker open", failure.BreakerOpen, true)
	wantEqual(t, "dials of the silent cluster", sick.Relay().Accepted(), 1)
	wantEqual(t, "dials of the other", well.Relay().Accepted(), 1)
}

func TestSilentSocketsAreReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), impatient)
	live, etcd := f.live(), f.etcd()
	w, err := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets("nowhere").Watch(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	defer w.Stop()
	testutil.NoError(t, readAPI(t.Context(), live))

	f.Relay().FreezeExisting()
	testutil.NoError(t, readAPI(t.Context(), live))
	testutil.NoError(t, readEtcd(t.Context(), etcd))
	if event, open := <-w.ResultChan(); open {
		t.Errorf("the watch should end cleanly, and got %v", event)
	}
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 2)
}

func TestProbesFindASilentClusterWithNoCaller(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), impatient, func(o *etcdpool.Options) { o.ProbeInterval = 200 * time.Millisecond })
	f.etcd()
	f.Relay().Freeze()
	f.awaitState(etcdpool.StateDown)
	f.awaitMemberState(0, etcdpool.StateDown)
	wantReason(t, f.status().Err, remoteerr.Timeout)
	f.Relay().Heal()
	f.awaitMemberState(0, etcdpool.StateConnected)
}

func TestFailingNewConnectionsDegradeAndCloseNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) { o.RefreshInterval = 300 * time.Millisecond })
	live, etcd := f.live(), f.etcd()
	f.Relay().Refuse()
	f.awaitState(etcdpool.StateDegraded)
	wantReason(t, f.status().Err, remoteerr.Refused)
	testutil.NoError(t, errors.Join(readAPI(t.Context(), live), readEtcd(t.Context(), etcd)))
	f.Relay().Heal()
	f.awaitState(etcdpool.StateConnected)
}

func TestTheEndpointMovesUnderKeptClients(t *testing.T) {
	t.Parallel()
	for name, notice := range map[string]func(*fixture){
		"the Secret is watched": func(f *fixture) { f.publish(f.KubeconfigSecret()) },
		"a tunnel is the first dial to fail": func(f *fixture) {
			f.secrets.Set(f.KubeconfigSecret())
			conn, err := f.pool.DialPod(f.t.Context(), f.Key, f.pod(0), testutil.EtcdPort)
			testutil.NoError(f.t, err)
			testutil.NoError(f.t, conn.Close())
		},
		"a member's redial is the first to fail": func(f *fixture) {
			f.secrets.Set(f.KubeconfigSecret())
			f.Node(0).Member.Relay.Cut()
			testutil.NoError(f.t, readEtcd(f.t.Context(), f.member(0)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(3), noTrials)
			live, etcd, old := f.live(), f.allMembers(), f.Relay()
			moved := testutil.Must(f.MoveEndpoint())
			old.Refuse()

			began := time.Now()
			notice(f)
			testutil.EventuallyEqual(t, "sockets at the old address", old.Open, 0)
			testutil.NoError(t, readAPI(t.Context(), live))
			for _, member := range etcd {
				testutil.NoError(t, readEtcd(t.Context(), member))
			}
			t.Logf("all had moved after %v", time.Since(began))
			testutil.EventuallyEqual(t, "sockets at the new address", moved.Open, 4)
			wantEqual(t, "RESTConfig's host", testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).Host, moved.URL())
		})
	}
}

func TestATripRereadsTheSecrets(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), noTrials)
	live, old := f.live(), f.Relay()
	testutil.NoError(t, readAPI(t.Context(), live))
	testutil.Must(f.MoveEndpoint())
	f.secrets.Set(f.KubeconfigSecret())
	old.Refuse()
	old.Cut()
	testutil.NoError(t, readAPI(t.Context(), live))
}

func TestChangedCredentialsSkipTheBackoff(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), noTrials)
	f.cutOff()
	wantReason(t, errOf(f.pool.LiveClient(t.Context(), f.Key)), remoteerr.Refused)
	testutil.Must(f.MoveEndpoint())
	f.secrets.Set(f.KubeconfigSecret())
	f.pool.Refresh(f.Key)
	f.awaitState(etcdpool.StateConnected)
}

func TestAnAPIMutationIsSentAtMostOnce(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		answer http.HandlerFunc
		check  func(error) bool
	}{
		"the reply is lost": {
			func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
			func(err error) bool { failure, ok := remoteerr.Find(err); return ok && failure.MaybeSent },
		},
		"the server asks for a retry": {
			func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Retry-After", "0")
				w.WriteHeader(http.StatusInternalServerError)
			},
			func(err error) bool {
				return apierrors.IsInternalError(err) && !errors.Is(err, remoteerr.ErrConnection)
			},
		},
		"the server redirects": {
			func(w http.ResponseWriter, r *http.Request) {
				http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
			},
			func(err error) bool { return err != nil },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(0))
			var posts atomic.Int32
			f.serve(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Audit-Id", "1")
				if r.Method == http.MethodPost {
					posts.Add(1)
					tc.answer(w, r)
				}
			})
			clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
			if _, err := clientset.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{}, metav1.CreateOptions{}); !tc.check(err) {
				t.Errorf("unexpected result: %v", err)
			}
			wantEqual(t, "requests", posts.Load(), 1)
		})
	}
}

func TestTimeoutsInARowOpenTheBreaker(t *testing.T) {
	f := newFixture(t, members(0), noTrials, func(o *etcdpool.Options) { o.APITimeout, o.ProbeTimeout = 200*time.Millisecond, time.Hour })
	live := f.live()
	testutil.NoError(t, readAPI(t.Context(), live))
	reads := f.secrets.Reads()
	f.Relay().Freeze()
	for range 3 {
		wantEqual(t, "breaker open", wantReason(t, readAPI(context.WithoutCancel(t.Context()), live), remoteerr.Timeout, "no answer from").BreakerOpen, false)
	}
	wantEqual(t, "breaker open", wantReason(t, readAPI(t.Context(), live), remoteerr.Timeout).BreakerOpen, true)
	testutil.EventuallyEqual(t, "reads of the Secret", func() int { return f.secrets.Reads() }, reads+1)
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
}

func TestAWatchOutlivesTheCallTimeout(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.APITimeout = time.Second })
	maps := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().ConfigMaps("default")
	w, err := maps.Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + f.ID})
	testutil.NoError(t, err)
	defer w.Stop()
	time.Sleep(5 * time.Second) // the time that passes is what is tested
	testutil.Must(maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: f.ID}}, metav1.CreateOptions{}))
	if _, open := <-w.ResultChan(); !open {
		t.Fatal("the watch has ended")
	}
	wantEqual(t, "watch requests", f.API.Count(testutil.Request{User: f.User, Verb: "watch"}), 1)
}

func TestDialsAreBoundedAndSilentClustersCannotUseThemUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const clusters, slots = 40, 4
		var dials atomic.Int32
		config := testutil.Kubeconfig{Server: "https://127.0.0.1:1", Token: "token"}.Bytes()
		pool := newPool(t, nil, logr.Discard(), func(o *etcdpool.Options) {
			o.ConcurrentDials, o.DialTimeout = slots, time.Hour
			o.Credentials = kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
				return map[string][]byte{"value": config}, nil
			})
			o.Profile.Dial = func(ctx context.Context, _, _ string) (net.Conn, error) {
				dials.Add(1)
				<-ctx.Done()
				return nil, ctx.Err()
			}
		})
		for i := range clusters {
			testutil.NoError(t, pool.Connect(types.NamespacedName{Name: fmt.Sprint(i)}))
		}
		time.Sleep(200 * time.Millisecond)
		wantEqual(t, "the first dials are bounded", dials.Load() <= slots, true)
		time.Sleep(10 * time.Second)
		wantEqual(t, "dials, of which none has ended", dials.Load(), clusters)
	})
}
