package apiclient

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
)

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

// streamBody is the body of a response that has no time limit. A watch can be
// resumed, so it ends cleanly whatever has happened. A log reports a break.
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
