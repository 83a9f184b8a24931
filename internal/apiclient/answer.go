package apiclient

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file keeps from callers what does not come from the API server.

// answer is a response that may be passed on.
type answer struct {
	rules.Reply
	credence rules.Credence
}

// judge returns an error if a response is no answer.
func (a attempt) judge(ctx context.Context, method string, target *url.URL, resp *http.Response, streams bool) (got answer, err error) {
	if streams {
		got.Reply = apiconn.Describe(resp, nil)
		got.Kubernetes = got.Kubernetes || a.kind == watchRequest // Its events are decoded as they come.
	} else if got.Reply, err = a.buffer(resp); err != nil {
		return got, err
	}
	// Only a whole body in plain form can be told from an object.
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
	var body bytes.Buffer
	body.Grow(int(min(max(resp.ContentLength, 0), 1<<20)) + bytes.MinRead)
	_, err := body.ReadFrom(resp.Body)
	_ = resp.Body.Close()
	if err != nil {
		return rules.Reply{}, fmt.Errorf("reading the response: %w", err)
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		resp.Body = io.NopCloser(&body)
		return apiconn.Describe(resp, body.Bytes()), nil
	}
	refusal := kubehttp.Redact(resp.Request, body.Bytes())
	resp.Body = io.NopCloser(bytes.NewReader(refusal))
	reply := apiconn.Describe(resp, refusal)
	return reply, reply.Failure()
}

// isUnserved reports whether discovery agrees with a 404 that says that a path is not served.
// For a path of discovery itself, there is nothing more to ask.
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

// pass gives the caller a response, unless that is in doubt and a probe does not clear it.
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
