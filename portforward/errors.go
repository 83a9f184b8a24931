package portforward

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// ErrRefused matches, in [errors.Is], an error from a tunnel that works and
// whose far end reports that nothing listens on the pod's port.
var ErrRefused = errors.New("nothing listens on the pod's port")

// maxText bounds the text that is taken from a peer into an error. It is also
// as much as gorilla/websocket keeps of a refusal.
const maxText = 1024

// farEndError is what the container runtime sent on the error channel.
type farEndError string

func newFarEndError(text []byte) farEndError { return farEndError(excerpt(text)) }

func (e farEndError) Error() string { return string(e) }

func (e farEndError) Is(target error) bool {
	text := strings.ToLower(string(e))
	return target == ErrRefused &&
		(strings.Contains(text, "connection refused") || strings.Contains(text, "actively refused")) // The second is Windows.
}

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
}

func newRefusal(resp *http.Response) *refusal {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxText)) // Part of a body is better than none.
	r := &refusal{code: resp.StatusCode}
	var status metav1.Status
	if json.Unmarshal(body, &status) == nil && status.Kind == "Status" {
		r.status, r.isStatus = &apierrors.StatusError{ErrStatus: status}, true
		return r
	}

	message := fmt.Sprintf("the server answered %d %s", r.code, http.StatusText(r.code))
	switch text := excerpt(body); {
	case r.code == http.StatusSwitchingProtocols:
		message = "the server switched to a protocol that was not asked for"
	case r.redirect():
		message += ": tunnels follow no redirects, so give the API server's final address"
	case text != "":
		message += ": " + text
	}
	r.status = apierrors.NewGenericServerResponse(r.code, "", schema.GroupResource{}, "", "", 0, false)
	r.status.ErrStatus.Message = message
	return r
}

func (r *refusal) Error() string { return r.status.Error() }
func (r *refusal) Unwrap() error { return r.status }

func (r *refusal) redirect() bool { return r.code/100 == 3 }

func (r *refusal) reason() remoteerr.Reason {
	fromGateway := !r.isStatus && r.code >= http.StatusBadGateway && r.code <= http.StatusGatewayTimeout
	switch {
	case r.code == http.StatusUnauthorized:
		return remoteerr.Unauthorized
	case fromGateway, r.redirect():
		return remoteerr.Unreachable
	default:
		return remoteerr.TunnelFailed
	}
}

// declined reports whether the other protocol could succeed where err failed.
func declined(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	if !ok {
		return false
	}
	switch r.code {
	case http.StatusForbidden:
		// RBAC, or a runtime's WebSocket server that lacks the subprotocol.
		return true
	case http.StatusBadRequest:
		// Plain text is from a runtime that wants the other upgrade. The API
		// server says "Upgrade request required" if a gateway dropped the
		// header; its other complaints are about the pod.
		return !r.isStatus || strings.Contains(strings.ToLower(r.Error()), "upgrade")
	case http.StatusInternalServerError:
		// The API server's words for a kubelet that ignored the upgrade.
		return strings.Contains(r.Error(), "invalid upgrade response")
	case http.StatusSwitchingProtocols, http.StatusOK, http.StatusMethodNotAllowed,
		http.StatusUpgradeRequired, http.StatusNotImplemented:
		return true
	default:
		return false
	}
}

// bothDeclined reports both answers. RBAC's goes first, where errors.As finds
// it, since it is the one to act on.
func bothDeclined(first, second error) error {
	if r, ok := errors.AsType[*refusal](second); ok && r.isStatus && r.code == http.StatusForbidden {
		first, second = second, first
	}
	return fmt.Errorf("%w; %w", first, second)
}

// dialError gives a failed dial its reason.
func dialError(ctx context.Context, to podAddr, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	if classified, ok := remoteerr.Find(err); ok {
		return classified // The config's Dial or wrapper has chosen the reason.
	}
	return connectionError(to, err)
}

func connectionError(to podAddr, cause error) error {
	reason := remoteerr.Classify(cause)
	if r, ok := errors.AsType[*refusal](cause); ok {
		reason = r.reason()
	} else if _, ok := errors.AsType[farEndError](cause); ok {
		reason = remoteerr.TunnelFailed
	}
	return remoteerr.New(remoteerr.APIServer, reason, fmt.Errorf("port-forward to %s: %w", to, cause))
}

// redact takes the request's credential out of the body of its response.
func redact(resp *http.Response) {
	body, _ := io.ReadAll(resp.Body) // It is in memory.
	if len(body) == maxText {
		body = kubehttp.RedactTruncated(resp.Request, body)
	} else {
		body = kubehttp.Redact(resp.Request, body)
	}
	resp.Body = io.NopCloser(bytes.NewReader(body))
}
