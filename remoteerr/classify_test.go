package remoteerr_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// handshake returns the error that a client gets from a real TLS server, once
// adjust has spoilt a pair of configs that would work.
func handshake(t *testing.T, adjust func(client, server *tls.Config)) error {
	t.Helper()
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	serverConfig := &tls.Config{}
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return serverConfig, nil }}
	server.StartTLS()
	defer server.Close()
	serverConfig.Certificates = server.TLS.Certificates
	client := &tls.Config{RootCAs: x509.NewCertPool()}
	client.RootCAs.AddCert(server.Certificate())
	adjust(client, serverConfig)

	conn, err := tls.Dial("tcp", server.Listener.Addr().String(), client)
	if err != nil {
		return err
	}
	defer conn.Close()
	// TLS 1.3 judges the client's certificate after the client has finished.
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	_, err = conn.Read(make([]byte, 1))
	return err
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func dial(t *testing.T, listener net.Listener) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestClassifyKnowsRealCauses(t *testing.T) {
	overTLS := func(adjust func(client, server *tls.Config)) func(*testing.T) error {
		return func(t *testing.T) error { return handshake(t, adjust) }
	}
	strangerOn := func(version uint16) func(*testing.T) error {
		return overTLS(func(client, server *tls.Config) {
			server.ClientAuth, server.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
			client.Certificates, client.MaxVersion = server.Certificates, version
		})
	}
	given := func(err error) func(*testing.T) error { return func(*testing.T) error { return err } }

	for _, tc := range []struct {
		name  string
		cause func(*testing.T) error
		want  remoteerr.Reason
	}{
		{"wrong CA", overTLS(func(c, _ *tls.Config) { c.RootCAs = x509.NewCertPool() }), remoteerr.Untrusted},
		{"wrong server name", overTLS(func(c, _ *tls.Config) { c.ServerName = "other.invalid" }), remoteerr.Untrusted},
		{"expired server certificate", overTLS(func(c, _ *tls.Config) {
			c.Time = func() time.Time { return time.Now().AddDate(200, 0, 0) }
		}), remoteerr.Untrusted},
		{"chain checked by hand", overTLS(func(c, _ *tls.Config) {
			c.InsecureSkipVerify = true
			c.VerifyConnection = func(state tls.ConnectionState) error {
				_, err := state.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: x509.NewCertPool()})
				return err
			}
		}), remoteerr.Untrusted},
		{"no client certificate", overTLS(func(_, s *tls.Config) { s.ClientAuth = tls.RequireAnyClientCert }), remoteerr.Unauthorized},
		{"unknown client certificate on TLS 1.2", strangerOn(tls.VersionTLS12), remoteerr.Unauthorized},
		{"unknown client certificate on TLS 1.3", strangerOn(tls.VersionTLS13), remoteerr.Unauthorized},
		{"alert about something else", overTLS(func(c, s *tls.Config) {
			c.MaxVersion, s.MinVersion = tls.VersionTLS12, tls.VersionTLS13
		}), remoteerr.Unreachable},
		{"closed port", func(t *testing.T) error {
			listener := listen(t)
			_ = listener.Close()
			_, err := net.Dial("tcp", listener.Addr().String())
			return err
		}, remoteerr.Refused},
		{"silent peer", func(t *testing.T) error {
			conn := dial(t, listen(t))
			_ = conn.SetReadDeadline(time.Now().Add(time.Millisecond))
			_, err := conn.Read(make([]byte, 1))
			return err
		}, remoteerr.Timeout},
		{"reset", func(t *testing.T) error {
			listener := listen(t)
			conn := dial(t, listener)
			peer, err := listener.Accept()
			if err != nil {
				t.Fatal(err)
			}
			_ = peer.(*net.TCPConn).SetLinger(0)
			_ = peer.Close()
			_, err = conn.Read(make([]byte, 1))
			return err
		}, remoteerr.Unreachable},
		{"401", given(apierrors.NewUnauthorized("token expired")), remoteerr.Unauthorized},
		{"deadline", given(context.DeadlineExceeded), remoteerr.Timeout},
		{"DNS timeout", given(&net.DNSError{Err: "i/o timeout", IsTimeout: true}), remoteerr.Unreachable},
		{"unknown", given(errors.New("something new")), remoteerr.Unreachable},
		{"reason already chosen", given(remoteerr.New(remoteerr.Etcd, remoteerr.NotReady, context.DeadlineExceeded)), remoteerr.NotReady},
	} {
		t.Run(tc.name, func(t *testing.T) {
			cause := tc.cause(t)
			if cause == nil {
				t.Fatal("nothing failed")
			}
			for form, err := range map[string]error{
				"bare":     cause,
				"wrapped":  fmt.Errorf("probing: %w", &url.Error{Op: "Get", URL: "/readyz", Err: cause}),
				"by proxy": &net.OpError{Op: "proxyconnect", Net: "tcp", Err: cause},
				"joined":   errors.Join(errors.New("first try failed"), cause),
			} {
				if got := remoteerr.Classify(err); got != tc.want {
					t.Errorf("%s: Classify(%v) = %s, want %s", form, err, got, tc.want)
				}
			}
		})
	}
}
