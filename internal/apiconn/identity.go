package apiconn

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file keeps callers' requests off sockets that lead to another cluster.

var errAnotherCluster = errors.New("a new socket leads to another cluster")

// checkPutOff is a 429 or a 5xx for a check. The caller's request is not sent,
// and gets that response for its own.
type checkPutOff struct{ response *http.Response }

func (checkPutOff) Error() string { return "the server has put off the check of a new socket" }

// sawIdentity takes in what the reply to a question has shown. on is nil if a
// wrapper has made up the reply.
func (s *sockets) sawIdentity(on *socket, identity types.UID) {
	if on == nil || identity == "" {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.identity == "" {
		s.identity = identity
		for _, socket := range s.ready {
			socket.checked = false
		}
	}
	on.checked = identity == s.identity
}

// check reads the cluster's identity on a new socket, before req is sent there.
// It borrows req's credentials, since the wrappers that add them are the user's
// and may not be entered twice. A server that refuses the read cannot be told
// apart, and passes.
func (s *sockets) check(fresh *socket, req *http.Request) error {
	path, _ := url.Parse(paths[rules.Remembered]) // It is a constant.
	read := req.Clone(req.Context())
	read.Method, read.URL, read.Close = http.MethodGet, s.locate(*path), false
	read.Body, read.GetBody, read.ContentLength = nil, nil, 0
	read.Header.Set("Accept", "application/json")
	read.Header.Del("Accept-Encoding")
	resp, err := s.send(fresh, read) //nolint:bodyclose // readBody does.
	if err != nil {
		return err
	}
	body, err := readBody(resp)
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError {
		resp.Body = io.NopCloser(bytes.NewReader(body))
		return checkPutOff{resp}
	}

	var namespace metav1.PartialObjectMetadata
	_ = json.Unmarshal(body, &namespace) // A refusal has no UID.
	s.mu.Lock()
	defer s.mu.Unlock()
	if namespace.UID != "" && s.identity != "" && namespace.UID != s.identity {
		s.end() // The dial that follows finds out which it is.
		return errAnotherCluster
	}
	return nil
}
