package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestEtcdCallsNeverGoToTheClusterThatTheKeyUsedToName(t *testing.T) {
	t.Parallel()
	cluster := members(1)
	cluster.Etcd.NodePrefix = "same-name"
	f := newFixture(t, cluster, func(o *etcdpool.Options) { o.Profile.Route = etcdpool.PortForward{Selector: "app=same-name"} })
	cluster.APIServer, cluster.Key, cluster.Etcd.CA = testutil.NewTestAPIServer(t, testutil.APIServerOptions{}), f.Key, f.Etcd.CA()
	next := testutil.NewTestCluster(t, cluster)
	for _, c := range []*testutil.Cluster{f.Cluster, next} {
		testutil.NoError(t, c.Node(0).CreatePod(t.Context(), "same-name", map[string]string{"app": "same-name"}))
	}
	etcd := f.etcd()
	next.Node(0).Kubelet.Stop()

	f.publish(next.Secrets()...)
	testutil.EventuallyEqual(t, "the host", func() string { return testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).Host }, next.Relay().URL())
	if _, err := etcd.Put(t.Context(), "key", "value"); !errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("got %v", err)
	}
	wantEqual(t, "keys in the old cluster", testutil.Must(f.Etcd.Admin().Get(t.Context(), "key")).Count, 0)
	testutil.EventuallyEqual(t, "old sockets", f.Relay().Open, 0)
}

func TestASecretThatIsRecreatedAtOnceTakesEffect(t *testing.T) {
	t.Parallel()
	var f *fixture
	var reads atomic.Int32
	f = newFixture(t, members(0), func(o *etcdpool.Options) {
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			if reads.Add(1)%2 == 0 {
				f.pool.Refresh(f.Key)
				return etcdpool.Profile{}, remoteerr.New(remoteerr.APIServer, remoteerr.NotReady, errors.New("for a moment"))
			}
			return etcdpool.Profile{}, nil
		}
	})
	f.live()
	for range 30 {
		moved := testutil.Must(f.MoveEndpoint())
		f.publish(f.KubeconfigSecret())
		testutil.Eventually(t, "the new address", func() error {
			config, err := f.pool.RESTConfig(t.Context(), f.Key)
			if err == nil && config.Host != moved.URL() {
				err = fmt.Errorf("the host is %s", config.Host)
			}
			return err
		})
	}
}

func TestA401FromBehindTheAPIServerIsAnAnswer(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), noTrials)
	var posts atomic.Int32
	f.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Audit-Id", "1")
		if r.Method == http.MethodPost {
			posts.Add(1)
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	rest := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().RESTClient()
	var wg sync.WaitGroup
	for range 5 {
		wg.Go(func() {
			err := rest.Post().Namespace("default").Resource("services").Name("web").SubResource("proxy").Do(t.Context()).Error()
			if !apierrors.IsUnauthorized(err) || errors.Is(err, remoteerr.ErrConnection) {
				t.Errorf("got %v", err)
			}
		})
	}
	wg.Wait()
	wantEqual(t, "requests", posts.Load(), 5)
	wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
}

func TestAMissingEtcdSecretDoesNotDelayTheRereadOfTheKubeconfig(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), noTrials)
	live, old := f.live(), f.Relay()
	testutil.NoError(t, readAPI(t.Context(), live))
	wantReason(t, errOf(f.pool.Etcd(t.Context(), f.Key)), remoteerr.CredentialsMissing)
	testutil.Must(f.MoveEndpoint())
	f.secrets.Set(f.KubeconfigSecret())
	old.Refuse()
	old.Cut()
	testutil.NoError(t, readAPI(t.Context(), live))
}

func TestAFrontThatClosesEveryConnectionCausesNoStorm(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	f.serveWith(false, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Audit-Id", "1")
		w.Header().Set("Connection", "close")
		fmt.Fprint(w, "{}")
	})
	discovery := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).Discovery()
	for range 5 {
		testutil.Must(discovery.ServerVersion())
	}
	wantEqual(t, "connections", f.Relay().Accepted(), 6)
}

func TestMissingCredentialsAreNamedEvenIfTheRouteIsQuicker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newPool(t, nil, logr.Discard(), func(o *etcdpool.Options) {
			o.Profile.Route = etcdpool.Direct{}
			o.Credentials = kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
				time.Sleep(time.Second)
				return nil, kubeconfig.ErrNotFound
			})
		})
		wantReason(t, errOf(pool.Etcd(t.Context(), types.NamespacedName{Name: "new"})), remoteerr.CredentialsMissing)
	})
}
