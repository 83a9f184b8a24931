package apiconn

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file makes the pool's own requests, and puts responses into the machine's terms.

const (
	// maxBody bounds what is read of an answer.
	maxBody = 2 << 20
	// maxMessage bounds what is quoted of it.
	maxMessage = 300
)

var paths = map[state.Question]string{
	state.Stored:     "/api/v1/namespaces/kube-system",
	state.Remembered: "/api/v1/namespaces/kube-system?resourceVersion=0",
	state.Readiness:  "/readyz",
	state.Version:    "/version",
}

// failedCheck matches a line of /readyz such as "[-]etcd failed: reason withheld".
var failedCheck = regexp.MustCompile(`(?m)^\[-\](\S+) failed`)

// ask returns the zero Reply with an error.
func (c *Conn) ask(ctx context.Context, q state.Question) (state.Reply, error) {
	var used *socket
	resp, body, err := c.get(onAnySocket(ctx, &used), paths[q], runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil {
		return state.Reply{}, err
	}
	reply := Describe(resp, body)
	// These are the fields of a namespace, a version, a Status and a gateway's error.
	var object struct {
		Metadata   metav1.ObjectMeta    `json:"metadata"`
		GitVersion string               `json:"gitVersion"`
		Message    string               `json:"message"`
		Error      string               `json:"error"`
		Details    metav1.StatusDetails `json:"details"`
	}
	isObject := json.Unmarshal(body, &object) == nil
	reply.From = c.server.Host + c.server.Path
	if reply.Code == http.StatusOK {
		switch q {
		case state.Readiness:
			reply.Expected = reply.Audited
		case state.Version:
			reply.Expected = object.GitVersion != ""
		default:
			reply.Expected, reply.Identity = isObject, object.Metadata.UID
			c.sawIdentity(used, reply.Identity)
		}
		return reply, nil
	}

	// A gateway may echo our credentials. In JSON they may be escaped, so of that
	// only the decoded message is quoted.
	message := body
	if json.Valid(body) {
		message = []byte(cmp.Or(object.Message, object.Error))
	}
	message = kubehttp.Redact(resp.Request, message)
	reply.Message = printable.Compact(string(message[:min(len(message), maxMessage)]))
	reply.AboutNamespace = isObject && object.Details.Name == metav1.NamespaceSystem
	reply.Anonymous = reply.Code == http.StatusForbidden &&
		(bytes.Contains(body, []byte("system:anonymous")) || bytes.Contains(body, []byte("system:unauthenticated")))
	for _, match := range failedCheck.FindAllSubmatch(body, -1) {
		reply.FailedChecks = append(reply.FailedChecks, string(match[1]))
	}
	return reply, nil
}

// LatestVersion returns the resourceVersion of the cluster's main store, or
// nothing if the server declines to tell.
func (c *Conn) LatestVersion(ctx context.Context) (string, error) {
	resp, body, err := c.get(ctx, "/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system", runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil {
		return "", err
	}
	var list struct {
		Metadata metav1.ListMeta `json:"metadata"`
	}
	_ = json.Unmarshal(body, &list) // A refusal has no resourceVersion.
	return list.Metadata.ResourceVersion, Describe(resp, body).Failure()
}

// Ping makes a small request, and reports whether it has had any response.
func (c *Conn) Ping(ctx context.Context) bool {
	_, err := c.ask(ctx, state.Version)
	return err == nil
}

// get returns a response whose body has been read and closed.
func (c *Conn) get(ctx context.Context, path, accept string) (*http.Response, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, path, nil)
	if err != nil {
		return nil, nil, err
	}
	req.Header.Set("Accept", accept)
	resp, err := c.Send(req)
	if err != nil {
		return nil, nil, err
	}
	body, err := readBody(resp)
	return resp, body, err
}

func readBody(resp *http.Response) ([]byte, error) {
	defer func() { _ = resp.Body.Close() }()
	return io.ReadAll(io.LimitReader(resp.Body, maxBody))
}

// Describe says what a response and its body show.
func Describe(resp *http.Response, body []byte) state.Reply {
	audited := resp.Header.Get("Audit-Id") != ""
	return state.Reply{
		Code:       resp.StatusCode,
		Status:     strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode),
		Audited:    audited,
		Kubernetes: audited || IsStatus(resp, body),
	}
}

// IsStatus reports whether the body of a failure is in Kubernetes' own form.
func IsStatus(resp *http.Response, body []byte) bool {
	var kind metav1.TypeMeta
	return strings.HasPrefix(resp.Header.Get("Content-Type"), "application/vnd.kubernetes") ||
		json.Unmarshal(body, &kind) == nil && kind.Kind == "Status"
}
