package kcpadapter_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// process stands for one, with its own locker.
type process struct {
	etcdadmin.Locker
	// aroundWrite, if set, makes the next write.
	aroundWrite func(write func() error) error
}

func newProcess(config *rest.Config) *process {
	p := &process{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (response *http.Response, err error) {
			around := p.aroundWrite
			if around == nil || r.Method == http.MethodGet {
				return next.RoundTrip(r)
			}
			p.aroundWrite = nil
			err = around(func() (err error) {
				response, err = next.RoundTrip(r)
				return err
			})
			if err != nil && response != nil {
				response.Body.Close()
				response = nil
			}
			return response, err
		})
	})
	p.Locker = testutil.Must(kcpadapter.NewLeaseLocker(config, kcpadapter.LeaseOptions{}))
	return p
}

// contest is two processes that want one cluster's lock.
type contest struct {
	*testing.T
	api  *testutil.APIServer
	key  types.NamespacedName
	a, b *process
}

func (c contest) lock(p *process, d time.Duration) etcdadmin.Lock {
	c.Helper()
	lock, err := p.Lock(c.Context(), c.key, d)
	testutil.NoError(c, err)
	return lock
}

// takeOver makes fresh calls until one succeeds.
func (c contest) takeOver(p *process) (lock etcdadmin.Lock) {
	c.Helper()
	testutil.Eventually(c, "the lock is taken over", func() (err error) {
		lock, err = p.Lock(c.Context(), c.key, time.Hour)
		if err != nil {
			c.wantLocked(err)
		}
		return err
	})
	return lock
}

func (c contest) wantLocked(err error) {
	c.Helper()
	if !errors.Is(err, etcdadmin.ErrLocked) || !strings.Contains(err.Error(), "the Lease "+c.key.String()+"-etcd-lock") {
		c.Fatalf("got %v, want the Lease to be named as taken", err)
	}
}

func (c contest) wantRefused(p *process) {
	c.Helper()
	_, err := p.Lock(c.Context(), c.key, time.Hour)
	c.wantLocked(err)
}

func (c contest) wantNoLease() {
	c.Helper()
	if lease, err := c.api.Client.CoordinationV1().Leases(c.key.Namespace).Get(c.Context(), c.key.Name+"-etcd-lock", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		c.Fatalf("got %v and %v, want no Lease", lease, err)
	}
}

// before has something happen between a process's next read and its write.
func (p *process) before(happen func()) {
	p.aroundWrite = func(write func() error) error { happen(); return write() }
}

func TestLeaseHasOneHolderAtATime(t *testing.T) {
	t.Parallel()
	for name, story := range map[string]func(contest){
		"until it is released": func(c contest) {
			held := c.lock(c.a, time.Hour)
			c.wantRefused(c.a)
			c.wantRefused(c.b)
			testutil.Must(c.b.Lock(c.Context(), types.NamespacedName{Namespace: c.key.Namespace, Name: c.key.Name + "-2"}, time.Hour))
			held.Release(c.Context())
			c.wantNoLease()
			c.lock(c.b, time.Hour)
		},
		"until its holder's time is up": func(c contest) {
			began := time.Now()
			dead := c.lock(c.a, 1500*time.Millisecond)
			c.takeOver(c.b)
			if took := time.Since(began); took < 1500*time.Millisecond {
				c.Errorf("it was taken over after %v", took)
			}
			c.wantLocked(dead.Extend(c.Context(), time.Hour))
			dead.Release(c.Context())
			c.wantRefused(c.a)
		},
		"which an extension adds to": func(c contest) {
			held := c.lock(c.a, time.Second)
			c.b.before(func() { testutil.NoError(c, held.Extend(c.Context(), time.Hour)) })
			testutil.EventuallyEqual(c, "the other finds that it has run out", func() bool {
				c.wantRefused(c.b)
				return c.b.aroundWrite == nil
			}, true)
			c.wantRefused(c.b)
			testutil.NoError(c, held.Extend(c.Context(), time.Hour))
		},
		"if two create it": func(c contest) {
			c.a.before(func() { c.lock(c.b, time.Hour) })
			c.wantRefused(c.a)
		},
		"if another comes and goes during an extension": func(c contest) {
			paused := c.lock(c.a, time.Second)
			c.a.before(func() { c.takeOver(c.b).Release(c.Context()) })
			c.wantLocked(paused.Extend(c.Context(), time.Hour))
			c.wantNoLease()
		},
		"if another comes during a release": func(c contest) {
			paused := c.lock(c.a, time.Second)
			c.a.before(func() { c.takeOver(c.b) })
			paused.Release(c.Context())
			c.wantRefused(c.a)
		},
		"if a reply is lost": func(c contest) {
			held := c.lock(c.a, time.Hour)
			c.a.aroundWrite = func(write func() error) error { return errors.Join(write(), errors.New("lost")) }
			if err := held.Extend(c.Context(), time.Hour); err == nil || errors.Is(err, etcdadmin.ErrLocked) {
				c.Fatalf("got %v, want the loss", err)
			}
			c.a.before(func() { testutil.NoError(c, held.Extend(c.Context(), time.Hour)) })
			held.Release(c.Context())
			c.wantNoLease()
		},
		"if an extension is cancelled": func(c contest) {
			held := c.lock(c.a, time.Hour)
			ctx, cancel := context.WithCancel(c.Context())
			cancel()
			if err := held.Extend(ctx, time.Hour); !errors.Is(err, context.Canceled) {
				c.Errorf("got %v", err)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			api := testutil.SharedAPIServer(t)
			story(contest{t, api, types.NamespacedName{Namespace: "default", Name: rand.String(8)}, newProcess(api.AdminConfig()), newProcess(api.AdminConfig())})
		})
	}
}

func TestKeysCanShareALease(t *testing.T) {
	t.Parallel()
	shared := types.NamespacedName{Namespace: "default", Name: rand.String(8)}
	locker := testutil.Must(kcpadapter.NewLeaseLocker(testutil.SharedAPIServer(t).AdminConfig(), kcpadapter.LeaseOptions{
		LeaseFor: func(types.NamespacedName) types.NamespacedName { return shared },
	}))
	testutil.Must(locker.Lock(t.Context(), types.NamespacedName{Name: "a"}, time.Hour))
	if _, err := locker.Lock(t.Context(), types.NamespacedName{Name: "b"}, time.Hour); !errors.Is(err, etcdadmin.ErrLocked) {
		t.Errorf("got %v", err)
	}
}

func TestLeaseThatCannotBeWrittenSaysWhy(t *testing.T) {
	t.Parallel()
	api := testutil.SharedAPIServer(t)
	nobody := testutil.Kubeconfig{Server: api.URL(), CA: api.CA.CertPEM, Token: api.IssueToken("nobody")}.RESTConfig()
	for want, tc := range map[string]struct {
		config *rest.Config
		key    types.NamespacedName
	}{
		"set LeaseOptions.LeaseFor":         {api.AdminConfig(), types.NamespacedName{Name: "c1"}},
		`namespaces "absent" not found`:     {api.AdminConfig(), types.NamespacedName{Namespace: "absent", Name: "c1"}},
		`User "nobody" cannot get resource`: {nobody, types.NamespacedName{Namespace: "default", Name: "c1"}},
	} {
		_, err := newProcess(tc.config).Lock(t.Context(), tc.key, time.Hour)
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, etcdadmin.ErrLocked) || apierrors.IsNotFound(err) {
			t.Errorf("got %v, want a plain error that says %q", err, want)
		}
	}
	if _, err := kcpadapter.NewLeaseLocker(nil, kcpadapter.LeaseOptions{}); err == nil {
		t.Error("no configuration was accepted")
	}

	var logs testutil.Logs
	p := newProcess(api.AdminConfig())
	held := testutil.Must(p.Lock(t.Context(), types.NamespacedName{Namespace: "default", Name: rand.String(8)}, time.Hour))
	p.aroundWrite = func(func() error) error { return errors.New("no route") }
	held.Release(log.IntoContext(t.Context(), logs.Logger(0)))
	if len(logs.Lines("Cannot release", "no route")) != 1 {
		t.Errorf("a failed release logged %q", &logs)
	}
}
