package apiclient

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// RoundTrip sends a request over the cluster's current connection.
func (c *Client) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	if p, pinned := req.Context().Value(pinKey{}).(pin); pinned {
		resp, err = c.sendPinned(req, kindOf(req), p)
	} else {
		kind, breaks := kindOf(req), c.Snapshot().API.Breaks
		resp, err = c.sendPatiently(req.WithContext(c.WithBudget(req.Context())), kind)
		switch failed := err != nil || resp.StatusCode >= http.StatusInternalServerError; {
		case failed && kind == watchRequest:
			c.stops.record(resumesFrom(req), stop{heard: time.Now(), breaks: breaks}, false)
		case !failed && kind == plainRequest && req.Method == http.MethodGet:
			c.stops.noteRead(req, resp)
		}
	}
	if c.ReadOwnWrites {
		c.noteWrite(req, resp, err)
	}
	if err != nil {
		return nil, reject(req, err)
	}
	return resp, nil
}

type ownKey struct{}

// Own marks the requests under a context as the pool's own, which never wait
// behind callers'.
func Own(ctx context.Context) context.Context { return context.WithValue(ctx, ownKey{}, true) }

// admit waits for the rate limit, unless the request would be refused anyway.
func (c *Client) admit(ctx context.Context, kind requestKind) error {
	switch refusal := c.APIRefusal(); {
	case refusal != nil:
		return refusal
	case kind == watchRequest:
		return nil
	case ctx.Value(ownKey{}) != nil:
		return c.AdmitOwn(ctx)
	default:
		return c.Admit(ctx)
	}
}

// reject ends a request as a RoundTripper must, and returns the error for client-go.
func reject(req *http.Request, err error) error {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return hideFromClientGoRetry(err)
}

// admitAndSend waits for the rate limit, and makes as many attempts as
// [rules.APIAttempt] allows.
func (c *Client) admitAndSend(req *http.Request, kind requestKind) (*http.Response, error) {
	ctx := req.Context()
	if err := c.admit(ctx, kind); err != nil {
		return nil, err
	}
	for n := 1; ; n++ {
		call, err := c.begin(ctx)
		if err != nil {
			return nil, err
		}
		if kind == watchRequest && c.stops.inDoubt(resumesFrom(req), call.Breaks) {
			call.Abandon()
			call.Release()
			return expired(req), nil
		}
		began := time.Now()
		result := attempt{call: call, kind: kind, timeout: cluster.Allow(ctx, c.APITimeout), holds: c.Cluster}.send(req)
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
		}}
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

// begin waits for a connection and borrows it.
func (c *Client) begin(ctx context.Context) (*cluster.Call, error) {
	for {
		l, err := c.API(ctx)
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

// rewound returns a request with a fresh body, or nil if it cannot have one.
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

// pin ties a follower's requests to one connection, and leaves the waiting and
// the retrying to the follower. controller-runtime builds those requests, so
// their context is the only way to mark them.
type pin struct {
	link    *cluster.Link
	timeout time.Duration
	moved   *task.Stamp // may be nil
	// proves is set for a watch and its marks. They go on while their connection drains,
	// and do not wait for the rate limit, since a late mark would cost a list.
	proves bool
}

type pinKey struct{}

func (p pin) onto(ctx context.Context) context.Context { return context.WithValue(ctx, pinKey{}, p) }

func (c *Client) sendPinned(req *http.Request, kind requestKind, p pin) (*http.Response, error) {
	begin := p.link.BeginEvenIfDraining
	if !p.proves {
		if err := c.admit(req.Context(), kind); err != nil {
			return nil, err
		}
		begin = p.link.Begin
	}
	call := begin()
	if call == nil {
		return nil, c.Scope.Wrap(errReplaced)
	}
	result := attempt{call: call, kind: kind, timeout: p.timeout, moved: p.moved, drains: p.proves}.send(req)
	return result.response, result.err
}
