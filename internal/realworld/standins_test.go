//go:build real

package realworld

import (
	"context"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// standInsAreFaithful holds the stand-ins of the ordinary tests to what the real programs do.
func standInsAreFaithful(t *testing.T, s *site) {
	t.Run("NoBackend", func(t *testing.T) {
		for says, routes := range map[string][]route{
			"answered 502 Bad Gateway":              {s.front(nil), nginxHTTP1, nginxHTTP2, traefikHTTP},
			"accepted the connection and closed it": {{"Balancer", startBalancer}, nginxStream, traefikTCP},
			"answered 503 Service Unavailable":      {{"Proxy", startProxy}, squid},
		} {
			for _, r := range routes {
				backend := testutil.NewTestRelay(t, s.API.Addr())
				s.behind(t, backend.Addr(), []route{r}, func(t *testing.T, o *operator) {
					backend.SetDown(true)
					wantReason(t, errOf(o.pool.LiveClient(t.Context(), s.Key)), remoteerr.Unreachable, says)
				})
			}
		}
	})

	for name, tc := range map[string]struct {
		routes []route
		held   bool
	}{
		"WatchIsHeld":   {[]route{s.front(testutil.Buffers), nginxHTTP1}, true},
		"WatchIsPassed": {[]route{s.front(nil), nginxUnbuffered, nginxHTTP2, traefikHTTP}, false},
	} {
		t.Run(name, func(t *testing.T) {
			s.behind(t, s.API.Addr(), tc.routes, func(t *testing.T, o *operator) {
				accounts, limit := o.accounts(t), time.Minute
				if tc.held {
					limit = 2 * time.Second
				}
				ctx, cancel := context.WithTimeout(t.Context(), limit)
				defer cancel()
				w, err := accounts.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + s.addAccount(t), ResourceVersion: "0"})
				arrived := false
				if err == nil {
					defer w.Stop()
					_, arrived = <-w.ResultChan()
				}
				wantEqual(t, "the event has arrived", arrived, !tc.held)
			})
		})
	}
}

func (s *site) front(hook testutil.Hook) route {
	return route{"Front", func(t *testing.T, backend string, ca *testutil.CA) gateway {
		front, err := s.API.NewFrontTo(backend)
		testutil.NoError(t, err)
		t.Cleanup(front.Close)
		front.Intercept(hook)
		return gateway{way: testutil.Kubeconfig{Server: front.URL(), CA: ca.CertPEM}, endsTLS: true}
	}}
}

func startBalancer(t *testing.T, backend string, ca *testutil.CA) gateway {
	return startNothing(t, testutil.NewTestBalancer(t, backend).Addr(), ca)
}

func startProxy(t *testing.T, backend string, ca *testutil.CA) gateway {
	g := startNothing(t, backend, ca)
	g.way.ProxyURL = testutil.NewTestProxy(t).URL()
	return g
}
