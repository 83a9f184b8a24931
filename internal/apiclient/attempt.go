package apiclient

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var errReplaced = errors.New("the connection was replaced")

// attempt sends a request once, and reports the outcome to call, which is its loan of the connection.
type attempt struct {
	call    *cluster.Call
	kind    requestKind
	timeout timeLimit
	// maxResponse limits a response that is not a stream. quota, if it is set, limits a follower's list or watches.
	maxResponse Limit
	quota       *quota
	// moved, if it is set, records the time whenever some bytes of the response arrive.
	moved *task.Stamp
	// drains is set if a watch is to go on when its connection no longer serves.
	drains bool
	// holds is the cluster that a stream keeps from being evicted. It is nil for a follower's requests.
	holds *cluster.Cluster
}

// timeLimit is the time for an attempt, and the name of the option that sets it.
type timeLimit struct {
	limit  time.Duration
	option string
}

// passed returns the error for a request to host that has run out of time.
func (t timeLimit) passed(host string, responseBegan bool) error {
	what := "no answer from " + host
	if responseBegan {
		what = "the answer from " + host + " began, and was not complete"
	}
	return fmt.Errorf("%s within %v (Options.%s): %w", what, t.limit.Round(time.Millisecond), t.option, context.DeadlineExceeded)
}

// result has either a response or an error.
type result struct {
	response *http.Response
	err      error
	// unauthorized is the response of a 401, and is set along with err. admitAndSend then probes the connection, and
	// the probe's verdict decides whether the caller gets this response.
	unauthorized *http.Response
}

// send makes the attempt. Unless the response is a stream, send also reads the whole body, because client-go would log
// a failure to read the body, and lose the error's type.
func (a attempt) send(req *http.Request) result {
	caller, target := req.Context(), *req.URL
	ctx, cancel := context.WithCancelCause(caller)
	conn, timeout := a.call.Conn.API, a.timeout
	var responseBegan atomic.Bool
	timeOut := func() { cancel(timeout.passed(conn.Host(), responseBegan.Load())) }
	timer := a.call.Clock().AfterFunc(timeout.limit, timeOut)
	defer timer.Stop()
	req = req.WithContext(ctx)
	var seat apiconn.Seat
	if a.kind == watchRequest {
		// Over HTTP/1 a watch has its socket to itself, so no probe checks the server behind that socket, which could
		// lose its etcd unnoticed. Close the socket after the watch, so that no later request reuses it.
		req.Close = conn.HTTP1()
		// A gateway may hold back a healthy watch's headers until it has had some events. So the time limit covers
		// only getting a socket. From then on the watch is like an open one, and ends if a probe fails.
		seat.Taken = func() { timer.Stop() }
		// An idle HTTP/1 socket may have died unnoticed, and a caller's watch would then wait for ever. A follower has
		// limits of its own.
		seat.New = conn.HTTP1() && !a.drains
		defer context.AfterFunc(a.streamLife(), func() { cancel(errReplaced) })()
	}

	resp, sends, err := conn.Send(req, seat)
	streams := err == nil && a.kind != plainRequest && resp.StatusCode == http.StatusOK
	var got answer
	if err == nil {
		responseBegan.Store(true)
		if a.kind == watchRequest && !streams { // A refusal has a body, which may stall.
			defer a.call.Clock().AfterFunc(timeout.limit, timeOut).Stop()
		}
		got, err = a.judge(ctx, req.Method, &target, resp, streams)
	}
	if err != nil && ctx.Err() != nil && !errors.Is(err, remoteerr.ErrConnection) {
		// Report why the request was cancelled. If the caller's context has ended, use its plain error: a cause that
		// the caller has attached says nothing about this server.
		err = cmp.Or(caller.Err(), context.Cause(ctx))
	}

	var r result
	switch {
	case err == nil:
		r = a.pass(caller, resp, got)
	case remoteerr.Classify(err) == remoteerr.Unauthorized:
		// A 401 or a TLS alert shows that the server did not act on the last send. So the request counts as maybe sent
		// only if a transport wrapper had sent it before.
		a.call.Send(state.CredentialsRefused{Use: a.call.Use})
		a.call.Abandon()
		r = result{err: a.call.Explain(caller, err, sends > 1), unauthorized: resp}
	case remoteerr.Classify(err) == remoteerr.TooLarge: // The connection works, so do not count a failure against it.
		a.call.Abandon()
		r = result{err: a.call.Explain(caller, err, true)}
	default:
		r = result{err: a.call.Fail(caller, err, sends > 0)}
	}
	if streams && r.err == nil {
		a.releaseWhenEnded(ctx, cancel)
		resp.Body = a.quota.on(&streamBody{body: resp.Body, caller: caller, call: a.call, kind: a.kind, cancel: cancel})
		if events := eventsOf(resp); a.kind == watchRequest && events != nil {
			resp.Body = events
		}
		return r
	}
	if streams {
		_ = resp.Body.Close()
	}
	cancel(nil)
	a.call.Release()
	return r
}

// streamLife returns a context whose end also ends the stream. A caller's watch can be resumed, so it ends as soon as
// its connection no longer serves. Any other stream keeps a draining connection open.
func (a attempt) streamLife() context.Context {
	if a.kind == watchRequest && !a.drains {
		return a.call.Conn.Serving()
	}
	return a.call.Conn.Life()
}

// releaseWhenEnded keeps a stream's connection borrowed until ctx, which is the context of the stream's request, ends.
func (a attempt) releaseWhenEnded(ctx context.Context, cancel context.CancelCauseFunc) {
	release := func() {}
	if a.holds != nil {
		release = a.holds.Hold()
	}
	stop := context.AfterFunc(a.streamLife(), func() { cancel(nil) })
	context.AfterFunc(ctx, func() {
		stop()
		a.call.Release()
		release()
	})
}

// The rest of this file keeps callers from seeing responses that do not come from the API server.

// answer is a response that may be passed on.
type answer struct {
	rules.Reply
	credence rules.Credence
}

// judge decides how far a response can be trusted. It returns an error if the response is not the API server's answer.
func (a attempt) judge(ctx context.Context, method string, target *url.URL, resp *http.Response, streams bool) (got answer, err error) {
	if streams {
		got.Reply = apiconn.Describe(resp, nil)
		// A watch's body cannot be checked in advance, so assume that it is Kubernetes'. The events are decoded later,
		// as they arrive.
		got.Kubernetes = got.Kubernetes || a.kind == watchRequest
	} else if got.Reply, err = a.buffer(resp); err != nil {
		return got, err
	}
	// Only a complete, uncompressed body can be checked for being a Kubernetes object.
	whole := !streams && method != http.MethodHead && resp.Header.Get("Content-Encoding") == ""
	conn := a.call.Conn.API
	got.credence = got.Credence(conn.Audited(), !got.Audited && whole && servesObjects(target))
	if got.credence == rules.Spurious || got.credence == rules.IfNotServed && !isUnserved(ctx, conn, target.Path) {
		return got, got.Disbelieved()
	}
	return got, nil
}

// buffer moves a response's body into memory, and describes it. It returns an error
// if the response shows that the request did not get through to the API.
func (a attempt) buffer(resp *http.Response) (rules.Reply, error) {
	if a.moved != nil {
		resp.Body = stampedBody{ReadCloser: resp.Body, moved: a.moved}
	}
	own := quota{Limit: a.maxResponse, what: "the response"}
	body, err := io.ReadAll(own.on(a.quota.on(resp.Body)))
	_ = resp.Body.Close()
	if err != nil {
		return rules.Reply{}, fmt.Errorf("reading the response: %w", err)
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		resp.Body = io.NopCloser(bytes.NewBuffer(body))
		return apiconn.Describe(resp, body), nil
	}
	refusal := kubehttp.Redact(resp.Request, body)
	resp.Body = io.NopCloser(bytes.NewReader(refusal))
	reply := apiconn.Describe(resp, refusal)
	return reply, reply.Failure()
}

// isUnserved is called after a 404 that names no resource. It reports whether API discovery confirms that the server
// does not serve the path. If the path is itself a discovery path, there is nothing more to ask. The 404 is then
// believed, unless it is for /api/v1, which every API server serves.
func isUnserved(ctx context.Context, conn *apiconn.Conn, path string) bool {
	p := parsePath(path)
	if p.resource() == "" {
		return p.groupVersion != "/api/v1"
	}
	name := p.resource()
	if len(p.rest) > 2 {
		name += "/" + p.rest[2]
	}
	return conn.Lacks(ctx, p.groupVersion, name)
}

// pass gives the caller a response. If the response is doubtful, a probe must pass first, or the caller gets an error.
func (a attempt) pass(caller context.Context, resp *http.Response, got answer) result {
	switch {
	case got.credence != rules.Credible:
		a.call.Abandon()
		if a.call.Probe(caller) != rules.Passed {
			return result{err: a.call.Explain(caller, got.Disbelieved(), true)}
		}
	case got.Code >= http.StatusInternalServerError: // The server may have lost its etcd.
		a.call.Abandon()
		a.call.RequestProbe()
	default:
		a.call.Answered()
	}
	return result{response: resp}
}
