package apiclient

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file honours Retry-After in client-go's place. client-go would wait up to
// ten times, for as long as it is asked to, and the cluster's end could not wake it.

// sendPatiently sends a request again when the server puts it off, until its deadline
// or, if it has none, for one APITimeout.
func (c *Client) sendPatiently(req *http.Request, kind requestKind) (*http.Response, error) {
	ctx := req.Context()
	resp, err := c.admitAndSend(req, kind)
	patienceEnds, hasDeadline := ctx.Deadline()
	if !hasDeadline {
		patienceEnds = time.Now().Add(c.APITimeout)
	}
	for n := 1; err == nil; n++ {
		seconds, asked := retryAfter(resp)
		if !asked {
			return resp, nil
		}
		putOff := rules.PutOff{
			Number: n, Repeatable: req.Method == http.MethodGet, TooMany: resp.StatusCode == http.StatusTooManyRequests,
			Wait: time.Duration(seconds) * time.Second, Left: cluster.Allow(ctx, time.Until(patienceEnds)),
		}
		answer := asLastWord(resp, req.Method, seconds)
		if !putOff.Repeats() || !canRewind(req) {
			return answer, nil
		}
		task.Pause(ctx, putOff.Wait, c.Context().Done())
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		again := rewound(req)
		if again == nil {
			return answer, nil
		}
		resp, err = c.admitAndSend(again, kind)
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

// asLastWord keeps client-go from waiting, and moves the wait into a Status, where
// apierrors.SuggestsClientDelay finds it. The response's body is in memory.
func asLastWord(resp *http.Response, method string, seconds int) *http.Response {
	resp.Header.Del("Retry-After")
	body, _ := io.ReadAll(resp.Body)
	if !apiconn.IsStatus(resp, body) {
		text := strings.TrimSpace(string(body[:min(len(body), 2048)]))
		status := apierrors.NewGenericServerResponse(resp.StatusCode, method, schema.GroupResource{}, "", text, seconds, true).Status()
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		body, _ = json.Marshal(status) // It has nothing that could fail.
		resp.Header.Set("Content-Type", "application/json")
		resp.Header.Del("Content-Length")
	}
	resp.Body, resp.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return resp
}
