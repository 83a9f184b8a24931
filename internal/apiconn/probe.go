package apiconn

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// maxBody bounds what is read of an answer to the pool's own requests.
const maxBody = 2 << 20

// Probe reads the namespace kube-system. The answer comes from the API server's
// memory, so it costs etcd nothing and does not depend on etcd's quorum.
func (c *Conn) Probe(ctx context.Context) (state.Reply, error) {
	reply, body, err := c.get(ctx, "/api/v1/namespaces/kube-system?resourceVersion=0")
	if err != nil {
		return reply, err
	}
	// A namespace has the first of these fields, and a Status the second.
	var object struct {
		Metadata metav1.ObjectMeta    `json:"metadata"`
		Details  metav1.StatusDetails `json:"details"`
	}
	isObject := json.Unmarshal(body, &object) == nil
	if isObject && reply.Code == http.StatusOK {
		reply.Namespace, reply.Identity = true, object.Metadata.UID
	}
	reply.From = c.server.Host + c.server.Path
	reply.AboutNamespace = isObject && object.Details.Name == metav1.NamespaceSystem
	reply.Anonymous = bytes.Contains(body, []byte("system:anonymous"))
	return reply, nil
}

// LatestVersion returns the resourceVersion of the cluster's main store, or
// nothing if the server declines to tell.
func (c *Conn) LatestVersion(ctx context.Context) (string, error) {
	reply, body, err := c.get(ctx, "/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system")
	if err != nil {
		return "", err
	}
	var list struct {
		Metadata metav1.ListMeta `json:"metadata"`
	}
	_ = json.Unmarshal(body, &list) // A refusal has no resourceVersion.
	return list.Metadata.ResourceVersion, reply.Failure()
}

func (c *Conn) get(ctx context.Context, path string) (state.Reply, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, path, nil)
	if err != nil {
		return state.Reply{}, nil, err
	}
	req.Header.Set("Accept", "application/json")
	resp, err := c.Send(req)
	if err != nil {
		return state.Reply{}, nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxBody))
	return Describe(resp, body), body, err
}

// Describe says what a response and its body show.
func Describe(resp *http.Response, body []byte) state.Reply {
	var kind metav1.TypeMeta
	return state.Reply{
		Code:   resp.StatusCode,
		Status: strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode),
		Kubernetes: resp.Header.Get("Audit-Id") != "" ||
			strings.HasPrefix(resp.Header.Get("Content-Type"), "application/vnd.kubernetes") ||
			json.Unmarshal(body, &kind) == nil && kind.Kind == "Status",
	}
}
