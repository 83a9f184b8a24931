package apiclient

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file keeps client-go from retrying, and honours Retry-After in its place. client-go would wait up to ten times,
// each time for as long as the server asks, and would go on waiting after the cluster has ended.

// sendPatiently sends a request, and repeats it if the server answers with Retry-After. It keeps doing so until the
// request's deadline or, if there is no deadline, for one APITimeout.
func (c *Client) sendPatiently(req *http.Request, kind requestKind, wait rateLimit) (*http.Response, error) {
	ctx := req.Context()
	resp, err := c.admitAndSend(req, kind, wait)
	patienceEnds, hasDeadline := ctx.Deadline()
	if !hasDeadline {
		patienceEnds = time.Now().Add(c.options.APITimeout)
	}
	for n := 1; err == nil; n++ {
		seconds, asked := retryAfter(resp)
		if !asked {
			return resp, nil
		}
		asking := rules.RetryAfter{
			Number: n, Repeatable: req.Method == http.MethodGet, TooMany: resp.StatusCode == http.StatusTooManyRequests,
			Wait: time.Duration(seconds) * time.Second, Left: cluster.Allow(ctx, time.Until(patienceEnds)),
		}
		answer := stripRetryAfter(resp, req.Method, seconds)
		if !asking.Repeats() || !canRewind(req) {
			return answer, nil
		}
		task.Pause(ctx, asking.Wait, c.cluster.Context().Done())
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		again := rewound(req)
		if again == nil {
			return answer, nil
		}
		resp, err = c.admitAndSend(again, kind, wait)
		if _, shed := errors.AsType[*remoteerr.OverloadError](err); shed {
			return answer, nil
		}
	}
	return nil, err
}

// retryAfter returns the wait that client-go v0.36 would see in a response.
func retryAfter(resp *http.Response) (seconds int, asked bool) {
	if resp.StatusCode != http.StatusTooManyRequests && resp.StatusCode < http.StatusInternalServerError {
		return 0, false
	}
	seconds, err := strconv.Atoi(resp.Header.Get("Retry-After"))
	return min(seconds, 1<<30), err == nil
}

// stripRetryAfter keeps client-go from waiting, and moves the wait into a Status, where
// apierrors.SuggestsClientDelay finds it. The response's body is in memory.
func stripRetryAfter(resp *http.Response, method string, seconds int) *http.Response {
	resp.Header.Del("Retry-After")
	body, _ := io.ReadAll(resp.Body)
	if !apiconn.IsStatus(resp, body) {
		text := strings.TrimSpace(string(body[:min(len(body), 2048)]))
		status := apierrors.NewGenericServerResponse(resp.StatusCode, method, schema.GroupResource{}, "", text, seconds, true).Status()
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		body, _ = json.Marshal(status) // Encoding a Status cannot fail.
		resp.Header.Set("Content-Type", "application/json")
		resp.Header.Del("Content-Length")
	}
	resp.Body, resp.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return resp
}

// hideFromClientGoRetry disguises a connection error, so that client-go returns it to the caller at once. client-go
// v0.36 recognises a broken connection by an errno and by certain phrases (IsConnectionReset and IsProbableEOF in
// apimachinery's util/net). It then repeats a GET ten times, a second apart, and returns an empty watch in place of a
// watch's error. Neither behaviour can be switched off.
func hideFromClientGoRetry(err error) error {
	failure, ok := err.(*remoteerr.RemoteClusterConnectionError) //nolint:errorlint // The transport returns this error unwrapped.
	if !ok || failure.Err == nil {
		return err
	}
	reworded := *failure
	reworded.Err = rewordedCause{failure.Err}
	return &reworded
}

var rewording = strings.NewReplacer(
	"connection reset by peer", "connection reset by the peer",
	"use of closed network connection", "the network connection is closed",
	"http2: client connection lost", "http2: the connection was lost",
	"http2: server sent GOAWAY and closed the connection", "http2: the server sent GOAWAY and hung up",
)

// rewordedCause replaces the phrases that client-go looks for. It works on the text that printable.Cause returns,
// because that function's tidying could itself produce such a phrase.
type rewordedCause struct{ cause error }

func (e rewordedCause) Error() string { return rewording.Replace(printable.Cause(e.cause)) }
func (e rewordedCause) Unwrap() error { return e.cause }

// As reports ECONNRESET as ECONNABORTED when client-go looks for an errno. errors.Is still finds ECONNRESET.
func (e rewordedCause) As(target any) bool {
	errno, ok := target.(*syscall.Errno)
	if !ok || !errors.Is(e.cause, syscall.ECONNRESET) {
		return false
	}
	*errno = syscall.ECONNABORTED
	return true
}
