package apiclient

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// RoundTrip sends a request over the cluster's current connection.
func (c *Client) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	kind := kindOf(req)
	if err := c.throttle(req.Context(), kind); err != nil {
		return nil, reject(req, err)
	}
	if p, pinned := req.Context().Value(pinKey{}).(pin); pinned {
		resp, err = c.sendPinned(req, kind, p)
	} else {
		resp, err = c.send(req, kind)
	}
	if err != nil {
		return nil, reject(req, err)
	}
	return resp, nil
}

// reject ends a request as a RoundTripper must, and returns the error for client-go.
func reject(req *http.Request, err error) error {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return hideFromClientGoRetry(err)
}

// send makes as many attempts as [state.APIAttempt] allows.
func (c *Client) send(req *http.Request, kind requestKind) (*http.Response, error) {
	ctx := req.Context()
	for n := 1; ; n++ {
		call, err := c.begin(ctx)
		if err != nil {
			return nil, err
		}
		result := attempt{call: call, kind: kind, timeout: c.APITimeout, holds: c.Cluster}.send(req)
		failure, failed := remoteerr.Find(result.err)
		if !failed {
			return result.response, result.err
		}

		facts := state.APIAttempt{Attempt: state.Attempt{
			Number: n, Repeatable: req.Method == http.MethodGet, MaybeSent: failure.MaybeSent,
			TimedOut: errors.Is(failure, context.DeadlineExceeded), Superseded: call.Conn.Superseded(),
		}}
		if result.unauthorized != nil {
			facts.After401 = call.Probe(ctx)
		}
		next := facts.Next()
		if next == state.PassOn {
			return result.unauthorized, nil
		}
		if next == state.GiveUp {
			return nil, failure
		}
		req = rewound(req)
		switch {
		case req == nil:
			return nil, failure
		case next == state.RepeatAfterProbe:
			call.Probe(ctx)
		case next == state.RepeatAfterTrial:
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

// rewound returns a request with a fresh body, or nil if it cannot have one.
func rewound(req *http.Request) *http.Request {
	if req.Body == nil || req.Body == http.NoBody {
		return req
	}
	if req.GetBody == nil {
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
}

type pinKey struct{}

func (p pin) onto(ctx context.Context) context.Context { return context.WithValue(ctx, pinKey{}, p) }

func (c *Client) sendPinned(req *http.Request, kind requestKind, p pin) (*http.Response, error) {
	call := p.link.Begin()
	if call == nil {
		return nil, c.Scope.Wrap(errReplaced)
	}
	result := attempt{call: call, kind: kind, timeout: p.timeout}.send(req)
	return result.response, result.err
}
