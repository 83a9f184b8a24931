package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var (
	seeds      = flag.String("seeds", "1", "the seeds of the schedules, separated by commas")
	faultCount = flag.Int("faults", 40, "the number of faults in each schedule")
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	testutil.Main(m)
}

// world is a cluster, the Secrets that describe it, and a pool on them.
type world struct {
	*testutil.Cluster
	t       *testing.T
	secrets *testutil.SecretStore
	pool    *etcdpool.Pool

	// Only the schedule's goroutine uses these.
	config testutil.Kubeconfig
	bundle []byte
	relays []*testutil.Relay
}

const (
	dialTimeout = 2 * time.Second
	callTimeout = 4 * time.Second
	// callBound is the longest that a call may take: waits for a connection
	// and attempts on it, a few of each.
	callBound = 30 * time.Second
)

func newWorld(t *testing.T) *world {
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{
		APIServer: testutil.NewTestAPIServer(t, testutil.APIServerOptions{}),
		Etcd:      testutil.EtcdOptions{Members: 3},
		Front:     true,
	})
	w := &world{Cluster: c, t: t, secrets: testutil.NewSecretStore(), config: c.TokenKubeconfig(), bundle: c.Etcd.CA().CertPEM}
	w.relays = []*testutil.Relay{c.Relay(), testutil.Must(c.MoveEndpoint())}
	w.pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: w.secrets},
		QPS:         -1,
		DialTimeout: dialTimeout, APITimeout: callTimeout, EtcdTimeout: callTimeout,
		ProbeInterval: time.Second, ProbeTimeout: time.Second, RefreshInterval: 10 * time.Second,
		Breaker: breaker.Options{MinBackoff: 50 * time.Millisecond, MaxBackoff: 400 * time.Millisecond},
	}))
	t.Cleanup(w.pool.Close)
	w.publish(true)
	return w
}

func TestSoak(t *testing.T) {
	for text := range strings.SplitSeq(*seeds, ",") {
		seed, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
		testutil.NoError(t, err)
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			w := newWorld(t)
			goroutines := testutil.GoroutineBaseline(testutil.CoreFrames("go-etcdpool/etcdadmin", "client-go/tools/cache")...)
			l := startLoad(w)
			defer l.stop()
			w.disturb(schedule(rand.New(rand.NewPCG(seed, 0)), *faultCount))

			l.awaitRecovery()
			l.stop()
			l.checkWrites()
			l.checkWatchers()
			t.Log(l.summary())

			l.stopWatchers()
			w.pool.Close()
			testutil.EventuallyEqual(t, "sockets", func() int { return w.relays[0].Open() + w.relays[1].Open() }, 0)
			testutil.Eventually(t, "goroutines to end", goroutines.Check)
		})
	}
}
