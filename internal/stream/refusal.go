package stream

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// maxText bounds the text that is taken from a peer into an error.
const maxText = 1024

// excerpt makes a peer's text into one line of bounded length.
func excerpt(text []byte) string {
	return printable.Compact(string(text[:min(len(text), maxText)]))
}

// refusal is an HTTP answer other than the upgrade that was asked for.
type refusal struct {
	code   int
	status *apierrors.StatusError
	// isStatus reports that the body was a Kubernetes Status. The API server
	// writes one; gateways, kubelets and container runtimes write plain text.
	isStatus bool
	// text is the body, unless that was a Status.
	text string
}

func newRefusal(resp *http.Response) *refusal {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxText)) // Part of a body is better than none.
	r := &refusal{code: resp.StatusCode}
	var status metav1.Status
	if json.Unmarshal(body, &status) == nil && status.Kind == "Status" {
		status.Message = printable.Compact(status.Message)
		r.status, r.isStatus = &apierrors.StatusError{ErrStatus: status}, true
		return r
	}

	message := fmt.Sprintf("the server answered %d %s", r.code, http.StatusText(r.code))
	r.text = excerpt(body)
	switch {
	case r.code == http.StatusSwitchingProtocols:
		message = "the server switched to a protocol that was not asked for"
	case r.redirect():
		message += ": tunnels follow no redirects, so give the API server's final address"
	case r.text != "":
		message += ": " + r.text
	}
	r.status = apierrors.NewGenericServerResponse(r.code, "", schema.GroupResource{}, "", "", 0, false)
	r.status.ErrStatus.Message = message
	return r
}

// errWrongProtocol is the refusal of a server that has agreed to something else than was asked for.
func errWrongProtocol() error {
	return newRefusal(&http.Response{StatusCode: http.StatusSwitchingProtocols, Body: http.NoBody})
}

func (r *refusal) Error() string { return r.status.Error() }
func (r *refusal) Unwrap() error { return r.status }

func (r *refusal) redirect() bool { return r.code/100 == 3 }

// noUpstream reports whether a gateway says that it cannot reach the API server.
func (r *refusal) noUpstream() bool {
	return !r.isStatus && r.code >= http.StatusBadGateway && r.code <= http.StatusGatewayTimeout
}

// aboutThePod reports whether the text comes from a kubelet that cannot find the pod or a running container, or that
// passes on an error of the container runtime.
func (r *refusal) aboutThePod() bool {
	return slices.ContainsFunc([]string{"pod does not exist", "pod not found", "container not found", "rpc error:"}, func(words string) bool {
		return strings.HasPrefix(r.text, words)
	})
}

func (r *refusal) reason() remoteerr.Reason {
	switch {
	case r.code == http.StatusUnauthorized:
		return remoteerr.Unauthorized
	case r.noUpstream(), r.redirect():
		return remoteerr.Unreachable
	default:
		return remoteerr.TunnelFailed
	}
}

// isDeclined reports whether the other protocol could succeed where err failed.
func isDeclined(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	switch {
	case !ok, r.redirect(), r.aboutThePod(), r.code == http.StatusUnauthorized, r.code == http.StatusTooManyRequests:
		return false
	case !r.isStatus:
		// The answer is not a Status, so it is not the API server's own. Either the container runtime wants the other
		// protocol, or a gateway cannot carry this protocol. Gateways may report that with any status code.
		return true
	}
	switch r.code {
	case http.StatusForbidden: // Each protocol needs a different RBAC verb, so the other may be allowed.
		return true
	case http.StatusBadRequest:
		// The API server says "Upgrade request required" if a gateway dropped
		// the header. Its other complaints are about the pod.
		return strings.Contains(strings.ToLower(r.Error()), "upgrade")
	case http.StatusInternalServerError:
		// The API server's words for a kubelet that ignored the upgrade.
		return strings.Contains(r.Error(), "invalid upgrade response")
	case http.StatusSwitchingProtocols, http.StatusOK, http.StatusMethodNotAllowed,
		http.StatusUpgradeRequired, http.StatusNotImplemented, http.StatusBadGateway:
		return true
	default:
		return false
	}
}

// bothDeclined joins the refusals of both protocols. The more informative refusal goes first, so that errors.As finds
// it and it decides the reason.
func bothDeclined(first, second error) error {
	if weight(second) > weight(first) {
		first, second = second, first
	}
	return fmt.Errorf("%w; %w", first, second)
}

// weight ranks a refusal by how much it tells the user, beyond the fact that the protocol was turned down.
func weight(declined error) int {
	switch r, _ := errors.AsType[*refusal](declined); {
	case r.code == http.StatusForbidden && r.isStatus: // The API server's RBAC has denied the request.
		return 3
	case r.code == http.StatusForbidden, r.isStatus: // The fault is not an unreachable API server.
		return 2
	case r.noUpstream():
		return 1
	default:
		return 0
	}
}

// isRejected reports whether err is an answer which shows that no runtime has acted on the request. A gateway's 5xx
// does not show that, because the gateway may have lost the real answer.
func isRejected(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && (r.redirect() || r.code/100 == 4 || r.aboutThePod())
}

// isServerFailure reports whether err is a 5xx answer. Such a failure may be temporary.
func isServerFailure(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.code/100 == 5
}
