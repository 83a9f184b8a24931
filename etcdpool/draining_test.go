package etcdpool_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// unpublish deletes a Secret and tells the pool.
func (f *fixture) unpublish(secret *corev1.Secret) {
	f.secrets.Delete(secret)
	f.pool.SecretChanged(client.ObjectKeyFromObject(secret))
}

// awaitCertificate waits until the pool uses a certificate, which it knows by its expiry.
func (f *fixture) awaitCertificate(credential string, pair *testutil.KeyPair) {
	f.t.Helper()
	testutil.EventuallyEqual(f.t, "the new certificate is in use", func() bool { return f.expiry(credential).Equal(pair.Cert.NotAfter) }, true)
}

func TestADeletedKubeconfigEndsALogOnAReplacedConnection(t *testing.T) {
	t.Parallel()
	for name, replace := range map[string]func(f *fixture, failProbe *atomic.Bool){
		"after a new certificate": func(f *fixture, _ *atomic.Bool) {
			k := f.Kubeconfig()
			k.Client = testutil.Must(f.API.CA.Issue(testutil.CertOptions{CommonName: f.User, Lifetime: time.Hour}))
			f.publish(f.kubeconfig(k))
			f.awaitCertificate("api-client-certificate", k.Client)
		},
		"after a failed probe": func(f *fixture, failProbe *atomic.Bool) {
			failProbe.Store(true)
			testutil.EventuallyEqual(f.t, "a second connection is made", func() bool { return f.Relay().Accepted() > 1 }, true)
			f.live()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(0), func(o *etcdpool.Options) { o.ProbeInterval = 200 * time.Millisecond })
			var failProbe atomic.Bool
			var logSocket atomic.Pointer[string]
			lines := make(chan string, 1)
			f.serve(func(w http.ResponseWriter, r *http.Request) {
				if !strings.HasSuffix(r.URL.Path, "/log") {
					if failProbe.Load() && r.RemoteAddr == *logSocket.Load() {
						w.WriteHeader(http.StatusBadGateway)
					} else {
						w.Header().Set("Audit-Id", "1")
					}
					return
				}
				logSocket.Store(&r.RemoteAddr)
				for {
					w.(http.Flusher).Flush()
					select {
					case line := <-lines:
						fmt.Fprintln(w, line)
					case <-r.Context().Done():
						return
					}
				}
			})
			pods := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Pods("default")
			log, err := pods.GetLogs("web", &corev1.PodLogOptions{Follow: true}).Stream(t.Context())
			testutil.NoError(t, err)
			defer log.Close()
			reader := bufio.NewReader(log)
			readLine := func() error { return errOf(reader.ReadString('\n')) }

			replace(f, &failProbe)
			lines <- "the old connection is draining"
			testutil.NoError(t, inBackground(t, readLine)())

			f.unpublish(f.KubeconfigSecret())
			testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
			wantReason(t, inBackground(t, readLine)(), remoteerr.CredentialsMissing)
		})
	}
}

func TestADeletedEtcdSecretEndsASnapshotOnAReplacedConnection(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	etcd, relay := f.etcd(), f.Node(0).Member.Relay
	testutil.Must(etcd.Put(t.Context(), "key", string(make([]byte, 1<<20))))
	relay.Throttle(100_000) // so that the snapshot does not end up in the client's buffers
	snapshot := testutil.Must(etcd.Snapshot(t.Context()))
	defer snapshot.Close()
	testutil.Must(snapshot.Read(make([]byte, 1)))

	pair := testutil.Must(f.Etcd.CA().Issue(testutil.CertOptions{CommonName: "supplied", Lifetime: time.Hour}))
	f.publish(testutil.TLSSecret(f.Key, "etcd", f.Etcd.CA().CertPEM, nil), testutil.TLSSecret(f.Key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
	f.awaitCertificate("etcd-client-certificate", pair)
	testutil.NoError(t, readEtcd(t.Context(), etcd))
	wantEqual(t, "connections while the old one drains", relay.Open(), 2)

	f.unpublish(f.EtcdSecret())
	testutil.EventuallyEqual(t, "connections", relay.Open, 0)
	wantReason(t, errOf(io.Copy(io.Discard, snapshot)), remoteerr.CredentialsMissing)
}
