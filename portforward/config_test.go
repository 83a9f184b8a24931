package portforward_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func proxyAt(t *testing.T, address string) func(*http.Request) (*url.URL, error) {
	t.Helper()
	u, err := url.Parse(address)
	if err != nil {
		t.Fatal(err)
	}
	return http.ProxyURL(u)
}

func TestNewRejectsUnusableConfigs(t *testing.T) {
	const host = "https://127.0.0.1:1"
	for mentions, config := range map[string]*rest.Config{
		"is nil":            nil,
		"no Host":           {},
		"WrapTransport":     {Host: host, Transport: http.DefaultTransport},
		"no user name":      {Host: "https://admin:hunter2@127.0.0.1:1"},
		"http or https":     {Host: "ftp://127.0.0.1:1"},
		"root certificates": {Host: host, TLSClientConfig: rest.TLSClientConfig{CAData: []byte("not PEM")}},
	} {
		_, err := portforward.New(config)
		if err == nil || !strings.Contains(err.Error(), mentions) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("error = %v, want it to mention %q and no password", err, mentions)
		}
	}
}

func TestRequestsFollowTheConfig(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		s := serveTLS(t, only(protocol, echo), &tls.Config{ClientAuth: tls.RequireAnyClientCert})
		key, err := x509.MarshalPKCS8PrivateKey(s.TLS.Certificates[0].PrivateKey)
		if err != nil {
			t.Fatal(err)
		}
		s.config.CertData, s.config.KeyData = s.config.CAData, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
		s.config.Host = "https://only-the-dialer-knows.invalid/k8s/clusters/c-1/"
		s.config.Proxy = http.ProxyURL(nil)
		s.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if address != "only-the-dialer-knows.invalid:443" {
				t.Errorf("asked to dial %s", address)
			}
			return s.dial(ctx, network, s.Listener.Addr().String())
		}
		s.config.ServerName = "example.com" // The name in httptest's certificate.
		s.config.BearerToken, s.config.UserAgent, s.config.Impersonate.UserName = "s3cret", "tester", "alice"
		s.config.NextProtos = []string{"h2"}
		s.config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripper(func(r *http.Request) (*http.Response, error) {
				r = r.Clone(r.Context())
				r.Header.Set("Wrapped", "yes")
				return next.RoundTrip(r)
			})
		})

		wantEcho(t, mustDial(t, newDialer(t, s.config)))
		requests := s.take()
		r := requests[len(requests)-1]
		for want, got := range map[string]string{
			map[string]string{webSocket: "GET", spdy: "POST"}[protocol]:                  r.Method,
			"/k8s/clusters/c-1/api/v1/namespaces/kube-system/pods/etcd-cp-1/portforward": r.URL.Path,
			"only-the-dialer-knows.invalid":                                              r.Host,
			"example.com":                                                                r.TLS.ServerName,
			"Bearer s3cret":                                                              r.Header.Get("Authorization"),
			"tester":                                                                     r.UserAgent(),
			"alice":                                                                      r.Header.Get("Impersonate-User"),
			"yes":                                                                        r.Header.Get("Wrapped"),
			"h2":                                                                         s.config.NextProtos[0],
		} {
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	})
}

func TestAWrapperMayRepeatTheRequest(t *testing.T) {
	s := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "" {
			status(401, "log in")(w, r)
		} else {
			echo.ServeHTTP(w, r)
		}
	}))
	s.config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			r = r.Clone(ctx)
			if resp, err := next.RoundTrip(r); err != nil || resp.StatusCode != http.StatusUnauthorized {
				return resp, err
			}
			r.Header.Set("Authorization", "Bearer fresh")
			return next.RoundTrip(r)
		})
	})
	wantEcho(t, mustDial(t, newDialer(t, s.config)))
	s.wantAsked(t, webSocket, webSocket)
}

func TestAMissingCredentialPluginIsInvalidCredentials(t *testing.T) {
	s := serve(t, echo)
	s.config.ExecProvider = &clientcmdapi.ExecConfig{
		APIVersion:      "client.authentication.k8s.io/v1",
		Command:         filepath.Join(t.TempDir(), "absent-plugin"),
		InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
	}
	_, err := tryDial(t, newDialer(t, s.config))
	wantFailure(t, err, remoteerr.CredentialsInvalid, "absent-plugin")
}

func TestACredentialPluginIsKilledWhenNoDialWaitsForIt(t *testing.T) {
	s, dir := serve(t, echo), t.TempDir()
	// The first run hangs. The second gives a token, and there must be no third.
	s.config.BearerToken, s.config.ExecProvider = "", &clientcmdapi.ExecConfig{
		APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		Command: "sh", Args: []string{"-c", `cd "$0"; if [ ! -e pid ]; then echo $$ >new; mv new pid; exec sleep 60; fi; mkdir second || exit 1
			echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "t"}}'`, dir},
	}
	dialer := newDialer(t, s.config)
	ctx, giveUp := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { _, err := dialer.Dial(ctx, pod, port); ended <- err }()
	var pid []byte
	testutil.Eventually(t, "the plugin starts", func() (err error) {
		pid, err = os.ReadFile(filepath.Join(dir, "pid"))
		return err
	})
	giveUp()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	plugin := testutil.Must(os.FindProcess(testutil.Must(strconv.Atoi(strings.TrimSpace(string(pid))))))
	testutil.EventuallyEqual(t, "the plugin is gone", func() bool { return plugin.Signal(syscall.Signal(0)) != nil }, true)
	wantEcho(t, mustDial(t, dialer))
	wantEcho(t, mustDial(t, dialer))
}

func TestAnEchoedTokenStaysOutOfTheError(t *testing.T) {
	const token = "s3cret-0123456789"
	eachProtocol(t, func(t *testing.T, protocol string) {
		for _, padding := range []int{0, 1024 - len("Bearer s3cret-01")} { // The second cuts the token.
			s := serve(t, only(protocol, text(502, strings.Repeat("x", padding)+"Bearer "+token)))
			s.config.BearerToken = token
			_, err := tryDial(t, newDialer(t, s.config))
			wantFailure(t, err, remoteerr.Unreachable, "Bearer")
			if strings.Contains(err.Error(), "s3cret") {
				t.Errorf("the token is in %v", err)
			}
		}
	})
}

// behindProxy is a name that only the tests' proxies know. httptest's
// certificate covers it, and the config's Dial refuses all but the proxy.
const behindProxy = "example.com:6443"

func useProxy(t *testing.T, s *apiServer, scheme, user string, proxy net.Listener) {
	s.config.Host = "https://" + behindProxy
	s.config.Proxy = proxyAt(t, scheme+"://"+user+proxy.Addr().String())
	s.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != proxy.Addr().String() {
			return nil, fmt.Errorf("%s is not the proxy", address)
		}
		return s.dial(ctx, network, address)
	}
}

func (s *apiServer) relay(conn net.Conn) {
	if upstream, err := net.Dial("tcp", s.Listener.Addr().String()); err == nil {
		splice(conn, upstream)
	}
}

func TestTunnelsGoThroughAConnectProxy(t *testing.T) {
	for scheme, start := range map[string]func(http.Handler) *httptest.Server{"http": httptest.NewServer, "https": httptest.NewTLSServer} {
		t.Run(scheme, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, protocol string) {
				s := serve(t, only(protocol, echo))
				s.config.BearerToken = "for-the-api-server"
				proxy := start(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.Method != http.MethodConnect || r.Host != behindProxy || r.Header.Get("Authorization") != "" {
						t.Errorf("the proxy got %s %s with %v", r.Method, r.Host, r.Header)
					}
					if r.Header.Get("Proxy-Authorization") != "Basic dXNlcjpyaWdodA==" { // user:right
						w.WriteHeader(http.StatusProxyAuthRequired)
						return
					}
					raw(func(conn net.Conn) {
						fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
						s.relay(conn)
					})(w, r)
				}))
				defer proxy.Close()

				useProxy(t, s, scheme, "user:right@", proxy.Listener)
				wantEcho(t, mustDial(t, newDialer(t, s.config)))

				useProxy(t, s, scheme, "user:hunter2@", proxy.Listener)
				_, err := tryDial(t, newDialer(t, s.config))
				wantFailure(t, err, remoteerr.Unreachable, "answered 407")
				if strings.Contains(err.Error(), "hunter2") {
					t.Errorf("the password is in %v", err)
				}
			})
		})
	}
}

func TestTunnelsGoThroughASOCKSProxy(t *testing.T) {
	s := serve(t, echo)
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer proxy.Close()
	go func() {
		conn, err := proxy.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		for _, exchange := range [][2]string{
			{"\x05\x01\x00", "\x05\x00"},
			{"\x05\x01\x00\x03\x0bexample.com\x19\x2b", "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00"},
		} {
			got := make([]byte, len(exchange[0]))
			if _, err := io.ReadFull(conn, got); err != nil || string(got) != exchange[0] {
				return
			}
			fmt.Fprint(conn, exchange[1])
		}
		s.relay(conn)
	}()
	useProxy(t, s, "socks5", "", proxy)
	wantEcho(t, mustDial(t, newDialer(t, s.config)))
}
