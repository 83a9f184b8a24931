package soak

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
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

const defaultSeed, defaultFaults = 1, 40

var (
	seeds      = flag.String("seeds", strconv.Itoa(defaultSeed), "the seeds of the schedules, separated by commas")
	faultCount = flag.Int("faults", defaultFaults, "the number of faults in each schedule")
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
	crowd   crowd
	churned atomic.Int64 // how often churn has changed the Secrets

	// Only the schedule's goroutine uses these.
	credentials
	relays []*testutil.Relay

	// mu keeps churn from putting back an endpoint that has just moved.
	mu        sync.Mutex
	published credentials
}

// credentials are what the two Secrets hold.
type credentials struct {
	config testutil.Kubeconfig
	bundle []byte
}

func newWorld(t *testing.T) *world {
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{
		APIServer: testutil.NewTestAPIServer(t, testutil.APIServerOptions{}),
		Etcd:      testutil.EtcdOptions{Members: 3},
		Front:     true,
	})
	w := &world{Cluster: c, t: t, secrets: testutil.NewSecretStore()}
	w.config, w.bundle, w.crowd.writes = c.TokenKubeconfig(), c.Etcd.CA().CertPEM, map[string]error{}
	w.relays = []*testutil.Relay{c.Relay(), testutil.Must(c.MoveEndpoint())}
	w.pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: w.secrets},
		QPS:         qps, Burst: burst, MaxQueueWait: maxQueueWait,
		DialTimeout: dialTimeout, APITimeout: apiTimeout, EtcdTimeout: etcdTimeout,
		ProbeInterval: time.Second, ProbeTimeout: time.Second, RefreshInterval: 10 * time.Second,
		Breaker: breaker.Options{MinBackoff: 50 * time.Millisecond, MaxBackoff: 400 * time.Millisecond},
	}))
	t.Cleanup(w.pool.Close)
	w.publish(true)
	return w
}

// A change to the faults or their weights changes every schedule.
func TestDefaultScheduleHasOverloadAndChurn(t *testing.T) {
	steps := schedule(defaultSeed, defaultFaults)
	for _, name := range []string{overload, secretChurn} {
		if !slices.ContainsFunc(steps, func(s step) bool { return s.fault.name == name }) {
			t.Errorf("the default schedule lacks the fault %q: change a weight", name)
		}
	}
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
			w.disturb(schedule(seed, *faultCount))

			l.awaitShedding()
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
