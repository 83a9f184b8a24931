package kubeconfig

import (
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// ErrExpired matches the error of a load that failed because a certificate has
// expired. Its reason is CredentialsInvalid.
var ErrExpired = errors.New("expired")

var (
	errNoKey = errors.New("the Secret has no such key")
	errEmpty = errors.New("the value is empty")
)

func (l *load) fail(reason remoteerr.Reason, cause error) error {
	err := remoteerr.New(l.target, reason, cause)
	if l.Cluster.Name != "" {
		err.Name = l.Cluster.String()
	}
	return err
}

func (l *load) invalid(item Item, cause error) error {
	return l.fail(remoteerr.CredentialsInvalid, fmt.Errorf("%s: %w", item, cause))
}

// hookFailed reports the failure of a Source or a Signer, which may have chosen
// its own Reason and RetryAfter.
func (l *load) hookFailed(cause error, absent bool) error {
	hidden := &hookError{text: cause.Error(), cause: cause, absent: absent}
	err, _ := remoteerr.Find(l.fail(remoteerr.CredentialsMissing, hidden))
	if chosen, ok := remoteerr.Find(cause); ok {
		err.Reason = chosen.Reason
		if chosen.RetryAfter > 0 {
			err.RetryAfter = chosen.RetryAfter
		}
		if chosen.Err != nil {
			hidden.text = strings.Replace(hidden.text, chosen.Error(), chosen.Err.Error(), 1)
		}
	}
	return err
}

// hookError lets errors.Is and errors.As reach a cause, except for its API
// status: a reconciler would take the management cluster's NotFound for the
// remote cluster's. That is why it has no Unwrap.
type hookError struct {
	text   string
	cause  error
	absent bool
}

func (e *hookError) Error() string { return e.text }

func (e *hookError) Is(target error) bool {
	if target == ErrNotFound {
		return e.absent
	}
	return errors.Is(e.cause, target)
}

func (e *hookError) As(target any) bool {
	switch target.(type) {
	case *apierrors.APIStatus, **apierrors.StatusError:
		return false
	default:
		return errors.As(e.cause, target)
	}
}
