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
	// Kubernetes is set if it has the headers or the body of an API server's.
	// Audited is set if it has an Audit-Id, which gateways do not make up.
	Kubernetes, Audited bool
	// Specific is set for a Status that names a resource, or is in protobuf. A gateway's own is neither.
	Specific bool

	// The rest is set only for the reply to a [Question].

	// From is the server's host and path.
	From string
	// Message is the server's own reason for an error: one short line, with our
	// credentials taken out.
	Message string
	// Expected is set for a 200 with the body that an API server would give.
	Expected bool
	// Identity is the namespace's UID.
	Identity types.UID
	// Anonymous is set if the body says that we are not authenticated.
	Anonymous bool
	// AboutPath is set if the body refuses a path that is not one of the API's.
	AboutPath bool
	// AboutNamespace is set if the body is a Status that names the namespace.
	AboutNamespace bool
	// FailedChecks are those that /readyz lists as failed.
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

// Credence is how far a reply to a caller's request can be taken for the API server's.
type Credence int

const (
	// Credible is passed on.
	Credible Credence = iota
	// Doubtful may be from a gateway that has lost the cluster or turns us away. It is
	// passed on only once a probe has passed.
	Doubtful
	// IfNotServed is a 404 that names no resource. An API server gives that only for one that it
	// does not serve, so it is Doubtful if discovery agrees, and otherwise Spurious.
	IfNotServed
	// Spurious is from something else, whatever a probe may say.
	Spurious
)

// Credence judges a reply that is no [Reply.Failure]. audited is set if the API server's
// answers on this connection have an Audit-Id, which some gateways drop. object is set if
// the request's path serves nothing but objects.
func (r Reply) Credence(audited, object bool) Credence {
	serverError := r.Code >= statusServerError
	switch {
	case r.Audited, r.Code == statusTooManyRequests:
		return Credible
	case object && !r.Kubernetes && (r.Code < statusRedirect || serverError):
		return Spurious
	case object && audited && r.Code == statusNotFound: // Callers take it for a delete that is done.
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

// denied reports whether the path may be closed to us, and another open.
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
