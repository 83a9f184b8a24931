package execplugin

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var (
	errClosed = remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
		errors.New("the connection has closed during the wait for its exec plugin"))
	errNewCertificate = remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
		errors.New("the exec plugin has changed the client certificate, which needs a new connection"))
)

// Session is one connection's use of a plugin. Its token follows the plugin's
// answers. Its client certificate cannot, since sockets have been opened with it.
// It is safe for concurrent use.
//
// A wait that runs out of time is a connection error with the reason Timeout.
// The error of a plugin that has failed has no reason yet.
type Session struct {
	plugin   *Plugin
	first    *answer
	proved   atomic.Bool
	outdated func()
	life     context.Context
	end      context.CancelFunc
}

// Open waits for the plugin's answer, and sets config up to authenticate with
// the session, which the caller must close. Once the plugin has changed the
// certificate, requests call outdated and fail unsent.
func (p *Plugin) Open(ctx context.Context, config *rest.Config, outdated func()) (*Session, error) {
	s := &Session{plugin: p, outdated: outdated}
	s.life, s.end = context.WithCancel(context.Background())
	p.join(s)
	first, err := p.await(ctx, s)
	if err != nil {
		s.Close()
		return nil, err
	}
	s.first = first
	config.CertData, config.KeyData = []byte(first.cert), []byte(first.key)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return &transport{session: s, next: next} })
	return s, nil
}

// Close ends the session's waits. If it is the plugin's last, it has the run
// killed. It does not block, and can be called more than once.
func (s *Session) Close() {
	s.end()
	s.plugin.leave(s)
}

// Command names the plugin.
func (s *Session) Command() string { return s.plugin.command.path }

// Proved has requests follow the plugin's answers from now on. Until then they use the answer
// that Open got, even if that has expired, so one dial runs the plugin once at most.
func (s *Session) Proved() { s.proved.Store(true) }

func (s *Session) answer(ctx context.Context) (*answer, error) {
	if !s.proved.Load() {
		return s.first, nil
	}
	a, err := s.plugin.await(ctx, s)
	if err == nil && a.cert != s.first.cert {
		s.outdated()
		return nil, errNewCertificate
	}
	return a, err
}

type transport struct {
	session *Session
	next    http.RoundTripper
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Header.Get("Authorization") != "" {
		return t.next.RoundTrip(req)
	}
	a, err := t.session.answer(req.Context())
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	}
	if a.token != "" {
		req = req.Clone(req.Context())
		req.Header.Set("Authorization", "Bearer "+a.token)
	}
	resp, err := t.next.RoundTrip(req)
	refusedByTLS := err != nil && remoteerr.Classify(err) == remoteerr.Unauthorized
	if refusedByTLS || err == nil && resp.StatusCode == http.StatusUnauthorized {
		t.session.plugin.refused(a)
	}
	return resp, err
}
