package portforward_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"go.uber.org/goleak"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	cri "k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// serverLeftovers are goroutines of the streaming server, which goes on waiting
// for a client that gave up while its streams were being created. The package
// itself uses none of these functions.
var serverLeftovers = []goleak.Option{
	goleak.IgnoreTopFunction("k8s.io/cri-streaming/pkg/streaming/portforward.(*httpStreamHandler).monitorStreamPair"),
	goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Stream).waitWriteReply"),
	goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).Serve"),
	goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).frameHandler"),
	goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).shutdown"),
	goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).shutdown.func1"),
}

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	goleak.VerifyTestMain(m, serverLeftovers...)
}

const (
	webSocket = "websocket"
	spdy      = "SPDY/3.1"

	port = 2379
	// patience bounds waits that end at once unless something is broken.
	patience = 30 * time.Second
)

var pod = types.NamespacedName{Namespace: "kube-system", Name: "etcd-cp-1"}

func eachProtocol(t *testing.T, test func(t *testing.T, protocol string)) {
	t.Run("WebSocket", func(t *testing.T) { test(t, webSocket) })
	t.Run("SPDY", func(t *testing.T) { test(t, spdy) })
}

// podFunc is what a container runtime does with a tunnel's data stream.
type podFunc func(stream io.ReadWriteCloser) error

func (f podFunc) PortForward(_ context.Context, _, _ string, asked int32, stream io.ReadWriteCloser) error {
	if asked != port {
		return errors.New("wrong port")
	}
	return f(stream)
}

// ServeHTTP hands the request to the real streaming server, renaming the query
// parameter as the API server does.
func (f podFunc) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r = r.Clone(r.Context())
	r.URL.RawQuery = strings.Replace(r.URL.RawQuery, "ports=", "port=", 1)
	options, err := cri.NewV4Options(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	cri.ServePortForward(w, r, f, pod.Name, "uid", options, time.Hour, patience, cri.SupportedProtocols)
}

var echo = podFunc(func(stream io.ReadWriteCloser) error {
	_, err := io.Copy(stream, stream)
	return err
})

// only turns down every protocol but one.
func only(protocol string, next http.Handler) http.Handler {
	return split(protocol, next, text(http.StatusBadRequest, "unable to upgrade"))
}

func split(protocol string, match, other http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") == protocol {
			match.ServeHTTP(w, r)
		} else {
			other.ServeHTTP(w, r)
		}
	})
}

// text answers as a gateway or a kubelet does.
func text(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, code) }
}

// status answers as the API server does.
func status(code int, message string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		_ = json.NewEncoder(w).Encode(metav1.Status{
			TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"},
			Status:   metav1.StatusFailure, Code: int32(code), Message: message,
		})
	}
}

// raw gives the request's connection to f, and closes it afterwards.
func raw(f func(net.Conn)) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			defer conn.Close()
			f(conn)
		}
	}
}

// apiServer stands in for the API server, and records what it is asked.
type apiServer struct {
	*httptest.Server
	config *rest.Config
	// sockets counts those that the config's Dial has opened and nobody has closed.
	sockets atomic.Int32

	mu       sync.Mutex
	requests []*http.Request
}

func serve(t *testing.T, handler http.Handler) *apiServer { return serveTLS(t, handler, nil) }

func serveTLS(t *testing.T, handler http.Handler, settings *tls.Config) *apiServer {
	s := &apiServer{}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests = append(s.requests, r.Clone(r.Context()))
		s.mu.Unlock()
		handler.ServeHTTP(w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.TLS = settings
	s.StartTLS()
	s.config = &rest.Config{Host: s.URL, Dial: s.dial}
	s.config.CAData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw})
	t.Cleanup(func() {
		eventually(t, "every socket is closed", func() bool { return s.sockets.Load() == 0 })
		s.Close()
	})
	return s
}

func (s *apiServer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	s.sockets.Add(1)
	return countedConn{conn, sync.OnceFunc(func() { s.sockets.Add(-1) })}, nil
}

type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

// take returns the requests since the last call.
func (s *apiServer) take() []*http.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests := s.requests
	s.requests = nil
	return requests
}

func (s *apiServer) wantAsked(t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for _, r := range s.take() {
		got = append(got, r.Header.Get("Upgrade"))
	}
	if !slices.Equal(got, want) {
		t.Errorf("asked for %q, want %q", got, want)
	}
}

func newDialer(t testing.TB, config *rest.Config) *portforward.Dialer {
	t.Helper()
	d, err := portforward.New(config)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// tryDial opens a tunnel that is closed with the test.
func tryDial(t *testing.T, d *portforward.Dialer) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	conn, err := d.Dial(ctx, pod, port)
	if err == nil {
		t.Cleanup(func() { _ = conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(patience))
	}
	return conn, err
}

func mustDial(t *testing.T, d *portforward.Dialer) net.Conn {
	t.Helper()
	conn, err := tryDial(t, d)
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func tunnelTo(t *testing.T, protocol string, handler http.Handler) net.Conn {
	t.Helper()
	return mustDial(t, newDialer(t, serve(t, only(protocol, handler)).config))
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	got := make([]byte, 5)
	if _, err := conn.Write([]byte("hello")); err != nil {
		t.Errorf("Write: %v", err)
	} else if _, err := io.ReadFull(conn, got); err != nil || string(got) != "hello" {
		t.Errorf("read %q, %v; want the echo", got, err)
	}
}

func wantFailure(t *testing.T, err error, reason remoteerr.Reason, mentions ...string) {
	t.Helper()
	if failure, ok := remoteerr.Find(err); !ok || failure.Reason != reason {
		t.Fatalf("error = %v, want the reason %s", err, reason)
	}
	for _, want := range mentions {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want it to mention %q", err, want)
		}
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// splice copies both ways until either side ends.
func splice(a, b io.ReadWriteCloser) {
	go func() {
		_, _ = io.Copy(a, b)
		_ = a.Close()
	}()
	_, _ = io.Copy(b, a)
	_ = b.Close()
}
