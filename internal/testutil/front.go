package testutil

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
)

const userHeader, groupHeader = "X-Remote-User", "X-Remote-Group"

// A Front is an authenticating TLS proxy before an API server. It does what a
// shared server cannot: serve under a CA of one test's choice, and reject a token
// the moment that it is revoked. Watches and both tunnel protocols pass through.
// With Intercept it stands in for a gateway such as Rancher's or Teleport's.
// Of bearer tokens it knows only those from IssueToken and AcceptToken.
type Front struct {
	api       *APIServer
	server    *httpServer
	transport *http.Transport
	proxy     *httputil.ReverseProxy
	trust     atomic.Pointer[frontTrust]
	hook      atomic.Pointer[Hook]
	http1     atomic.Bool
}

// A Hook answers a request to a front, or passes it on to next.
type Hook func(w http.ResponseWriter, r *http.Request, next http.Handler)

// Buffers is a hook that holds a response, headers included, until some KiB of it have come or it
// has ended. nginx does so by default for a client that speaks HTTP/1.1 over TLS.
func Buffers(w http.ResponseWriter, r *http.Request, next http.Handler) {
	next.ServeHTTP(unflushed{w}, r)
}

type unflushed struct{ http.ResponseWriter }

func (unflushed) Flush() {}

// Unwrap lets an upgrade take the socket.
func (w unflushed) Unwrap() http.ResponseWriter { return w.ResponseWriter }

type frontTrust struct {
	serving tls.Certificate
	clients *x509.CertPool
}

// NewFront starts a front that serves under ca. It accepts client certificates
// from ca and from the server's two CAs. The caller closes it.
func (s *APIServer) NewFront(ca *CA) (*Front, error) { return s.newFront(ca, s.Addr()) }

// NewFrontTo starts a front under the server's CA. target is an address that leads to the server, such as a relay's.
// The caller closes it.
func (s *APIServer) NewFrontTo(target string) (*Front, error) { return s.newFront(s.CA, target) }

// NewFront starts a front before the balancer. It keeps a pool of HTTP/1.1
// sockets, so the requests of one client's connection may reach different
// servers. The caller closes it.
func (p *ControlPlane) NewFront() (*Front, error) { return p.Servers[0].NewFrontTo(p.Balancer.Addr()) }

// newFront starts a front to target, which leads to s or to its peers.
func (s *APIServer) newFront(ca *CA, target string) (*Front, error) {
	config, err := s.frontCA.ClientTLS()
	if err != nil {
		return nil, err
	}
	config.RootCAs = s.CA.Pool()
	// The transport stays on HTTP/1.1, which upgrades need.
	f := &Front{api: s, transport: &http.Transport{TLSClientConfig: config, MaxIdleConnsPerHost: 64}}
	f.proxy = &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "https", Host: target}) },
		Transport:     f.transport,
		FlushInterval: -1,
		ErrorLog:      discardLog,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
			http.Error(w, "Bad Gateway", http.StatusBadGateway) // These are traefik's words.
		},
	}
	if err := f.SetCAs(ca, ca, s.CA, s.SecondCA); err != nil {
		return nil, err
	}
	f.Intercept(nil)
	f.server, err = serveHTTP(
		http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*f.hook.Load())(w, r, http.HandlerFunc(f.serve)) }),
		&tls.Config{GetConfigForClient: f.handshake},
	)
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Front) handshake(*tls.ClientHelloInfo) (*tls.Config, error) {
	protocols := []string{"h2", "http/1.1"}
	if f.http1.Load() {
		protocols = protocols[1:]
	}
	return &tls.Config{ClientAuth: tls.RequestClientCert, Certificates: []tls.Certificate{f.trust.Load().serving}, NextProtos: protocols}, nil
}

// Intercept gives a hook each request from now on, before it is authenticated.
// nil passes them all on.
func (f *Front) Intercept(hook Hook) {
	if hook == nil {
		hook = func(w http.ResponseWriter, r *http.Request, next http.Handler) { next.ServeHTTP(w, r) }
	}
	f.hook.Store(&hook)
}

// SpeakOnlyHTTP1 turns HTTP/2 off for new connections.
func (f *Front) SpeakOnlyHTTP1() { f.http1.Store(true) }

// Addr returns the front's host and port, for a relay's target.
func (f *Front) Addr() string { return f.server.port.addr() }

// URL returns Addr as an https URL.
func (f *Front) URL() string { return "https://" + f.Addr() }

// SetCAs chooses who signs the serving certificate, from the next handshake on,
// and whose client certificates are accepted, from the next request on.
func (f *Front) SetCAs(serving *CA, trusted ...*CA) error {
	pair, err := serving.Server("kubernetes", "kubernetes.default", "kubernetes.default.svc")
	if err != nil {
		return err
	}
	clients := x509.NewCertPool()
	clients.AppendCertsFromPEM(Bundle(trusted...))
	f.trust.Store(&frontTrust{serving: pair.TLS(), clients: clients})
	return nil
}

// Close stops the front and cuts its connections. It may be called again.
func (f *Front) Close() {
	f.server.close()
	f.transport.CloseIdleConnections()
}

func (f *Front) serve(w http.ResponseWriter, r *http.Request) {
	user, groups, ok := f.authenticate(r)
	if !ok {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		_, _ = io.WriteString(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","message":"Unauthorized","reason":"Unauthorized","code":401}`)
		return
	}
	r = r.Clone(r.Context())
	r.Header.Del("Authorization")
	r.Header.Set(userHeader, user)
	r.Header[groupHeader] = groups
	f.proxy.ServeHTTP(w, r)
}

// authenticate follows the API server: any good credential wins, and only a
// request with none at all is anonymous.
func (f *Front) authenticate(r *http.Request) (user string, groups []string, ok bool) {
	chain := r.TLS.PeerCertificates
	if len(chain) > 0 {
		opts := x509.VerifyOptions{
			Roots:         f.trust.Load().clients,
			Intermediates: x509.NewCertPool(),
			KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}
		for _, cert := range chain[1:] {
			opts.Intermediates.AddCert(cert)
		}
		if _, err := chain[0].Verify(opts); err == nil {
			return chain[0].Subject.CommonName, chain[0].Subject.Organization, true
		}
	}
	if token, found := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); found {
		info, ok := f.api.tokens.lookup(token)
		return info.Username, info.Groups, ok
	}
	return "system:anonymous", []string{"system:unauthenticated"}, len(chain) == 0
}
