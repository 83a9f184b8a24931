package stream

import (
	"context"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync"
	"sync/atomic"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

// Socket leads to an API server, through its proxy and TLS, and carries one request.
type Socket struct {
	server *url.URL
	http   *http.ClientConn
	raw    *rawConn
}

// Connect opens a Socket before the pod is known, which saves its tunnel two round trips.
// The caller must close it, or pass it to [Dialer.Tunnel].
func (d *Dialer) Connect(ctx context.Context) (*Socket, error) {
	return d.connect(ctx, &http.Request{URL: d.server}, func(string) {})
}

// connect opens a socket for a request. It calls enter with the name of each stage.
func (d *Dialer) connect(ctx context.Context, req *http.Request, enter func(stage string)) (*Socket, error) {
	enter("choosing a proxy")
	proxy, err := d.settings.Proxy(req)
	if err != nil {
		return nil, err
	}
	s, server := &Socket{server: req.URL}, req.URL.Host
	transport := &http.Transport{
		Proxy: http.ProxyURL(proxy), OnProxyConnectResponse: kubehttp.ProxyRefusal, TLSClientConfig: d.tls,
		DisableCompression: true, MaxResponseHeaderBytes: 256 << 10, ReadBufferSize: readBufferSize,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			enter("connecting to " + address)
			conn, err := d.settings.Dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			if proxy != nil {
				enter("asking the proxy " + address + " for " + server)
			}
			s.raw = &rawConn{Conn: conn, close: sync.OnceValue(conn.Close)}
			return s.raw, nil
		},
	}
	proxyHandshake := proxy != nil && proxy.Scheme == "https" // The first handshake is then the proxy's.
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{TLSHandshakeStart: func() {
		if !proxyHandshake {
			enter("TLS handshake with " + server)
		}
		proxyHandshake = false
	}})
	s.http, err = transport.NewClientConn(ctx, req.URL.Scheme, net.JoinHostPort(req.URL.Hostname(), req.URL.Port()))
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Close closes the socket underneath TLS and sends no farewell, which a stuck peer could block.
func (s *Socket) Close() error { return s.raw.Close() }

// rawConn is a socket underneath TLS. It may be closed more than once.
type rawConn struct {
	net.Conn
	close    func() error
	upgraded atomic.Bool
}

func (c *rawConn) Close() error { return c.close() }

// Write leaves it to the following Read to report a break before the upgrade. A TLS 1.3 server
// rejects a client certificate after the handshake, and its alert says more than a broken pipe.
func (c *rawConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil && !c.upgraded.Load() {
		return len(p), nil
	}
	return n, err
}
