package rules

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The HTTP status codes that matter here.
const (
	statusOK              = 200
	statusRedirect        = 300
	statusBadRequest      = 400
	statusUnauthorized    = 401
	statusForbidden       = 403
	statusNotFound        = 404
	statusTooManyRequests = 429
	statusServerError     = 500
	statusBadGateway      = 502
	statusGatewayTimeout  = 504
)

// Reply is what an HTTP response shows. The zero Reply stands for a request that
// got none.
type Reply struct {
	Code int
	// Status is the code and its standard text, as in "404 Not Found".
	Status string
	// Kubernetes is set if the response has the headers or the body that an API server would send. Audited is set if
	// the response has an Audit-Id header, which gateways do not make up.
	Kubernetes, Audited bool
	// Specific is set if the body is a Kubernetes Status that names a resource or is in protobuf. Gateways make up
	// neither kind, so such a reply is from an API server. Specific is not worked out if Audited is set, which already
	// shows that.
	Specific bool

	// The rest is set only for the reply to a [Question].

	// From is the server's host and path.
	From string
	// Message is the server's own reason for an error: one short line, with our
	// credentials taken out.
	Message string
	// Expected is set for a 200 with the body that an API server would give.
	Expected bool
	// Identity is the UID of the namespace kube-system.
	Identity types.UID
	// Anonymous is set if the body says that we are not authenticated.
	Anonymous bool
	// AboutPath is set if the body refuses a path that is not one of the API's.
	AboutPath bool
	// AboutNamespace is set if the body is a Status that names the namespace kube-system.
	AboutNamespace bool
	// FailedChecks are the checks that /readyz lists as failed.
	FailedChecks []string
}

// Failure returns an error if a request did not get through to the API, and nil
// if the reply is an answer to pass on.
func (r Reply) Failure() error {
	switch {
	case r.Code == statusUnauthorized:
		return unauthorized("the server answered 401 Unauthorized")
	case r.Code >= statusBadGateway && r.Code <= statusGatewayTimeout && !r.Kubernetes:
		return unreachable("a gateway in front of the API server answered %s", r.Status)
	default:
		return nil
	}
}

// Credence is how far a reply to a caller's request can be trusted to have come from the API server.
type Credence int

const (
	// Credible means that the reply is passed on to the caller.
	Credible Credence = iota
	// Doubtful means that the reply may be from a gateway that has lost the cluster or turns us away. The reply is
	// passed on only once a probe has passed.
	Doubtful
	// IfNotServed is a 404 that names no resource. An API server sends such a 404 only for a resource that it does not
	// serve. The reply is Doubtful if discovery confirms that the resource is not served, and otherwise Spurious.
	IfNotServed
	// Spurious means that the reply is not from the API server, whatever a probe may say.
	Spurious
)

// Credence judges a reply for which [Reply.Failure] is nil. audited is set if the API server's answers on this
// connection have an Audit-Id, which some gateways drop. object is set if a successful reply at the request's path is
// always a Kubernetes object.
func (r Reply) Credence(audited, object bool) Credence {
	serverError := r.Code >= statusServerError
	switch {
	case r.Audited, r.Code == statusTooManyRequests:
		return Credible
	case object && !r.Kubernetes && (r.Code < statusRedirect || serverError):
		return Spurious
	case object && audited && r.Code == statusNotFound:
		// This API server's answers have an Audit-Id, and this 404 has none. If it were passed on, the caller would
		// conclude that the object has been deleted.
		return Spurious
	case object && !r.Specific && r.Code == statusNotFound:
		return IfNotServed
	case r.Kubernetes && !audited && !serverError && (r.Specific || r.Code != statusForbidden && r.Code != statusNotFound):
		return Credible
	default:
		return Doubtful
	}
}

// Disbelieved returns the error for a reply that is not passed on.
func (r Reply) Disbelieved() error {
	return unreachable("something in front of the API server answered %s, and not as the API server does", r.Status)
}

// denied reports whether the reply is a 4xx that may apply only to this path, so that another path is worth trying.
func (r Reply) denied() bool {
	return r.Code >= statusBadRequest && r.Code < statusServerError && r.Code != statusUnauthorized && r.Code != statusTooManyRequests
}

// quote returns the status and the server's own reason.
func (r Reply) quote() string {
	if r.Message == "" {
		return r.Status
	}
	return r.Status + ": " + r.Message
}

func unauthorized(message string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Unauthorized, apierrors.NewUnauthorized(message))
}

func unreachable(format string, args ...any) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable, badAnswer(fmt.Sprintf(format, args...)))
}

// badAnswer is the cause of a failure in which something did answer.
type badAnswer string

func (b badAnswer) Error() string { return string(b) }
