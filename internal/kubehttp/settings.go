// Package kubehttp holds what API calls and port-forward tunnels have in common:
// how a rest.Config is read, and how a credential is kept out of error messages.
package kubehttp

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
)

// Settings is what a transport needs to reach the server of a rest.Config.
type Settings struct {
	// Dial opens a socket. It is never nil.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Proxy chooses the proxy for a request. It is never nil.
	Proxy func(*http.Request) (*url.URL, error)
	// TLS belongs to the caller. It is nil if the config has no TLS settings.
	TLS *tls.Config

	config *transport.Config
}

// NewSettings reads config, and the certificate files that it names. If config
// has no Dial, fallback opens the sockets. If it has no Proxy, the environment
// chooses one, as it does for client-go.
func NewSettings(config *rest.Config, fallback *net.Dialer) (*Settings, error) {
	parsed, err := config.TransportConfig()
	if err != nil {
		return nil, err
	}
	tlsConfig, err := transport.TLSConfigFor(parsed)
	if err != nil {
		return nil, err
	}
	s := &Settings{Dial: fallback.DialContext, Proxy: parsed.Proxy, TLS: tlsConfig, config: parsed}
	if parsed.DialHolder != nil {
		s.Dial = parsed.DialHolder.Dial
	}
	if s.Proxy == nil {
		s.Proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	return s, nil
}

// Wrap returns a RoundTripper that applies the config's credentials, user agent,
// impersonation and WrapTransport to a request, and then sends it through base.
func (s *Settings) Wrap(base http.RoundTripper) (http.RoundTripper, error) {
	return transport.HTTPWrappersForConfig(s.config, base)
}
