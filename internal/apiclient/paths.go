package apiclient

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
)

// apiPath is a path of the Kubernetes API, or the zero value for any other, such as /version:
//
//	/api/VERSION/[namespaces/NAMESPACE/]RESOURCE/NAME/SUBRESOURCE/...
//	/apis/GROUP/VERSION/[namespaces/NAMESPACE/]RESOURCE/NAME/SUBRESOURCE/...
type apiPath struct {
	// groupVersion is the path up to and including VERSION, or the whole path if it is shorter.
	groupVersion string
	namespace    string
	// rest has the parts from RESOURCE on.
	rest []string
}

func parsePath(path string) apiPath {
	parts := strings.Split(strings.Trim(path, "/"), "/")
	var prefix int
	switch parts[0] {
	case "api":
		prefix = min(2, len(parts))
	case "apis":
		prefix = min(3, len(parts))
	default:
		return apiPath{}
	}
	p := apiPath{groupVersion: "/" + strings.Join(parts[:prefix], "/"), rest: parts[prefix:]}
	// namespaces/NAME/status and namespaces/NAME/finalize are subresources of the Namespace object itself, and not
	// resources inside that namespace.
	if len(p.rest) > 2 && p.rest[0] == "namespaces" && p.rest[2] != "status" && p.rest[2] != "finalize" {
		p.namespace, p.rest = p.rest[1], p.rest[2:]
	}
	return p
}

// resource returns RESOURCE, or "" if the path has no such part.
func (p apiPath) resource() string {
	if len(p.rest) == 0 {
		return ""
	}
	return p.rest[0]
}

// servesObjects reports whether a successful response from a URL is always one object with a kind.
func servesObjects(target *url.URL) bool {
	p := parsePath(target.Path)
	if p.groupVersion == "" || p.resource() == "watch" || strings.Contains(target.RawQuery, "watch=") {
		return false
	}
	// Other subresources, such as log, proxy and the subresources of aggregated APIs, may return text or bytes.
	return len(p.rest) <= 2 || slices.Contains(objectSubresources, p.rest[2])
}

var objectSubresources = []string{"approval", "binding", "ephemeralcontainers", "eviction", "finalize", "resize", "scale", "status", "token"}

type requestKind int

const (
	plainRequest requestKind = iota
	watchRequest
	logRequest
)

func kindOf(req *http.Request) requestKind {
	if req.Method != http.MethodGet {
		return plainRequest
	}
	if strings.Contains(req.URL.RawQuery, "watch=") {
		if watch := req.URL.Query().Get("watch"); watch == "true" || watch == "1" {
			return watchRequest
		}
	}
	// /api/v1/namespaces/NAMESPACE/pods/NAME/log
	if path := req.URL.Path; strings.HasSuffix(path, "/log") && strings.HasPrefix(path, "/api/") && strings.Count(path, "/") == 7 {
		return logRequest
	}
	return plainRequest
}

// streamBody is the body of a watch or of a pod's log, which has no time limit. If the connection fails, a watch ends
// with a plain io.EOF, since the caller can resume it. A log that is cut off ends with an error.
type streamBody struct {
	body   io.ReadCloser
	caller context.Context
	call   *cluster.Call
	kind   requestKind
	cancel context.CancelCauseFunc
}

func (s *streamBody) Read(p []byte) (int, error) {
	n, err := s.body.Read(p)
	switch {
	case err == nil, errors.Is(err, io.EOF):
		return n, err
	case s.kind == watchRequest:
		return n, io.EOF
	default:
		return n, s.call.Explain(s.caller, err, true)
	}
}

func (s *streamBody) Close() error {
	s.cancel(nil)
	return s.body.Close()
}
