//go:build soak

package soak

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// world is a cluster, the Secrets that describe it, a pool on them and its callers.
type world struct {
	site
	load
	t       *testing.T
	began   time.Time
	secrets *testutil.SecretStore
	pool    *etcdpool.Pool
	churned atomic.Int64 // how often churn has changed the Secrets

	// Only the schedule's goroutine uses these.
	credentials
	current int // the endpoint that the kubeconfig names

	// mu keeps churn from putting back an endpoint that has just moved.
	mu        sync.Mutex
	published credentials
}

// credentials are what the two Secrets hold.
type credentials struct {
	config testutil.Kubeconfig
	bundle []byte
}

func newWorld(t *testing.T, s site) *world {
	w := &world{site: s, t: t, began: time.Now(), secrets: testutil.NewSecretStore()}
	w.config, w.bundle = w.TokenKubeconfig(), w.Etcd.CA().CertPEM
	w.config.Server = w.endpoints[w.current].relay.URL()
	var logger logr.Logger
	if *trace {
		logger = funcr.New(func(_, line string) { w.tracef("%s", line) }, funcr.Options{Verbosity: 10})
	}
	w.pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: w.secrets}, Logger: logger,
		QPS: qps, Burst: burst, MaxQueueWait: maxQueueWait,
		DialTimeout: dialTimeout, APITimeout: apiTimeout, EtcdTimeout: etcdTimeout,
		ProbeInterval: probeInterval, ProbeTimeout: probeTimeout, RefreshInterval: 10 * time.Second,
		Breaker: breaker.Options{MinBackoff: 50 * time.Millisecond, MaxBackoff: 400 * time.Millisecond},
	}))
	t.Cleanup(w.pool.Close)
	w.publish(true)
	return w
}

// now is the time that messages and the history go by.
func (w *world) now() time.Duration { return time.Since(w.began) }

func (w *world) tracef(format string, args ...any) {
	w.t.Helper()
	if *trace {
		w.t.Logf("%8.3fs "+format, append([]any{w.now().Seconds()}, args...)...)
	}
}
