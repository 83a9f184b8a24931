// Package apiconn is one connection to an API server. It dials, sends and
// reports what came back. It never retries or reconnects, and leaves its decisions to package rules.
package apiconn

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/execplugin"
	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Conn is a set of sockets to one server, all made with the same TLS settings. With HTTP/2 there is usually just one
// socket. Conn is safe for concurrent use.
type Conn struct {
	*sockets
	login atomic.Pointer[login]
	// session is nil unless an exec plugin gives the credentials.
	session *execplugin.Session
	path    string        // the server's URL and its proxy's, for [state.Server]
	secured chan struct{} // closed when the first socket is ready for requests
	audited atomic.Bool
}

// login is the part of a Conn that a new token replaces.
type login struct {
	// authenticated applies the token and the user's wrappers to a request, and then sends it through base.
	authenticated http.RoundTripper
	base          *baseTransport
	streams       *stream.Dialer
}

type baseTransport struct{ *sockets }

// New returns a connection that opens no socket before [Conn.Greet]. If plugin is not nil, it gives the credentials:
// New waits for the plugin's answer, and changes config to use it.
func New(
	ctx context.Context, config *rest.Config, plugin *execplugin.Plugin, origin string, timings rules.Timings, clock *task.Clock,
) (*Conn, error) {
	c := &Conn{secured: make(chan struct{})}
	if plugin != nil {
		// A new client certificate needs new sockets, so it ends c just as the loss of all sockets would.
		session, err := plugin.Open(ctx, config, func() { c.end() })
		if err != nil {
			return nil, fmt.Errorf("%s: %w", origin, err)
		}
		c.session = session
	}
	if err := c.configure(config, timings, clock); err != nil {
		c.closeSession()
		return nil, Unusable(origin, err)
	}
	return c, nil
}

// Greet opens the first socket and examines the server on it. ctx bounds only the greeting, not the connection. slow is
// as for [Conn.Examine]. Greet calls answered when the socket is ready for requests, and closes c if the greeting
// fails.
func (c *Conn) Greet(ctx context.Context, slow time.Duration, answered func()) (state.Server, error) {
	secured := sync.OnceFunc(func() { close(c.secured) })
	c.opened = sync.OnceFunc(func() {
		secured()
		answered()
	})
	evidence := c.Examine(ctx, rules.ReadFromEtcd, slow)
	secured() // Unblock ListPods even if no socket was opened, as when a user's wrapper answers by itself.
	if evidence.Err != nil {
		evidence.Err = fmt.Errorf("%s: %w", c.server.Host, c.explainHangUp(evidence.Err))
	}
	if err := evidence.Failure(); err != nil {
		c.Close()
		return state.Server{}, err
	}
	if c.session != nil {
		c.session.Greeted()
	}
	return state.Server{Path: c.path, Identity: evidence.Identity(), Question: evidence.Next(), Unready: evidence.Unready()}, nil
}

// Unusable returns the error for a kubeconfig that cannot be dialled with.
func Unusable(origin string, cause error) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, fmt.Errorf("%s: %w", origin, cause))
}

// explainHangUp names the likely cause if a socket was closed before its first byte.
func (c *Conn) explainHangUp(err error) error {
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	if !hungUp || c.heard.Load() {
		return err
	}
	return fmt.Errorf("it accepted the connection and closed it at once, as a load balancer does that has no ready server, "+
		"for example after etcd has lost its quorum: %w", err)
}

func (c *Conn) configure(config *rest.Config, timings rules.Timings, clock *task.Clock) error {
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return err
	}
	settings, err := task.Guard("the auth provider", func() (*kubehttp.Settings, error) { return kubehttp.NewSettings(config, new(net.Dialer)) })
	if err != nil {
		return err
	}
	settings.Dial = task.DialWithin(timings.DialTimeout, settings.Dial)
	streams := stream.NewFrom(server, shareSessions(settings))
	if c.session != nil {
		streams.Plugin = c.session.Command()
	}
	c.path = server.String()
	if via, err := settings.Proxy(&http.Request{URL: server}); err == nil && via != nil {
		c.path += " " + via.String()
	}

	noCompression, http2 := config.DisableCompression, len(config.NextProtos) == 0 || slices.Contains(config.NextProtos, "h2")
	c.sockets = &sockets{wires: newWires(settings.Dial), server: server, dialLock: make(chan struct{}, 1)}
	// openLimit is longer than DialTimeout, so that a dial that hangs fails with its own timeout error.
	c.clock, c.openLimit = clock, timings.DialTimeout+timings.ProbeTimeout
	// A gateway answers a ping by itself, and the answer would make a silent server look busy. So no ping is sent
	// before the first probe of a silence has timed out.
	pingAfter := timings.ProbeInterval + max(timings.ProbeInterval, 2*timings.ProbeTimeout)
	c.newTransport = func() *http.Transport {
		return &http.Transport{
			Proxy:              settings.Proxy,
			TLSClientConfig:    settings.TLS.Clone(),
			DisableCompression: noCompression,
			ForceAttemptHTTP2:  http2,
			// Probes test only the socket that carries them. HTTP/2 pings find out whether any other socket has died.
			HTTP2: &http.HTTP2Config{SendPingTimeout: pingAfter, PingTimeout: timings.ProbeTimeout},
		}
	}
	l := &login{base: &baseTransport{c.sockets}, streams: streams}
	l.authenticated, err = settings.Wrap(l.base)
	c.login.Store(l)
	return err
}

// Close closes all sockets, and ends the waits for an exec plugin. It waits
// neither for the server nor for the plugin's process.
func (c *Conn) Close() {
	c.sockets.Close()
	c.closeSession()
}

func (c *Conn) closeSession() {
	if c.session != nil {
		c.session.Close()
	}
}

// TakeToken makes c use the token of another connection, so that c's sockets and the watches on them can stay open. The
// other connection must be idle, and afterwards may only be closed. TakeToken runs no code of the user's.
func (c *Conn) TakeToken(from *Conn) {
	if c.session != nil {
		return // Both kubeconfigs name the same plugin, and neither has a token.
	}
	l := from.login.Load()
	l.base.sockets = c.sockets
	c.login.Store(l)
}

// Host is the server's host and port, for messages.
func (c *Conn) Host() string { return c.server.Host }

// Seat says how a request is to get its socket. The zero value suits most requests.
type Seat struct {
	// New is set if no socket that is open already will do.
	New bool
	// Taken, which may be nil, is called when the request has its socket, and only the wait for the response remains.
	Taken func()
}

// Send sends a request to the server, whichever host its URL names. sends is how many times the request may have
// reached the server. That is more than 1 only if a transport wrapper has repeated the request.
func (c *Conn) Send(req *http.Request, seat Seat) (resp *http.Response, sends int, err error) {
	record := &sending{seat: seat}
	resp, err = c.sendRecorded(req, record)
	return resp, int(record.sent.Load()), err
}

func (c *Conn) sendRecorded(req *http.Request, record *sending) (*http.Response, error) {
	req = req.WithContext(context.WithValue(req.Context(), sendingKey{}, record))
	req.URL, req.Host = c.locate(*req.URL), ""
	return c.login.Load().authenticated.RoundTrip(req)
}

// Streams returns a dialer with the connection's credentials. Each stream has a socket of its own, and outlives c.
func (c *Conn) Streams() *stream.Dialer { return c.login.Load().streams }

// shareSessions lets a Conn's tunnels resume the TLS sessions of that Conn's own sockets, and no others. Resuming saves
// the client and the server a signature each. shareSessions changes settings so that the Conn's sockets store their
// sessions, and returns a copy for the tunnels. The Conn's own sockets never resume a session: they test the
// credentials, and a resumed session would not present the client certificate.
func shareSessions(settings *kubehttp.Settings) *kubehttp.Settings {
	if settings.TLS == nil {
		return settings
	}
	sessions := tls.NewLRUClientSessionCache(2) // One entry is for the server, and one for an HTTPS proxy.
	tunnels := *settings
	tunnels.TLS = settings.TLS.Clone()
	tunnels.TLS.ClientSessionCache, settings.TLS.ClientSessionCache = sessions, storeOnlyCache{sessions}
	return &tunnels
}

// storeOnlyCache stores sessions in a cache, but never returns a session to resume.
type storeOnlyCache struct{ tls.ClientSessionCache }

func (storeOnlyCache) Get(string) (*tls.ClientSessionState, bool) { return nil, false }
