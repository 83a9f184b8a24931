package upgrade

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"

	"golang.org/x/net/proxy"
)

// connector is the innermost RoundTripper. It finds each request a socket
// and leaves it with the request's attempt. client-go's own upgraders cannot
// serve: they ignore the config's Dial and cannot be cancelled.
type connector struct {
	dial  func(ctx context.Context, network, address string) (net.Conn, error)
	proxy func(*http.Request) (*url.URL, error)
	tls   *tls.Config
}

func (c *connector) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	a, ok := ctx.Value(attemptKey{}).(*attempt)
	if !ok {
		return nil, errors.New("WrapTransport replaced the request's context: derive the new context from the old one")
	}
	a.enter("choosing a proxy")
	way, err := c.routeOf(req)
	if err != nil {
		return nil, err
	}
	socket := takeSocket(ctx, way)
	if socket == nil {
		socket, err = c.connect(ctx, way, a.enter, a.own)
	} else {
		err = a.own(socket.raw)
	}
	if err != nil {
		return nil, err
	}

	// A wrapper may have given the request a shorter life than the dial.
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	resp, err := a.exchange(socket.conn, req)
	if !stop() {
		return nil, ctx.Err()
	}
	return resp, err
}

// route is the way to a server. proxy may be nil.
type route struct{ server, proxy *url.URL }

func (c *connector) routeOf(req *http.Request) (route, error) {
	proxy, err := c.proxy(req)
	return route{server: &url.URL{Scheme: req.URL.Scheme, Host: req.URL.Host}, proxy: proxy}, err
}

func (r route) equal(other route) bool {
	return *r.server == *other.server && fmt.Sprint(r.proxy) == fmt.Sprint(other.proxy)
}

// connect takes a new socket through the proxy and TLS. It calls enter before each
// stage, and opened as soon as there is a socket.
func (c *connector) connect(ctx context.Context, way route, enter func(stage string), opened func(net.Conn) error) (*Socket, error) {
	firstHop := hostPort(cmp.Or(way.proxy, way.server))
	enter("connecting to " + firstHop)
	raw, err := c.dial(ctx, "tcp", firstHop)
	if err != nil {
		return nil, err
	}
	if err := opened(raw); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	conn := raw
	if way.proxy != nil {
		enter("asking the proxy " + hostPort(way.proxy) + " for " + hostPort(way.server))
		conn, err = c.throughProxy(conn, way.proxy, hostPort(way.server))
	}
	if err == nil && way.server.Scheme == "https" {
		enter("TLS handshake with " + hostPort(way.server))
		conn, err = secure(conn, way.server, c.tls)
	}
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return &Socket{raw: raw, conn: conn, way: way}, nil
}

// exchange asks for the upgrade.
func (a *attempt) exchange(conn net.Conn, req *http.Request) (*http.Response, error) {
	a.enter(a.protocol + " upgrade")
	exchange := &upgradeConn{Conn: conn, allowance: maxResponse}
	resp, s, err := a.upgrade(exchange, req)
	if err != nil {
		return nil, err
	}
	exchange.finish()
	a.setUpgraded(s)
	resp.Request = req
	redact(resp)
	return resp, nil
}

func secure(conn net.Conn, peer *url.URL, config *tls.Config) (net.Conn, error) {
	if config.ServerName == "" {
		config = config.Clone()
		config.ServerName = peer.Hostname()
	}
	secured := tls.Client(conn, config)
	return secured, secured.Handshake() //nolint:noctx // Cancellation closes the socket.
}

func (c *connector) throughProxy(conn net.Conn, proxyURL *url.URL, address string) (net.Conn, error) {
	switch proxyURL.Scheme {
	case "http", "":
		return conn, httpConnect(conn, proxyURL.User, address)
	case "https":
		// Like client-go's API calls, this uses the API server's TLS settings.
		config := c.tls.Clone()
		config.ClientSessionCache = nil // Sessions go by name, and the two may have the same.
		secured, err := secure(conn, proxyURL, config)
		if err != nil {
			return nil, err
		}
		return secured, httpConnect(secured, proxyURL.User, address)
	case "socks5", "socks5h":
		socks, err := proxy.FromURL(proxyURL, dialed{conn})
		if err != nil {
			return nil, err
		}
		return socks.Dial("tcp", address)
	default:
		return nil, fmt.Errorf("unsupported proxy scheme %q: use http, https or socks5", proxyURL.Scheme)
	}
}

func httpConnect(conn net.Conn, user *url.Userinfo, address string) error {
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if user != nil {
		password, _ := user.Password()
		req.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	conn = &upgradeConn{Conn: conn, allowance: maxResponse}
	if err := req.Write(conn); err != nil {
		return err
	}
	// The buffer can be dropped: the API server does not speak first.
	resp, err := http.ReadResponse(bufio.NewReader(conn), req) //nolint:bodyclose // The body is the tunnel.
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the proxy answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
	}
	return nil
}

func hostPort(u *url.URL) string {
	port := "80"
	switch u.Scheme {
	case "https":
		port = "443"
	case "socks5", "socks5h":
		port = "1080"
	}
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port))
}

// dialed hands an open connection to a library that wants to dial.
type dialed struct{ conn net.Conn }

func (d dialed) Dial(string, string) (net.Conn, error) { return d.conn, nil }

// maxResponse bounds an HTTP response, which http.ReadResponse does not do.
const maxResponse = 256 << 10

// upgradeConn guards one HTTP exchange. After finish it is transparent.
type upgradeConn struct {
	net.Conn
	allowance int64
	finished  bool
}

func (c *upgradeConn) finish() { c.finished, c.allowance = true, math.MaxInt64 }

func (c *upgradeConn) Read(p []byte) (int, error) {
	if c.allowance <= 0 {
		return 0, fmt.Errorf("the response is longer than %d bytes", maxResponse)
	}
	n, err := c.Conn.Read(p)
	c.allowance -= int64(n)
	return n, err
}

// Write leaves it to the following Read to report a broken connection. A TLS
// 1.3 server rejects a client certificate after the client's handshake is over,
// and its alert says more than the broken pipe does.
func (c *upgradeConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil && !c.finished {
		return len(p), nil
	}
	return n, err
}
