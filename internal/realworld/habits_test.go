//go:build real

package realworld

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// TestHabits has the gateways' own limits, and common mistakes in setting them up. Neither depends on the API server's release.
func TestHabits(t *testing.T) {
	t.Parallel()
	s := newSite(t, lastRelease(t), 1)
	for _, habit := range []step{
		{"ManyRequests", outlastsTheLimitOnRequests},
		{"ManyWatches", passesTheLimitOnStreams},
		{"LargeObject", passesOnTheLimitOnBodies},
		{"LostReply", doesNotRepeatAChange},
		{"SecondBackend", cannotKeepNginxFromRepeating},
		{"NoUpgrades", losesOnlyStreamsWithoutUpgrades},
		{"ClientCertificate", reportsALostCertificate},
		{"ForbiddenPort", reportsAForbiddenPort},
		{"StandIns", standInsAreFaithful},
	} {
		t.Run(habit.name, func(t *testing.T) { habit.run(t, s) })
	}
}

// behind runs a subtest for each route, with a new operator whose gateway leads to backend. It has no rate limit.
func (s *site) behind(t *testing.T, backend string, routes []route, test func(*testing.T, *operator)) {
	for _, r := range routes {
		t.Run(r.name, func(t *testing.T) {
			test(t, s.newOperator(t, r.name, r.start(t, backend, s.API.CA), func(o *etcdpool.Options) { o.QPS = -1 }))
		})
	}
}

// nginx ends a socket after 1,000 requests. Each change must still be made, and only once.
func outlastsTheLimitOnRequests(t *testing.T, s *site) {
	// Over HTTP/1 several callers would spread their requests over several sockets.
	callers := map[string]int{nginxHTTP1.name: 1, nginxHTTP2.name: 8}
	s.behind(t, s.API.Addr(), []route{nginxHTTP1, nginxHTTP2}, func(t *testing.T, o *operator) {
		const changes = 1100
		accounts := o.accounts(t)
		var calls errgroup.Group
		calls.SetLimit(callers[o.route])
		for range changes {
			calls.Go(func() error { return errOf(accounts.Create(t.Context(), account(newName()), metav1.CreateOptions{})) })
		}
		testutil.NoError(t, calls.Wait())
		wantEqual(t, "creates", s.API.Count(testutil.Request{User: o.user, Verb: "create"}), changes)
	})
}

// nginx allows 128 streams on an HTTP/2 socket, and traefik 250.
func passesTheLimitOnStreams(t *testing.T, s *site) {
	s.behind(t, s.API.Addr(), []route{nginxHTTP2, traefikHTTP}, func(t *testing.T, o *operator) {
		accounts, name := o.accounts(t), s.addAccount(t)
		var watches []watch.Interface
		for range 260 {
			w, err := accounts.Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0", TimeoutSeconds: new(int64(60))})
			testutil.NoError(t, err)
			defer w.Stop()
			wantEqual(t, "the first event", (<-w.ResultChan()).Type, watch.Added)
			watches = append(watches, w)
		}
		testutil.NoError(t, accounts.Delete(t.Context(), name, metav1.DeleteOptions{}))
		for _, w := range watches {
			wantEqual(t, "the second event", (<-w.ResultChan()).Type, watch.Deleted)
		}
	})
}

// nginx refuses a request body of over 1 MiB, which is no outage.
func passesOnTheLimitOnBodies(t *testing.T, s *site) {
	s.behind(t, s.API.Addr(), []route{nginxHTTP1, nginxHTTP2}, func(t *testing.T, o *operator) {
		accounts, large := o.accounts(t), account(newName())
		large.Secrets = []corev1.ObjectReference{{Name: strings.Repeat("x", 1200<<10)}}
		for range 20 {
			if _, err := accounts.Create(t.Context(), large, metav1.CreateOptions{}); !apierrors.IsRequestEntityTooLargeError(err) {
				t.Errorf("got %v, want a 413", err)
			}
		}
		testutil.NoError(t, errOf(accounts.Create(t.Context(), account(newName()), metav1.CreateOptions{})))
	})
}

// losingReplies returns the address of a backend that passes on each delete, and hangs up in place of its reply.
func (s *site) losingReplies(t *testing.T) string {
	front, err := s.API.NewFront(s.API.CA)
	testutil.NoError(t, err)
	t.Cleanup(front.Close)
	front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method == http.MethodDelete {
			next.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		next.ServeHTTP(w, r)
	})
	return front.Addr()
}

func doesNotRepeatAChange(t *testing.T, s *site) {
	s.behind(t, s.losingReplies(t), []route{nginxHTTP1, nginxHTTP2, traefikHTTP}, func(t *testing.T, o *operator) {
		err := o.accounts(t).Delete(t.Context(), s.addAccount(t), metav1.DeleteOptions{})
		wantEqual(t, "the delete may have been made", wantFailure(t, "the delete", err).MaybeSent, true)
		wantEqual(t, "deletes", s.API.Count(testutil.Request{User: o.user, Verb: "delete"}), 1)
	})
}

// nginx itself sends a PUT or a DELETE to its next backend if the reply is lost. This pins the limit that the manual states.
func cannotKeepNginxFromRepeating(t *testing.T, s *site) {
	balancing := route{"nginx", nginxProxy(nginxOptions{SecondBackend: s.API.Addr()})}
	s.behind(t, s.losingReplies(t), []route{balancing}, func(t *testing.T, o *operator) {
		err := o.accounts(t).Delete(t.Context(), s.addAccount(t), metav1.DeleteOptions{})
		wantEqual(t, "the answer is NotFound", apierrors.IsNotFound(err), true)
		wantEqual(t, "deletes", s.API.Count(testutil.Request{User: o.user, Verb: "delete"}), 2)
	})
}

func losesOnlyStreamsWithoutUpgrades(t *testing.T, s *site) {
	s.behind(t, s.API.Addr(), []route{{"nginx", nginxProxy(nginxOptions{NoUpgrades: true})}}, func(t *testing.T, o *operator) {
		name := s.addAccount(t)
		wantReason(t, errOf(o.pool.Etcd(t.Context(), s.Key)), remoteerr.TunnelFailed, "Upgrade request required")
		wantReason(t, o.echo(t.Context(), name), remoteerr.TunnelFailed, "Upgrade request required")
		wantEqual(t, "runs", s.runsOf(name), 0)
		testutil.NoError(t, errOf(o.accounts(t).Get(t.Context(), name, metav1.GetOptions{})))
	})
}

// A gateway that ends TLS cannot pass on a client certificate, which is what Cluster API's kubeconfigs have.
func reportsALostCertificate(t *testing.T, s *site) {
	s.behind(t, s.API.Addr(), []route{nginxHTTP1, traefikHTTP}, func(t *testing.T, o *operator) {
		k := o.gateway.way
		k.Client = s.Kubeconfig().Client
		o.publish(testutil.KubeconfigSecret(s.Key, k))
		wantReason(t, errOf(o.pool.LiveClient(t.Context(), s.Key)), remoteerr.Unauthorized, "anonymous")
	})
}

// squid connects only to the ports that it is told of, and by default 6443 is not one.
func reportsAForbiddenPort(t *testing.T, s *site) {
	s.behind(t, s.API.Addr(), []route{squid}, func(t *testing.T, o *operator) {
		k := s.Kubeconfig()
		k.ProxyURL = o.gateway.way.ProxyURL
		o.publish(testutil.KubeconfigSecret(s.Key, k))
		wantReason(t, errOf(o.pool.LiveClient(t.Context(), s.Key)), remoteerr.Unreachable, "answered 403 Forbidden")
	})
}

func wantReason(t *testing.T, err error, want remoteerr.Reason, says string) {
	t.Helper()
	if wantFailure(t, "the call", err).Reason != want || !strings.Contains(fmt.Sprint(err), says) {
		t.Errorf("got %v, want the reason %s and %q", err, want, says)
	}
}
