package testutil

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

var shared struct {
	once   sync.Once
	inMain bool
	server *APIServer
	err    error
}

// ManagerLeftover is for [Main] in a package that runs a manager. A metadata informer
// of the manager's own cache leaves this goroutine if it stops with an event on its way.
var ManagerLeftover = goleak.IgnoreTopFunction("k8s.io/apimachinery/pkg/watch.(*filteredWatch).loop")

// Main is the body of a TestMain. It runs the tests, closes the shared API
// server, fails if any goroutine is left, and exits.
func Main(m *testing.M, opts ...goleak.Option) {
	shared.inMain = true
	// In controller-runtime v0.24.1, a controller's queue blocks for ever if it hands
	// an item to a worker that is just leaving on shutdown. The pool has no such queue.
	opts = append(opts, goleak.IgnoreTopFunction("sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue.(*priorityqueue[...]).handleReadyItems.func1.1"))
	code := m.Run()
	if shared.server != nil {
		shared.server.Close()
	}
	if code == 0 {
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		err := poll(ctx, func(context.Context) error { return goleak.Find(opts...) })
		cancel()
		if err != nil {
			fmt.Fprintln(os.Stderr, "goroutines outlived the tests:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// SharedAPIServer returns the package's one API server, starting it on first
// use. It needs [Main]. Do not stop or compact it: see [NewTestAPIServer].
func SharedAPIServer(t testing.TB) *APIServer {
	t.Helper()
	if !shared.inMain {
		t.Fatal("nothing would close the shared API server: call testutil.Main from TestMain")
	}
	shared.once.Do(func() { shared.server, shared.err = NewAPIServer(context.Background(), APIServerOptions{}) })
	NoError(t, shared.err)
	return shared.server
}

// NewTestCluster starts a cluster that ends with the test, on the shared API
// server unless opts names another.
func NewTestCluster(t testing.TB, opts ClusterOptions) *Cluster {
	t.Helper()
	if opts.APIServer == nil && opts.Plane == nil {
		opts.APIServer = SharedAPIServer(t)
	}
	c, err := NewCluster(t.Context(), opts)
	NoError(t, err)
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// NewTestAPIServer starts an API server for one test alone.
func NewTestAPIServer(t testing.TB, opts APIServerOptions) *APIServer {
	t.Helper()
	s, err := NewAPIServer(t.Context(), opts)
	return closeWith(t, s, err)
}

// NewTestControlPlane starts a stacked control plane that ends with the test.
func NewTestControlPlane(t testing.TB, opts EtcdOptions) *ControlPlane {
	t.Helper()
	p, err := NewControlPlane(t.Context(), opts)
	return closeWith(t, p, err)
}

// NewTestBalancer starts a balancer that ends with the test.
func NewTestBalancer(t testing.TB, backends ...string) *Balancer {
	t.Helper()
	b, err := NewBalancer(backends...)
	return closeWith(t, b, err)
}

// NewTestEtcd starts an etcd that ends with the test. It needs no API server.
func NewTestEtcd(t testing.TB, opts EtcdOptions) *Etcd {
	t.Helper()
	e, err := NewEtcd(t.Context(), opts)
	return closeWith(t, e, err)
}

// NewTestRelay starts a relay that ends with the test.
func NewTestRelay(t testing.TB, target string) *Relay {
	t.Helper()
	r, err := NewRelay(target)
	return closeWith(t, r, err)
}

// NewTestProxy starts a proxy that ends with the test.
func NewTestProxy(t testing.TB) *Proxy {
	t.Helper()
	p, err := NewProxy()
	return closeWith(t, p, err)
}

// ClosedAddr returns a loopback address that refuses connections for as long as
// the test runs.
func ClosedAddr(t testing.TB) string {
	t.Helper()
	p, err := reservePort()
	NoError(t, err)
	t.Cleanup(p.release)
	return p.addr()
}

// Listen returns a listener on loopback, whose port stays reserved for as long as the test runs.
func Listen(t testing.TB) net.Listener {
	t.Helper()
	p, err := reservePort()
	NoError(t, err)
	t.Cleanup(p.release)
	listener, err := p.listen()
	NoError(t, err)
	return listener
}

func closeWith[T interface{ Close() }](t testing.TB, server T, err error) T {
	t.Helper()
	NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

// NoError ends the test if err is not nil.
func NoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns v, or panics with err. It suits set-up that cannot reasonably
// fail, such as Must(NewCA(CertOptions{})).
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Eventually calls check until it returns nil. After a minute it ends the test
// with what was awaited and the last error.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	// Not the test's context, which has ended by the time clean-ups run.
	if err := poll(context.Background(), func(context.Context) error { return check() }); err != nil {
		t.Fatalf("waiting until %s: %v", what, err)
	}
}

// EventuallyEqual is [Eventually] for a value, such as a relay's Open.
func EventuallyEqual[T comparable](t testing.TB, what string, get func() T, want T) {
	t.Helper()
	Eventually(t, what, func() error {
		if got := get(); got != want {
			return fmt.Errorf("got %v, want %v", got, want)
		}
		return nil
	})
}
