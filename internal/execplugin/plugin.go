// Package execplugin runs a kubeconfig's exec plugin in place of client-go, which can neither stop a running plugin nor
// stop waiting for it.
//
// A [Cache] has a [Plugin] for each of a cluster's kubeconfigs. Each dial opens a [Session] on a Plugin, and the
// session lasts as long as the dial's connection. A plugin's sessions share its answer, which is the token or
// certificate that the plugin has printed. The plugin has at most one run at a time. A run is stopped when it runs out
// of time or the last session closes, and never because a caller has stopped waiting.
package execplugin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// remembered is how many of the most recently used plugins a Cache keeps. It keeps an older plugin only if that plugin
// has an open session. The number is three because in an outage the pool dials with two kubeconfigs, the one in use and
// the newest, and the newest may be replaced by a third.
const remembered = 3

// Error is the failure of a plugin, and not of the server that it was run for.
type Error struct{ error }

// Unwrap returns the cause.
func (e Error) Unwrap() error { return e.error }

// Cache keeps plugins, and so their answers, from one dial to the next. K names
// a kubeconfig. The zero value is ready, and it is safe for concurrent use.
type Cache[K comparable] struct {
	mu      sync.Mutex // taken before a Plugin's mutex
	entries []entry[K] // most recently used first
}

type entry[K comparable] struct {
	key    K
	plugin *Plugin
}

// Take removes the exec plugin from config, and returns it. It returns nil if config has no plugin, or has other
// credentials, which take precedence.
//
// timeout bounds each run. running counts each run until its process is gone. Whoever has a session open must be
// counted in running too, because a session can start a run at any time, and that must not happen once a Wait on
// running has returned.
func (c *Cache[K]) Take(key K, config *rest.Config, timeout time.Duration, running *sync.WaitGroup) (*Plugin, error) {
	if config.ExecProvider == nil {
		return nil, nil
	}
	command, err := newCommand(config)
	if err != nil {
		return nil, err
	}
	config.ExecProvider = nil
	if config.BearerToken+config.BearerTokenFile+config.Username+config.CertFile != "" || len(config.CertData) > 0 {
		return nil, nil
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	kept := []entry[K]{{key, &Plugin{command: command, timeout: timeout, running: running}}}
	for _, e := range c.entries {
		if e.key == key {
			kept[0] = e
		} else if len(kept) < remembered || e.plugin.inUse() {
			kept = append(kept, e)
		}
	}
	c.entries = kept
	return kept[0].plugin, nil
}

// Plugin is one kubeconfig's exec plugin. It is safe for concurrent use.
type Plugin struct {
	command command
	timeout time.Duration
	running *sync.WaitGroup

	mu       sync.Mutex
	sessions []*Session
	answer   *answer // the latest, unless the server has refused it
	run      *run    // the latest, or nil
}

// run is one run of a plugin. A run can be over before its process has gone, so that waiters are not held up by a
// process that is slow to die.
type run struct {
	// over is cancelled when the run is over. If the run gave no answer, the context's cause says why.
	over context.Context
	end  context.CancelCauseFunc
	// answer is guarded by Plugin.mu.
	answer *answer
}

func (p *Plugin) inUse() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.sessions) > 0
}

func (p *Plugin) join(s *Session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions = append(p.sessions, s)
}

func (p *Plugin) leave(s *Session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions = slices.DeleteFunc(p.sessions, func(open *Session) bool { return open == s })
	if len(p.sessions) == 0 && p.run != nil {
		p.run.end(errClosed)
	}
}

// await returns the cached answer if it is valid. Otherwise it waits for a run of the plugin and returns that run's
// answer, even if the answer has already expired.
func (p *Plugin) await(ctx context.Context, s *Session) (*answer, error) {
	cached, r, err := p.answerOrRun(s)
	if r == nil {
		return cached, err
	}
	select {
	case <-r.over.Done():
	case <-s.life.Done():
		return nil, errClosed
	case <-ctx.Done():
		if errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
			return nil, p.late("in time")
		}
		return nil, ctx.Err()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.answer == nil {
		return nil, context.Cause(r.over)
	}
	return r.answer, nil
}

// answerOrRun returns the answer if it is valid, and otherwise a run that is under way.
func (p *Plugin) answerOrRun(s *Session) (*answer, *run, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.answer.valid():
		return p.answer, nil, nil
	case !slices.Contains(p.sessions, s):
		return nil, nil, errClosed
	case p.run == nil || p.run.over.Err() != nil:
		p.run = p.start()
	}
	return nil, p.run, nil
}

func (p *Plugin) start() *run {
	ctx, end := context.WithCancelCause(context.Background())
	ctx, cancel := context.WithTimeoutCause(ctx, p.timeout, p.late("within "+p.timeout.String()))
	r := &run{over: ctx, end: end}
	p.running.Go(func() {
		defer cancel()
		stderr := &boundedBuffer{limit: maxStderr}
		a, err := p.command.run(ctx, stderr)
		if err != nil {
			err = Error{err}
		}
		p.finish(r, a, err)
		if err != nil {
			p.command.relay(os.Stderr, stderr.kept.String())
		}
	})
	return r
}

func (p *Plugin) finish(r *run, a *answer, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil && r.over.Err() == nil {
		p.answer, r.answer = a, a
	}
	r.end(err)
}

// refused drops an answer that the server has refused, so that the next request runs the plugin again. It does nothing
// if a newer answer has already replaced a.
func (p *Plugin) refused(a *answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.answer == a {
		p.answer = nil
	}
}

func (p *Plugin) late(when string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Timeout, Error{fmt.Errorf("%s did not answer %s: %w", p.command, when, context.DeadlineExceeded)})
}

var (
	errClosed = remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
		errors.New("the connection has closed during the wait for its exec plugin"))
	errNewCertificate = remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
		errors.New("the exec plugin has changed the client certificate, which needs a new connection"))
)

// Session is one connection's use of a plugin. The session's token changes with the plugin's answers. Its client
// certificate cannot change, because sockets have been opened with that certificate. A Session is safe for concurrent
// use.
//
// A wait that runs out of time returns a connection error with the reason Timeout. If the plugin itself fails, the
// error is an [Error], which has not been given a reason yet.
type Session struct {
	plugin   *Plugin
	first    *answer
	greeted  atomic.Bool
	outdated func()
	life     context.Context
	end      context.CancelFunc
}

// Open waits for the plugin's answer, and sets config up to authenticate with the session, which the caller must close.
// If the plugin later answers with a different client certificate, each request of the session calls the function
// outdated, and fails without being sent.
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

// Close ends the session's waits. Closing the plugin's last session also kills any run that is under way. Close does
// not block, and can be called more than once.
func (s *Session) Close() {
	s.end()
	s.plugin.leave(s)
}

// Command names the plugin.
func (s *Session) Command() string { return s.plugin.command.path }

// Greeted tells the session that its dial's greeting has passed. From now on, requests use the plugin's current answer.
// Before this call they use the answer that Open got, even if that answer has expired, so that one dial runs the plugin
// at most once.
func (s *Session) Greeted() { s.greeted.Store(true) }

func (s *Session) answer(ctx context.Context) (*answer, error) {
	if !s.greeted.Load() {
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
