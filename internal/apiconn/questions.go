package apiconn

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file makes the pool's own requests, such as the questions of greetings and probes, and describes responses in
// the terms of package rules.

const (
	// maxBody bounds what is read of an answer.
	maxBody = 2 << 20
	// maxMessage bounds how much of an answer is quoted in an error.
	maxMessage = 300
)

var paths = map[rules.Question]string{
	rules.ReadFromEtcd:  "/api/v1/namespaces/kube-system",
	rules.ReadFromCache: "/api/v1/namespaces/kube-system?resourceVersion=0",
	rules.Readiness:     "/readyz",
	rules.Version:       "/version",
}

// failedCheck matches a line of /readyz such as "[-]etcd failed: reason withheld".
var failedCheck = regexp.MustCompile(`(?m)^\[-\](\S+) failed`)

// ask sends one question and describes the response. If it returns an error, the Reply is zero.
func (c *Conn) ask(ctx context.Context, q rules.Question) (rules.Reply, error) {
	record := &sending{own: true}
	resp, body, err := c.get(ctx, record, paths[q], runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil {
		return rules.Reply{}, err
	}
	reply := Describe(resp, body)
	// One struct decodes every body that may come: a Namespace, the answer of /version, a Status or a gateway's error.
	var object struct {
		Metadata   metav1.ObjectMeta    `json:"metadata"`
		GitVersion string               `json:"gitVersion"`
		Message    string               `json:"message"`
		Error      string               `json:"error"`
		Details    metav1.StatusDetails `json:"details"`
	}
	_ = json.Unmarshal(body, &object) // Any other body leaves the fields empty.
	reply.From = c.server.Host + c.server.Path
	if reply.Code == http.StatusOK {
		switch q {
		case rules.Readiness:
			reply.Expected = reply.Audited
		case rules.Version:
			reply.Expected = object.GitVersion != ""
		default:
			reply.Expected, reply.Identity = object.Metadata.UID != "", object.Metadata.UID
			c.sawIdentity(record.socket.Load(), reply.Identity)
		}
		if reply.Expected {
			c.audited.Store(reply.Audited)
		}
		return reply, nil
	}

	// A gateway may echo our credentials, so they are redacted from the message. JSON may escape some of their
	// characters, and Redact would then miss them. So from a JSON body only the decoded message is quoted.
	message := body
	if json.Valid(body) {
		message = []byte(cmp.Or(object.Message, object.Error))
	}
	message = kubehttp.Redact(resp.Request, message)
	reply.Message = printable.Compact(string(message[:min(len(message), maxMessage)]))
	reply.AboutNamespace = object.Details.Name == metav1.NamespaceSystem
	reply.AboutPath = strings.Contains(object.Message, " path ")
	reply.Anonymous = reply.Code == http.StatusForbidden &&
		(bytes.Contains(body, []byte("system:anonymous")) || bytes.Contains(body, []byte("system:unauthenticated")))
	for _, match := range failedCheck.FindAllSubmatch(body, -1) {
		reply.FailedChecks = append(reply.FailedChecks, string(match[1]))
	}
	return reply, nil
}

// get returns a response whose body has been read and closed.
func (c *Conn) get(ctx context.Context, record *sending, path, accept string) (*http.Response, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, path, nil)
	if err != nil {
		return nil, nil, err
	}
	req.Header.Set("Accept", accept)
	resp, err := c.sendRecorded(req, record)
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

// Lacks reports whether API discovery shows that a resource is not served. groupVersion is the URL path of the group
// and version. A 404 counts as "not served", except for the core group, which always exists.
func (c *Conn) Lacks(ctx context.Context, groupVersion, resource string) bool {
	resp, body, err := c.get(ctx, &sending{}, (&url.URL{Path: groupVersion}).String(), runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil || resp.StatusCode == http.StatusNotFound {
		return err == nil && groupVersion != "/api/v1"
	}
	var served metav1.APIResourceList
	return json.Unmarshal(body, &served) == nil && served.GroupVersion != "" &&
		!slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == resource })
}

// Audited reports whether the latest good reply to a question on c had an Audit-Id header. An API server sets that
// header, but some gateways drop it.
func (c *Conn) Audited() bool { return c.audited.Load() }

// Describe says what a response and its body show.
func Describe(resp *http.Response, body []byte) rules.Reply {
	audited := resp.Header.Get("Audit-Id") != ""
	hasForm := IsStatus
	if resp.StatusCode < http.StatusMultipleChoices {
		hasForm = isObject
	}
	return rules.Reply{
		Code:       resp.StatusCode,
		Status:     strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode),
		Audited:    audited,
		Kubernetes: audited || hasForm(resp, body),
		Specific:   !audited && resp.StatusCode >= http.StatusBadRequest && (isBinary(resp) || namesResource(body)),
	}
}

// IsStatus reports whether the body of a failure is in Kubernetes' own form.
func IsStatus(resp *http.Response, body []byte) bool {
	return isBinary(resp) || kindOf(body) == "Status"
}

// isObject reports whether the body of a success is in Kubernetes' own form.
func isObject(resp *http.Response, body []byte) bool {
	return isBinary(resp) || strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeYAML) || kindOf(body) != ""
}

func isBinary(resp *http.Response) bool {
	contentType := resp.Header.Get("Content-Type")
	return strings.HasPrefix(contentType, "application/vnd.kubernetes") || strings.HasPrefix(contentType, runtime.ContentTypeCBOR)
}

func namesResource(body []byte) bool {
	var status metav1.Status
	return json.Unmarshal(body, &status) == nil && status.Details != nil && status.Details.Kind != ""
}

// kindOf returns the kind in a JSON object, or "" if the body is not such an object.
func kindOf(body []byte) string {
	var object metav1.TypeMeta
	_ = json.Unmarshal(body, &object)
	return object.Kind
}

// Examine asks the server the question first, and then any others that [rules.Evidence.Wanted] names, until the
// evidence is complete or ctx ends. A reply that takes longer than slow counts as overdue, which may call for more
// questions.
func (c *Conn) Examine(ctx context.Context, first rules.Question, slow time.Duration) *rules.Evidence {
	type answer struct {
		question rules.Question
		reply    rules.Reply
		err      error
	}
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	timer := time.NewTimer(slow)
	defer timer.Stop()

	e := &rules.Evidence{First: first, Replies: map[rules.Question]rules.Reply{}}
	asked, answers := map[rules.Question]bool{}, make(chan answer, len(paths))
	for overdue := false; e.Err == nil && len(e.Wanted(overdue)) > 0; {
		for _, q := range e.Wanted(overdue) {
			if !asked[q] {
				asked[q] = true
				asking.Go(func() {
					reply, err := c.ask(ctx, q)
					answers <- answer{q, reply, err}
				})
			}
		}
		select {
		case <-timer.C:
			overdue = true
		case a := <-answers:
			if a.err != nil && a.question == e.Decisive() {
				e.Err = a.err
			} else {
				e.Replies[a.question] = a.reply
			}
		}
	}
	return e
}

var errNoSharedSocket = errors.New("the list would not share the socket of the greeting")

// ListPods lists a route's pods from the API server's cache. It runs during [Conn.Greet] and on the same socket, so
// that the list comes from the server that the greeting checks.
func (c *Conn) ListPods(ctx context.Context, route state.PodRoute) (*corev1.PodList, error) {
	select {
	case <-c.secured:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !c.OneSocket() {
		return nil, errNoSharedSocket
	}
	target := url.URL{
		Path:     "/api/v1/namespaces/" + route.Namespace + "/pods",
		RawQuery: url.Values{"labelSelector": {route.Selector}, "resourceVersion": {"0"}}.Encode(),
	}
	resp, body, err := c.get(ctx, &sending{}, target.String(), runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK || !Describe(resp, body).Kubernetes {
		return nil, errors.New(resp.Status)
	}
	list := &corev1.PodList{}
	return list, runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body, list)
}
