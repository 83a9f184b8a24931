// Package apiconn is one connection to an API server. It dials, sends and
// reports what came back. It never retries or reconnects, and decides nothing.
package apiconn

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Conn is the sockets to one server that one set of TLS settings has made:
// usually one, with HTTP/2. It is safe for concurrent use.
type Conn struct {
	*sockets
	transport *http.Transport
	server    *url.URL
	login     atomic.Pointer[login]
}

// login is the part of a Conn that a new token replaces.
type login struct {
	// authenticated adds the token and the user's wrappers, and ends in base.
	authenticated http.RoundTripper
	base          *baseTransport
	tunnels       *portforward.Dialer
}

type baseTransport struct{ *http.Transport }

// Dial opens a connection and makes one authenticated call on it. ctx bounds
// only that.
func Dial(ctx context.Context, config *rest.Config, origin string, timings state.Timings) (*Conn, state.Server, error) {
	c, path, err := newConn(config, timings)
	if err != nil {
		return nil, state.Server{}, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, fmt.Errorf("%s: %w", origin, err))
	}
	reply, err := c.Probe(ctx)
	if err == nil {
		err = reply.ProofFailure()
	} else {
		err = fmt.Errorf("%s: %w", c.server.Host, err)
	}
	if err != nil {
		c.Close()
		return nil, state.Server{}, err
	}
	return c, state.Server{Path: path, Identity: reply.Identity}, nil
}

func newConn(config *rest.Config, timings state.Timings) (c *Conn, path string, err error) {
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, "", err
	}
	settings, err := kubehttp.NewSettings(config, new(net.Dialer))
	if err != nil {
		return nil, "", err
	}
	path = server.String()
	if via, err := settings.Proxy(&http.Request{URL: server}); err == nil && via != nil {
		path += " " + via.String()
	}

	c = &Conn{sockets: newSockets(settings.Dial, timings.DialTimeout), server: server}
	c.transport = &http.Transport{
		DialContext:         c.dialContext,
		Proxy:               settings.Proxy,
		TLSClientConfig:     settings.TLS,
		TLSHandshakeTimeout: timings.DialTimeout + timings.ProbeTimeout, // The dial's own limit comes first.
		DisableCompression:  config.DisableCompression,
		ForceAttemptHTTP2:   true,
		MaxIdleConnsPerHost: 25,
		// Probes keep one socket busy. Pings look after any others.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 2 * timings.ProbeInterval, PingTimeout: timings.ProbeTimeout},
	}
	l := &login{base: &baseTransport{c.transport}}
	if l.tunnels, err = portforward.New(config); err != nil {
		return nil, "", err
	}
	l.authenticated, err = settings.Wrap(l.base)
	c.login.Store(l)
	return c, path, err
}

// TakeToken has c go on with the token of another connection, so that c's
// sockets and the watches on them stay. The other must be idle, and may only
// be closed afterwards. TakeToken runs no code of the user's.
func (c *Conn) TakeToken(from *Conn) {
	l := from.login.Load()
	l.base.Transport = c.transport
	c.login.Store(l)
}

// Host is the server's host and port, for messages.
func (c *Conn) Host() string { return c.server.Host }

// Send sends a request to the server, whichever host its URL names. req must be
// the caller's own shallow copy.
func (c *Conn) Send(req *http.Request) (*http.Response, error) {
	target := *req.URL
	target.Scheme, target.Host = c.server.Scheme, c.server.Host
	if prefix := strings.TrimSuffix(c.server.Path, "/"); prefix != "" {
		target.RawPath = strings.TrimSuffix(c.server.EscapedPath(), "/") + target.EscapedPath()
		target.Path = prefix + target.Path
	}
	req.URL, req.Host = &target, ""
	resp, err := c.login.Load().authenticated.RoundTrip(req)
	if err == nil && resp.Close && resp.ProtoMajor == 1 {
		c.expectCloses()
	}
	return resp, err
}

// Tunnel opens a port-forward. It has a socket of its own, and outlives c.
func (c *Conn) Tunnel(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	return c.login.Load().tunnels.Dial(ctx, pod, port)
}

// Close closes all sockets, without waiting for the server.
func (c *Conn) Close() {
	c.closeAll()
	c.transport.CloseIdleConnections()
}
