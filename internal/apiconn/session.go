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
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// session is the sockets to one server that one set of TLS settings made. It is
// over when the last of them has closed.
type session struct {
	*sockets
	transport *http.Transport
	server    *url.URL
	path      string    // server and proxy; may hold a password
	identity  types.UID // of the kube-system namespace; empty if unreadable
	login     atomic.Pointer[login]
}

// login is the part of a session that a new token replaces.
type login struct {
	credentials Credentials
	settings    *transport.Config
	roundTrip   http.RoundTripper
	tunnels     *portforward.Dialer
}

// open makes a session and proves it with one authenticated call.
func (c *Conn) open(ctx context.Context, credentials Credentials, lost func(error)) (*session, error) {
	s, err := c.newSession(credentials, lost)
	if err != nil {
		return nil, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid,
			fmt.Errorf("%s: %w", credentials.Origin(), err))
	}
	if s.identity, err = s.identify(ctx); err != nil {
		s.Close()
		if _, classified := remoteerr.Find(err); classified {
			return nil, err
		}
		return nil, fmt.Errorf("%s: %w", s.server.Host, err)
	}
	return s, nil
}

func (c *Conn) newSession(credentials Credentials, lost func(error)) (*session, error) {
	config := c.restConfig(credentials)
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	settings, err := config.TransportConfig()
	if err != nil {
		return nil, err
	}
	tlsConfig, err := transport.TLSConfigFor(settings)
	if err != nil {
		return nil, err
	}
	tunnels, err := portforward.New(config)
	if err != nil {
		return nil, err
	}
	dial, proxy := new(net.Dialer).DialContext, settings.Proxy
	if settings.DialHolder != nil {
		dial = settings.DialHolder.Dial
	}
	if proxy == nil {
		proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}

	s := &session{sockets: newSockets(dial, c.cfg.DialTimeout, lost), server: server, path: server.String()}
	if via, err := proxy(&http.Request{URL: server}); err == nil && via != nil {
		s.path += " " + via.String()
	}
	s.transport = &http.Transport{
		DialContext:         s.dialContext,
		Proxy:               proxy,
		TLSClientConfig:     tlsConfig,
		TLSHandshakeTimeout: c.cfg.DialTimeout + c.cfg.ProbeTimeout, // the dial's own limit comes first
		DisableCompression:  settings.DisableCompression,
		ForceAttemptHTTP2:   true,
		MaxIdleConnsPerHost: 25,
		// Probes keep one socket busy. Pings look after any others.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 2 * c.cfg.ProbeInterval, PingTimeout: c.cfg.ProbeTimeout},
	}
	return s, s.logIn(login{credentials: credentials, settings: settings, tunnels: tunnels})
}

func (s *session) logIn(l login) (err error) {
	if l.roundTrip, err = transport.HTTPWrappersForConfig(l.settings, s.transport); err == nil {
		s.login.Store(&l)
	}
	return err
}

// absorb takes over next's token if nothing else about it differs, so that the
// sockets and the watches on them stay.
func (s *session) absorb(next *session) bool {
	old, l := s.login.Load().credentials, next.login.Load()
	return old != l.credentials && old.Server == l.credentials.Server &&
		old.Kubeconfig.SameButToken(l.credentials.Kubeconfig) &&
		!differ(s.identity, next.identity) && s.logIn(*l) == nil
}

// send directs a request to the session's server. req must be the caller's own
// shallow copy.
func (s *session) send(req *http.Request) (*http.Response, error) {
	target := *req.URL
	target.Scheme, target.Host = s.server.Scheme, s.server.Host
	if prefix := strings.TrimSuffix(s.server.Path, "/"); prefix != "" {
		target.RawPath = strings.TrimSuffix(s.server.EscapedPath(), "/") + target.EscapedPath()
		target.Path = prefix + target.Path
	}
	req.URL, req.Host = &target, ""
	resp, err := s.login.Load().roundTrip.RoundTrip(req)
	if err == nil && resp.Close && resp.ProtoMajor == 1 {
		s.disposable.Store(true)
	}
	return resp, err
}

// Close closes all sockets.
func (s *session) Close() {
	s.closeAll()
	s.transport.CloseIdleConnections()
}
