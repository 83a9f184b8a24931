package apiclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var errReplaced = errors.New("the connection was replaced")

// attempt sends a request once, and reports the outcome to its call.
type attempt struct {
	call    *cluster.Call
	kind    requestKind
	timeout time.Duration
	flow    *flow // may be nil
	// holds is kept from eviction by a stream. It is nil for the pool's own.
	holds *cluster.Cluster
}

// result has either a response or an error.
type result struct {
	response *http.Response
	err      error
	// unauthorized is set beside err for a 401, which may yet prove to be an answer.
	unauthorized *http.Response
}

// send reads the response's body, unless it is a stream: client-go would log a
// failure to read it, and lose its type.
func (a attempt) send(req *http.Request) result {
	caller := req.Context()
	var maybeSent atomic.Bool
	ctx, cancel := context.WithCancelCause(httptrace.WithClientTrace(caller, &httptrace.ClientTrace{
		GetConn: func(string) { maybeSent.Store(false) },
		GotConn: func(httptrace.GotConnInfo) { maybeSent.Store(true) },
	}))
	conn, timeout := a.call.Conn.API, a.timeout
	timer := time.AfterFunc(timeout, func() {
		cancel(fmt.Errorf("no answer from %s within %v: %w", conn.Host(), timeout.Round(time.Millisecond), context.DeadlineExceeded))
	})
	defer timer.Stop()
	req = req.WithContext(ctx)
	if a.kind == watchRequest {
		// The next watch then takes a socket that probes have used. This one's
		// server may lose its etcd unseen.
		req.Close = conn.HTTP1()
		// A gateway may hold the headers until the first event. If probes pass
		// through the same socket, they tell whether it is alive.
		if conn.OneSocket() {
			timer.Stop()
		}
		defer context.AfterFunc(a.call.Conn.Serving(), func() { cancel(errReplaced) })()
	}

	resp, err := conn.Send(req)
	if err == nil {
		resp.Body = a.flow.measure(resp.Body)
	}
	if err == nil && a.kind != plainRequest && resp.StatusCode == http.StatusOK {
		a.call.Answered()
		a.releaseWhenEnded(ctx, cancel)
		resp.Body = &stream{body: resp.Body, caller: caller, call: a.call, kind: a.kind, cancel: cancel}
		return result{response: resp}
	}
	defer a.call.Release()
	defer cancel(nil)

	var reply state.Reply
	if err == nil {
		reply, err = buffer(resp)
	}
	if err != nil && ctx.Err() != nil && !errors.Is(err, remoteerr.ErrConnection) {
		err = context.Cause(ctx)
	}
	switch {
	case err == nil:
		if reply.Doubtful() {
			a.call.Abandon()
			a.call.RequestProbe()
		} else {
			a.call.Answered()
		}
		return result{response: resp}
	case remoteerr.Classify(err) == remoteerr.Unauthorized: // by a 401, or by TLS
		a.call.Send(state.CredentialsRefused{Use: a.call.Use})
		a.call.Abandon()
		return result{err: a.call.Explain(caller, err, false), unauthorized: resp}
	default:
		return result{err: a.call.Fail(caller, err, maybeSent.Load())}
	}
}

// releaseWhenEnded keeps the connection for a stream until ctx, its request's
// context, ends. A watch can be resumed, so it ends as soon as its connection
// no longer serves. A log keeps a draining connection open.
func (a attempt) releaseWhenEnded(ctx context.Context, cancel context.CancelCauseFunc) {
	release, until := func() {}, a.call.Conn.Life()
	if a.holds != nil {
		release = a.holds.Hold()
	}
	if a.kind == watchRequest {
		until = a.call.Conn.Serving()
	}
	stop := context.AfterFunc(until, func() { cancel(nil) })
	context.AfterFunc(ctx, func() {
		stop()
		a.call.Release()
		release()
	})
}

// buffer moves a response's body into memory, and describes it unless it is a
// success. It returns an error if the response shows that the request did not
// get through to the API.
func buffer(resp *http.Response) (state.Reply, error) {
	var body bytes.Buffer
	body.Grow(int(min(max(resp.ContentLength, 0), 1<<20)) + bytes.MinRead)
	_, err := body.ReadFrom(resp.Body)
	_ = resp.Body.Close()
	if err != nil {
		return state.Reply{}, fmt.Errorf("reading the response: %w", err)
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		resp.Body = io.NopCloser(&body)
		return state.Reply{}, nil
	}
	refusal := kubehttp.Redact(resp.Request, body.Bytes())
	resp.Body = io.NopCloser(bytes.NewReader(refusal))
	reply := apiconn.Describe(resp, refusal)
	return reply, reply.Failure()
}
