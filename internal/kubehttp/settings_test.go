package kubehttp_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

var errFallback = errors.New("the fallback dialed")

// newSettings uses a fallback dialer that fails with errFallback before it connects.
func newSettings(t *testing.T, config *rest.Config) *kubehttp.Settings {
	t.Helper()
	fallback := &net.Dialer{Control: func(string, string, syscall.RawConn) error { return errFallback }}
	s, err := kubehttp.NewSettings(config, fallback)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestAnEmptyConfigGetsDefaults(t *testing.T) {
	s := newSettings(t, &rest.Config{})
	if _, err := s.Dial(t.Context(), "tcp", "127.0.0.1:1"); !errors.Is(err, errFallback) {
		t.Errorf("Dial = %v, want the fallback's error", err)
	}
	if s.Proxy == nil {
		t.Error("Proxy is nil")
	}
}

func TestTheConfigsSettingsAreUsed(t *testing.T) {
	errOwn := errors.New("the config dialed")
	proxy := &url.URL{Scheme: "http", Host: "127.0.0.1:1"}
	s := newSettings(t, &rest.Config{
		Dial:            func(context.Context, string, string) (net.Conn, error) { return nil, errOwn },
		Proxy:           http.ProxyURL(proxy),
		TLSClientConfig: rest.TLSClientConfig{ServerName: "kubernetes"},
	})
	if _, err := s.Dial(t.Context(), "tcp", "127.0.0.1:1"); !errors.Is(err, errOwn) {
		t.Errorf("Dial = %v, want the config's error", err)
	}
	if got, err := s.Proxy(&http.Request{URL: proxy}); got != proxy {
		t.Errorf("Proxy = %v, %v, want %v", got, err, proxy)
	}
	if s.TLS == nil || s.TLS.ServerName != "kubernetes" {
		t.Error("TLS lacks the config's server name")
	}
}

func TestADamagedCAIsAnError(t *testing.T) {
	config := &rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: []byte("not PEM")}}
	if _, err := kubehttp.NewSettings(config, &net.Dialer{}); err == nil {
		t.Error("NewSettings accepted it")
	}
}

func TestWrapAddsTheToken(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Seen", req.Header.Get("Authorization"))
	}))
	defer server.Close()
	wrapped, err := newSettings(t, &rest.Config{BearerToken: "s3cret"}).Wrap(server.Client().Transport)
	if err != nil {
		t.Fatal(err)
	}
	resp, err := (&http.Client{Transport: wrapped}).Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if got := resp.Header.Get("Seen"); got != "Bearer s3cret" {
		t.Errorf("the server saw the Authorization %q", got)
	}
}
