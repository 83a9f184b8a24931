package etcdpool_test

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestOnlyTunnelsResumeTLSSessionsAndNeverThoseOfOlderCredentials(t *testing.T) {
	t.Parallel()
	f := newFixture(t, behindGateway(1), noPoolTimeouts, func(o *etcdpool.Options) { o.RefreshInterval = 200 * time.Millisecond })
	type handshake struct {
		user    string
		resumed bool
	}
	var latestTunnel atomic.Pointer[handshake]
	latestTunnel.Store(&handshake{})
	var othersResumed atomic.Int32
	f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if pathHas("/portforward")(r) {
			latestTunnel.Store(&handshake{r.TLS.PeerCertificates[0].Subject.CommonName, r.TLS.DidResume})
		} else if r.TLS.DidResume {
			othersResumed.Add(1)
		}
		next.ServeHTTP(w, r)
	})
	tunnel := func() handshake { return *latestTunnel.Load() }

	testutil.NoError(t, f.readAllMembers())
	testutil.EventuallyEqual(t, "the tunnel of a trial", tunnel, handshake{f.User, true})

	rotated := f.Kubeconfig()
	rotated.Client = testutil.Must(f.API.CA.Client("successor", testutil.MastersGroup))
	f.publish(f.kubeconfig(rotated))
	testutil.EventuallyEqual(t, "a tunnel after a rotation", tunnel, handshake{"successor", true})
	wantEqual(t, "other requests on a resumed session", othersResumed.Load(), 0)
}
