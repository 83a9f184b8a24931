// Package kubehttp holds what API calls and port-forward tunnels have in common:
// how a rest.Config is read, and how a credential is kept out of error messages.
package kubehttp

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// Settings is what a transport needs to reach the server of a rest.Config.
type Settings struct {
	// Dial opens a socket. It is never nil.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Proxy chooses the proxy for a request. It is never nil.
	Proxy func(*http.Request) (*url.URL, error)
	// TLS is not shared, so the caller may change it. It is nil if the config has no TLS settings.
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
func (s *Settings) Wrap(base http.RoundTripper) (_ http.RoundTripper, err error) {
	defer task.Recover("WrapTransport", &err)
	wrapped, err := transport.HTTPWrappersForConfig(s.config, base)
	return guarded{wrapped}, err
}

// guarded turns a panic in the user's wrappers into the request's error.
type guarded struct{ wrapped http.RoundTripper }

func (g guarded) RoundTrip(req *http.Request) (_ *http.Response, err error) {
	defer task.Recover("WrapTransport", &err)
	return g.wrapped.RoundTrip(req)
}

// Redact returns the body of the response to req with req's credential replaced
// by "[redacted]". Some gateways echo the headers of a request that they refuse,
// and the body ends up in an error message. req may be nil.
func Redact(req *http.Request, body []byte) []byte {
	secret := credential(req)
	if len(secret) == 0 {
		return body
	}
	return bytes.ReplaceAll(body, secret, []byte("[redacted]"))
}

// RedactTruncated is Redact for a body that was cut short, perhaps in the middle of the credential. If the body ends
// with a prefix of the credential, that prefix is dropped too.
func RedactTruncated(req *http.Request, body []byte) []byte {
	secret := credential(req)
	for n := min(len(secret), len(body)); n > 0; n-- {
		if rest, found := bytes.CutSuffix(body, secret[:n]); found {
			return Redact(req, rest)
		}
	}
	return Redact(req, body)
}

// credential returns what follows the scheme in req's Authorization header.
func credential(req *http.Request) []byte {
	if req == nil {
		return nil
	}
	_, secret, _ := strings.Cut(req.Header.Get("Authorization"), " ")
	return []byte(secret)
}

// Connect opens one socket to a server. It changes transport, which must not be used for anything else. Its errors
// never quote what a proxy has sent. A kubeconfig can name any service as its proxy, and nothing has verified that
// service's identity, so a quote could leak another service's data into logs.
func Connect(ctx context.Context, transport *http.Transport, server *url.URL) (*http.ClientConn, error) {
	proxy, err := transport.Proxy(&http.Request{URL: server})
	if err != nil {
		return nil, err
	}
	awaitsProxy := proxy != nil && strings.HasPrefix(proxy.Scheme, "http")
	transport.Proxy = http.ProxyURL(proxy)
	transport.OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
		awaitsProxy = false
		if resp.StatusCode == http.StatusOK {
			return nil
		}
		return fmt.Errorf("the proxy %s answered %d %s", proxy.Host, resp.StatusCode, http.StatusText(resp.StatusCode))
	}
	conn, err := transport.NewClientConn(ctx, server.Scheme, net.JoinHostPort(server.Hostname(), server.Port()))
	_, onTheWay := errors.AsType[net.Error](err)
	switch {
	case err == nil, !awaitsProxy, onTheWay, errors.Is(err, io.ErrUnexpectedEOF):
		return conn, err
	case ctx.Err() != nil:
		return nil, ctx.Err()
	default:
		return nil, fmt.Errorf("the proxy %s does not answer in HTTP: check the proxy's address", proxy.Host)
	}
}
