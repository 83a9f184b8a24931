package apiclient

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var errReplaced = errors.New("the connection was replaced")

// attempt sends a request once, and reports the outcome to its call.
type attempt struct {
	call    *cluster.Call
	kind    requestKind
	timeout time.Duration
	// moved, if it is set, is touched whenever some of the response has arrived.
	moved *task.Stamp
	// drains is set if a watch is to go on when its connection no longer serves.
	drains bool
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
	caller, target := req.Context(), *req.URL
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
		defer context.AfterFunc(a.streamLife(), func() { cancel(errReplaced) })()
	}

	resp, err := conn.Send(req)
	streams := err == nil && a.kind != plainRequest && resp.StatusCode == http.StatusOK
	var got answer
	if err == nil {
		got, err = a.judge(ctx, req.Method, &target, resp, streams)
	}
	if err != nil && ctx.Err() != nil && !errors.Is(err, remoteerr.ErrConnection) {
		err = context.Cause(ctx)
	}

	var r result
	switch {
	case err == nil:
		r = a.pass(caller, resp, got)
	case remoteerr.Classify(err) == remoteerr.Unauthorized: // by a 401, or by TLS
		a.call.Send(state.CredentialsRefused{Use: a.call.Use})
		a.call.Abandon()
		r = result{err: a.call.Explain(caller, err, false), unauthorized: resp}
	default:
		r = result{err: a.call.Fail(caller, err, maybeSent.Load())}
	}
	if streams && r.err == nil {
		a.releaseWhenEnded(ctx, cancel)
		resp.Body = &streamBody{body: resp.Body, caller: caller, call: a.call, kind: a.kind, cancel: cancel}
		return r
	}
	if streams {
		_ = resp.Body.Close()
	}
	cancel(nil)
	a.call.Release()
	return r
}

// streamLife returns a context with which a stream ends. A caller's watch can be resumed, so it
// ends as soon as its connection no longer serves. Any other stream keeps a draining connection open.
func (a attempt) streamLife() context.Context {
	if a.kind == watchRequest && !a.drains {
		return a.call.Conn.Serving()
	}
	return a.call.Conn.Life()
}

// releaseWhenEnded keeps the connection for a stream until ctx, its request's
// context, ends.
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
