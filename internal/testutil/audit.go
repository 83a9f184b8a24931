package testutil

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"sync"
)

// Requests are logged on receipt, so one that a client has seen answered, or a
// watch that it has seen open, is always in the log.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete, Panic]
rules:
- level: None
  users: ["system:apiserver", "` + adminUser + `"]
- level: Metadata
`

// A Request is one authenticated or anonymous request to the API server. As a
// filter, its empty fields match anything.
type Request struct {
	User      string
	UserAgent string // as a filter, a prefix
	// Verb is Kubernetes' verb: get, list, watch, create and so on. A watch that
	// asks for the initial objects, as informers' first does, stands in for a list:
	// it has the verb "watch" and matches the filter "list" too. A follower's list
	// that matches nothing has the verb "mark".
	Verb      string
	Resource  string // such as "nodes" or "pods/portforward"; empty for /readyz
	Namespace string
	URI       string // path and query; as a filter, any part of them
}

func (r Request) matches(filter Request) bool {
	same := func(want, got string) bool { return want == "" || want == got }
	lists := r.Verb == "watch" && strings.Contains(r.URI, "sendInitialEvents=true")
	return same(filter.User, r.User) && same(filter.Resource, r.Resource) && same(filter.Namespace, r.Namespace) &&
		(same(filter.Verb, r.Verb) || (filter.Verb == "list" && lists)) &&
		strings.HasPrefix(r.UserAgent, filter.UserAgent) && strings.Contains(r.URI, filter.URI)
}

// Requests returns the matching requests since the server was created, oldest
// first. Those of the rig's administrator and those answered with 401 are left
// out. It panics if the server's audit log is unreadable, as it is after Close.
func (s *APIServer) Requests(filter Request) []Request {
	all, err := s.audit.read()
	if err != nil {
		panic(fmt.Sprintf("testutil: read kube-apiserver's audit log: %v", err))
	}
	var matching []Request
	for _, r := range all {
		if r.matches(filter) {
			matching = append(matching, r)
		}
	}
	return matching
}

// Count returns how many Requests match.
func (s *APIServer) Count(filter Request) int { return len(s.Requests(filter)) }

const markSelector = "metadata.name%3Detcdpool-mark"

// IsMark reports whether a request is a follower's list that matches nothing.
func IsMark(r *http.Request) bool { return strings.Contains(r.URL.RawQuery, markSelector) }

type auditLog struct {
	path string

	mu       sync.Mutex // held while reading, so that each line is parsed once
	offset   int64
	requests []Request
}

func (a *auditLog) read() ([]Request, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	file, err := os.Open(a.path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if _, err := file.Seek(a.offset, io.SeekStart); err != nil {
		return nil, err
	}
	for lines := bufio.NewReader(file); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return a.requests, nil // a partial line is read again next time
		}
		if err != nil {
			return nil, err
		}
		a.offset += int64(len(line))
		var event struct {
			Verb, RequestURI, UserAgent string
			User                        struct{ Username string }
			ObjectRef                   struct{ Resource, Subresource, Namespace string }
		}
		if json.Unmarshal(line, &event) != nil {
			continue // torn by Stop
		}
		if strings.Contains(event.RequestURI, markSelector) {
			event.Verb = "mark"
		}
		a.requests = append(a.requests, Request{
			User:      event.User.Username,
			UserAgent: event.UserAgent,
			Verb:      event.Verb,
			Resource:  path.Join(event.ObjectRef.Resource, event.ObjectRef.Subresource),
			Namespace: event.ObjectRef.Namespace,
			URI:       event.RequestURI,
		})
	}
}
