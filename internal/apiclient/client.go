// Package apiclient is what callers do with a cluster's API server: calls that
// outlive credentials and sockets, lists and watches that resume, and tunnels.
package apiclient

import (
	"context"
	"errors"
	"net/http"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Options are what the API calls of all clusters share. etcdpool.Options explains them.
type Options struct {
	APITimeout, DialTimeout, ProbeInterval, ProbeTimeout, MaxStaleness time.Duration

	MaxResponse, MaxList Limit
	Budget               cluster.Budget
	Backoff              func(failures int) time.Duration
	ReadOwnWrites        bool
	UserAgent            string
}

// Client makes the API calls of one cluster.
type Client struct {
	// Scope names the cluster and the target in the client's errors.
	Scope   rules.Scope
	cluster *cluster.Cluster
	options *Options
	writes  writeLog
	stops   stops
}

// New returns the client of a cluster.
func New(c *cluster.Cluster, options *Options) *Client {
	return &Client{Scope: c.Scope(remoteerr.APIServer), cluster: c, options: options, stops: stops{at: map[position]stop{}}}
}

// Own returns what client-go needs for the requests that the pool makes for itself. Those requests go ahead of callers'
// requests at the rate limit.
func (c *Client) Own() (*rest.Config, *http.Client) {
	return Configure(ownTransport{c}, c.options.UserAgent)
}

type ownTransport struct{ client *Client }

func (t ownTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.client.roundTrip(req, t.client.cluster.AdmitOwn)
}

// Ended returns the error for a caller whose cluster has ended.
func (c *Client) Ended() error { return cluster.Ended(c.cluster.Context(), c.Scope) }

// Resolver finds a cluster's current Client. Callers' clients use a Resolver as their http.RoundTripper, so they keep
// working after an eviction.
type Resolver func() (*Client, error)

// RoundTrip implements http.RoundTripper.
func (resolve Resolver) RoundTrip(req *http.Request) (*http.Response, error) {
	c, err := resolve()
	if err != nil {
		return nil, reject(req, err)
	}
	return c.roundTrip(req, c.cluster.Admit)
}

// Configure returns what client-go needs to build clients on a Client or a Resolver.
func Configure(transport http.RoundTripper, userAgent string) (*rest.Config, *http.Client) {
	// One made-up host serves all clusters, because client-go's metrics keep a
	// series per host for ever. The transport does the rate limiting.
	config := &rest.Config{Host: "https://remote-cluster.invalid", QPS: -1, UserAgent: userAgent}
	return config, &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// A rateLimit waits until a request may be sent.
type rateLimit func(context.Context) error

// roundTrip sends a request over the cluster's current connection.
func (c *Client) roundTrip(req *http.Request, wait rateLimit) (resp *http.Response, err error) {
	if p, pinned := req.Context().Value(pinKey{}).(pin); pinned {
		resp, err = c.sendPinned(req, kindOf(req), p)
	} else {
		kind, breaks := kindOf(req), c.cluster.Snapshot().API.Breaks
		resp, err = c.sendPatiently(req.WithContext(c.options.Budget.Begin(req.Context())), kind, wait)
		switch failed := err != nil || resp.StatusCode >= http.StatusInternalServerError; {
		case failed && kind == watchRequest:
			c.stops.record(resumesFrom(req), stop{heard: time.Now(), breaks: breaks}, false)
		case !failed && kind == plainRequest && req.Method == http.MethodGet:
			c.stops.noteRead(req, resp)
		}
	}
	if c.options.ReadOwnWrites {
		c.noteWrite(req, resp, err)
	}
	if err != nil {
		return nil, reject(req, err)
	}
	return resp, nil
}

// admit waits for the rate limit, unless the request would be refused anyway or is a watch.
func (c *Client) admit(ctx context.Context, kind requestKind, wait rateLimit) error {
	switch refusal := c.cluster.APIRefusal(); {
	case refusal != nil:
		return refusal
	case kind == watchRequest:
		return nil
	default:
		return wait(ctx)
	}
}

// reject closes the request's body, as a RoundTripper must, and returns the error for client-go.
func reject(req *http.Request, err error) error {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return hideFromClientGoRetry(err)
}

// admitAndSend waits for the rate limit, and makes as many attempts as [rules.APIAttempt] allows.
func (c *Client) admitAndSend(req *http.Request, kind requestKind, wait rateLimit) (*http.Response, error) {
	ctx := req.Context()
	if err := c.admit(ctx, kind, wait); err != nil {
		return nil, err
	}
	for n := 1; ; n++ {
		call, err := c.begin(ctx)
		if err != nil {
			return nil, err
		}
		if kind == watchRequest && c.stops.inDoubt(resumesFrom(req), call.Breaks, call.Clock().Resumed()) {
			call.Abandon()
			call.Release()
			return expired(req), nil
		}
		began := time.Now()
		result := attempt{call: call, kind: kind, timeout: c.apiTimeout(ctx), maxResponse: c.options.MaxResponse, holds: c.cluster}.send(req)
		if kind == plainRequest {
			call.Conn.Took(time.Since(began))
		}
		if kind == watchRequest && result.err == nil && result.response.StatusCode == http.StatusOK {
			c.stops.track(req, result.response, call)
		}
		failure, failed := remoteerr.Find(result.err)
		if !failed {
			return result.response, result.err
		}

		facts := rules.APIAttempt{Attempt: rules.Attempt{
			Number: n, Repeatable: req.Method == http.MethodGet, MaybeSent: failure.MaybeSent,
			TimedOut: errors.Is(failure, context.DeadlineExceeded), Superseded: call.Conn.Superseded(),
		}, TooLarge: failure.Reason == remoteerr.TooLarge}
		if result.unauthorized != nil {
			facts.After401 = call.Probe(ctx)
		}
		next := facts.Next()
		if next == rules.PassOn {
			return result.unauthorized, nil
		}
		if next == rules.GiveUp {
			return nil, failure
		}
		req = rewound(req)
		switch {
		case req == nil:
			return nil, failure
		case next == rules.RepeatAfterProbe:
			call.Probe(ctx)
		case next == rules.RepeatAfterTrial:
			call.Trial(ctx)
		}
	}
}

func (c *Client) apiTimeout(ctx context.Context) timeLimit {
	return timeLimit{cluster.Allow(ctx, c.options.APITimeout), "APITimeout"}
}

// begin waits for a connection and borrows it.
func (c *Client) begin(ctx context.Context) (*cluster.Call, error) {
	for {
		l, err := c.cluster.API(ctx)
		if err != nil {
			return nil, err
		}
		if call := l.Begin(); call != nil {
			return call, nil
		}
	}
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

func canRewind(req *http.Request) bool { return !hasBody(req) || req.GetBody != nil }

// rewound returns the request with a fresh body, or nil if the body cannot be read again.
func rewound(req *http.Request) *http.Request {
	switch {
	case !hasBody(req):
		return req
	case !canRewind(req):
		return nil
	}
	body, err := req.GetBody()
	if err != nil {
		return nil
	}
	req = req.WithContext(req.Context())
	req.Body = body
	return req
}

// pin ties a follower's requests to one connection, and leaves waiting and retrying to the follower. A pin travels in
// the request's context, which is the only way to label the requests that controller-runtime builds.
type pin struct {
	link    *cluster.Link
	timeout timeLimit
	quota   *quota      // see attempt.quota; may be nil
	moved   *task.Stamp // see attempt.moved; may be nil
	// proves is set for the requests that give a follower its proof between lists: its watch, and the small lists that
	// fetch that watch's marks. These requests may use a connection that is draining. They also skip the rate limit,
	// since a late mark would force the follower to list everything again.
	proves bool
}

type pinKey struct{}

func (p pin) onto(ctx context.Context) context.Context { return context.WithValue(ctx, pinKey{}, p) }

// sendPinned makes one attempt at a follower's request, on the connection that p names.
func (c *Client) sendPinned(req *http.Request, kind requestKind, p pin) (*http.Response, error) {
	begin := p.link.BeginEvenIfDraining
	if !p.proves {
		if err := c.admit(req.Context(), kind, c.cluster.AdmitOwn); err != nil {
			return nil, err
		}
		begin = p.link.Begin
	}
	call := begin()
	if call == nil {
		return nil, c.Scope.Wrap(errReplaced)
	}
	result := attempt{call: call, kind: kind, timeout: p.timeout, maxResponse: c.options.MaxResponse, quota: p.quota, moved: p.moved, drains: p.proves}.send(req)
	return result.response, result.err
}
