package apiconn

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Transport is the http.RoundTripper under all of a cluster's clients. It is a
// function that finds the cluster's current Conn.
type Transport func() (*Conn, error)

// Transport returns a transport on this Conn alone, for the pool's own requests.
func (c *Conn) Transport() Transport { return func() (*Conn, error) { return c, nil } }

// Client returns what client-go needs to build clients on the transport.
func (t Transport) Client(userAgent string) (*rest.Config, *http.Client) {
	// One made-up host serves all clusters, because client-go's metrics keep a
	// series per host for ever. The transport does the rate limiting.
	config := &rest.Config{Host: "https://remote-cluster.invalid", QPS: -1, UserAgent: userAgent}
	return config, &http.Client{
		Transport:     t,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// RoundTrip sends a request over the cluster's current connection.
func (t Transport) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	c, err := t()
	if err == nil {
		resp, err = c.roundTrip(req)
	}
	if err != nil && req.Body != nil {
		_ = req.Body.Close()
	}
	return resp, final(err)
}

// pin ties the requests of a context to one session. They are the pool's own:
// their sender does the waiting and the retrying.
type pin struct {
	held    *held
	timeout time.Duration
}

type pinKey struct{}

const maxAttempts = 3

func (c *Conn) roundTrip(req *http.Request) (*http.Response, error) {
	ctx, kind := req.Context(), kindOf(req)
	if err := c.throttle(ctx, kind); err != nil {
		return nil, err
	}
	if pinned, ok := ctx.Value(pinKey{}).(pin); ok {
		call, err := c.BeginOn(pinned.held)
		if err != nil {
			return nil, err
		}
		resp, err := c.attempt(call, req, kind, pinned.timeout)
		if err != nil {
			return nil, err
		}
		return resp, nil
	}

	for n := 1; ; n++ {
		call, err := c.Begin(ctx)
		if err != nil {
			return nil, err
		}
		login := call.Link.login.Load()
		resp, err := c.attempt(call, req, kind, c.cfg.CallTimeout)
		failure, failed := remoteerr.Find(err)
		if !failed {
			return resp, err
		}
		if resp != nil {
			// If the probe passes with the same credentials, the 401 came from
			// behind the API server: a webhook, a kubelet or a proxied service.
			if c.pause(ctx, c.Suspect()); c.Held() == call.Held && call.Link.login.Load() == login && ctx.Err() == nil {
				return resp, nil
			}
		}
		repeatable := !failure.MaybeSent || req.Method == http.MethodGet
		if !repeatable || n == maxAttempts || errors.Is(err, context.DeadlineExceeded) || !rewind(&req) {
			return nil, err
		}
		// Let the keeper find out what is wrong, and mend it if it can.
		if call.Serving().Err() == nil && resp == nil {
			if n > 1 {
				return nil, err
			}
			if failure.MaybeSent {
				c.pause(ctx, c.Suspect())
			} else {
				c.pause(ctx, c.Verify())
			}
		}
	}
}

// throttle waits for the rate limiter, unless the request would be refused anyway.
func (c *Conn) throttle(ctx context.Context, kind requestKind) error {
	if refusal := c.Refusal(); refusal != nil {
		return refusal
	}
	if kind == watchRequest {
		return nil
	}
	reservation := c.limiter.Reserve()
	delay := reservation.Delay()
	if delay == 0 {
		return nil
	}
	timer := time.NewTimer(delay)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-c.ctx.Done():
		return c.Ended(c.ctx)
	case <-ctx.Done():
		reservation.Cancel()
		return fmt.Errorf("waiting for the client-side rate limiter: %w", ctx.Err())
	}
}

// rewind gives *req a fresh body, if it can.
func rewind(req **http.Request) bool {
	old := *req
	if old.Body == nil || old.Body == http.NoBody {
		return true
	}
	if old.GetBody == nil {
		return false
	}
	body, err := old.GetBody()
	if err != nil {
		return false
	}
	*req = old.WithContext(old.Context())
	(*req).Body = body
	return true
}

// attempt sends a request once. Unless it is a stream, the response's body is
// read here: client-go would log a failure to read it, and lose its type. A
// 401 is returned both as a response and as an error.
func (c *Conn) attempt(call *call, req *http.Request, kind requestKind, timeout time.Duration) (*http.Response, error) {
	var sent atomic.Bool
	ctx, cancel := context.WithCancelCause(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		// The transport asks again only if the server cannot have acted.
		GetConn: func(string) { sent.Store(false) },
		GotConn: func(httptrace.GotConnInfo) { sent.Store(true) },
	}))
	timer := time.AfterFunc(timeout, func() {
		cancel(fmt.Errorf("no answer from %s within %v: %w", call.Link.server.Host, timeout, context.DeadlineExceeded))
	})
	defer timer.Stop()

	resp, err := call.Link.send(req.WithContext(ctx))
	if err == nil && kind != plainRequest && resp.StatusCode == http.StatusOK {
		call.Answered()
		body := &stream{body: resp.Body, caller: req.Context(), call: call, kind: kind, cancel: cancel}
		body.own(ctx, c)
		resp.Body = body
		return resp, nil
	}
	defer call.Release()
	defer cancel(nil)

	if err == nil {
		err = buffer(resp)
	}
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if remoteerr.Classify(err) == remoteerr.Unauthorized {
			c.cfg.Reread()
			call.Abandon()
			return resp, call.Explain(req.Context(), err, false)
		}
		return nil, call.Fail(req.Context(), err, sent.Load())
	}
	call.Answered()
	if req.Method != http.MethodGet && resp.StatusCode >= http.StatusInternalServerError {
		resp.Header.Del("Retry-After") // client-go would send the mutation again
	}
	return resp, nil
}

// buffer moves a response's body into memory.
func buffer(resp *http.Response) error {
	var body bytes.Buffer
	body.Grow(int(min(max(resp.ContentLength, 0), 1<<20)) + bytes.MinRead)
	_, err := body.ReadFrom(resp.Body)
	_ = resp.Body.Close()
	if err != nil {
		return fmt.Errorf("reading the response: %w", err)
	}
	data := body.Bytes()
	if resp.StatusCode >= http.StatusMultipleChoices && resp.Request != nil {
		// Some gateways echo the headers of a request that they refuse, and client-go quotes them.
		if _, credential, _ := strings.Cut(resp.Request.Header.Get("Authorization"), " "); credential != "" {
			data = bytes.ReplaceAll(data, []byte(credential), []byte("[redacted]"))
		}
	}
	resp.Body = io.NopCloser(bytes.NewReader(data))
	return turnedAway(resp, data)
}
