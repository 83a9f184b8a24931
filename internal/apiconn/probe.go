package apiconn

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Probe checks that the same cluster still answers and accepts our credentials.
func (s *session) Probe(ctx context.Context) error {
	identity, err := s.identify(ctx)
	if err == nil && identity != "" && identity != s.identity {
		return errors.New("the cluster is not the one that the session was opened to, or that was not known")
	}
	return err
}

// identify returns the UID of the kube-system namespace, or nothing if the
// server declines to tell. The answer comes from the API server's memory, so it
// costs etcd nothing and does not depend on etcd's quorum.
func (s *session) identify(ctx context.Context) (types.UID, error) {
	var namespace struct {
		Metadata struct {
			UID types.UID `json:"uid"`
		} `json:"metadata"`
	}
	resp, body, err := s.get(ctx, "/api/v1/namespaces/kube-system?resourceVersion=0") //nolint:bodyclose // get does.
	switch {
	case err != nil:
		return "", err
	case resp.StatusCode == http.StatusOK && json.Unmarshal(body, &namespace) == nil:
		return namespace.Metadata.UID, nil
	case resp.StatusCode == http.StatusForbidden && strings.Contains(string(body), `system:anonymous`):
		// The server did not ask for a certificate from our issuer, or there is none.
		return "", unauthorized("the server took us for an anonymous user")
	case !fromAPIServer(resp, body), unknownPath(resp, body):
		return "", remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
			fmt.Errorf("%s answered %s, and not as a Kubernetes API server does: check the kubeconfig's server", s.server.Host+s.server.Path, status(resp)))
	}
	return "", nil
}

// unknownPath reports whether a refusal is about something other than the
// namespace that was asked for, as it is when the server's URL has a wrong path.
func unknownPath(resp *http.Response, body []byte) bool {
	var status metav1.Status
	refused := resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusForbidden
	return refused && (json.Unmarshal(body, &status) != nil || status.Details == nil || status.Details.Name != metav1.NamespaceSystem)
}

// revision returns the latest resourceVersion of the cluster's main store, or 0
// if the server declines to tell.
func (s *session) revision(ctx context.Context) (uint64, error) {
	var list struct {
		Metadata metav1.ListMeta `json:"metadata"`
	}
	_, body, err := s.get(ctx, "/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system") //nolint:bodyclose // get does.
	if err != nil {
		return 0, err
	}
	_ = json.Unmarshal(body, &list) // A refusal has no resourceVersion.
	return parseVersion(list.Metadata.ResourceVersion), nil
}

// parseVersion returns 0 for a resourceVersion that is not a number.
func parseVersion(version string) uint64 {
	n, _ := strconv.ParseUint(version, 10, 64)
	return n
}

func (s *session) get(ctx context.Context, path string) (*http.Response, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, path, nil)
	if err != nil {
		return nil, nil, err
	}
	req.Header.Set("Accept", "application/json")
	resp, err := s.send(req)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(resp.Body, 2<<20))
	if err == nil {
		err = turnedAway(resp, body)
	}
	return resp, body, err
}

// turnedAway returns an error for a response that shows that the request did
// not get through to the API. It quotes no body: a gateway may echo our token.
func turnedAway(resp *http.Response, body []byte) error {
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized:
		return unauthorized("the server answered 401 Unauthorized")
	case code >= http.StatusBadGateway && code <= http.StatusGatewayTimeout && !fromAPIServer(resp, body):
		return remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
			fmt.Errorf("a gateway in front of the API server answered %s", status(resp)))
	}
	return nil
}

func unauthorized(message string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Unauthorized, apierrors.NewUnauthorized(message))
}

func fromAPIServer(resp *http.Response, body []byte) bool {
	var kind metav1.TypeMeta
	return resp.Header.Get("Audit-Id") != "" ||
		strings.HasPrefix(resp.Header.Get("Content-Type"), "application/vnd.kubernetes") ||
		json.Unmarshal(body, &kind) == nil && kind.Kind == "Status"
}

func status(resp *http.Response) string {
	return strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode)
}
