package state

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The HTTP status codes that matter here.
const (
	statusUnauthorized   = 401
	statusForbidden      = 403
	statusNotFound       = 404
	statusBadGateway     = 502
	statusGatewayTimeout = 504
)

// Reply is what an HTTP response shows. It quotes no body, because a gateway
// may echo our token.
type Reply struct {
	Code int
	// Status is the code and its standard text, as in "404 Not Found".
	Status string
	// Kubernetes is set if it has the headers or the body of an API server's.
	Kubernetes bool

	// The rest is set only for the call that proves and probes a connection,
	// which reads the namespace kube-system.

	// From is the server's host and path.
	From string
	// Namespace is set if the body is an object, and Identity is its UID.
	Namespace bool
	Identity  types.UID
	// Anonymous is set if the body speaks of the user system:anonymous.
	Anonymous bool
	// AboutNamespace is set if the body is a Status that names the namespace.
	AboutNamespace bool
}

// Failure returns an error if the request did not get through to the API, and
// nil if the reply is an answer to pass on.
func (r Reply) Failure() error {
	switch {
	case r.Code == statusUnauthorized:
		return unauthorized("the server answered 401 Unauthorized")
	case r.Code >= statusBadGateway && r.Code <= statusGatewayTimeout && !r.Kubernetes:
		return remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
			fmt.Errorf("a gateway in front of the API server answered %s", r.Status))
	default:
		return nil
	}
}

// ProofFailure is Failure for the call that proves and probes a connection. A
// user who may not read the namespace passes, with no identity.
func (r Reply) ProofFailure() error {
	// With a wrong path in the server's URL, it refuses something else.
	wrongPath := (r.Code == statusNotFound || r.Code == statusForbidden) && !r.AboutNamespace
	switch failure := r.Failure(); {
	case failure != nil, r.Namespace:
		return failure
	case r.Code == statusForbidden && r.Anonymous:
		// The server did not ask for a certificate from our issuer, or there is none.
		return unauthorized("the server took us for an anonymous user")
	case !r.Kubernetes, wrongPath:
		return remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable,
			fmt.Errorf("%s answered %s, and not as a Kubernetes API server does: check the kubeconfig's server", r.From, r.Status))
	default:
		return nil
	}
}

func unauthorized(message string) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.Unauthorized, apierrors.NewUnauthorized(message))
}
