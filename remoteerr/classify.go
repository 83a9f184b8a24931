package remoteerr

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"strings"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// Classify returns the reason for a failure to connect. If cause holds a connection error,
// that error's Reason is returned. Otherwise Classify picks the reason that fits the
// network, TLS or authentication error. A cause that it does not know is [Unreachable].
//
// Classify does not decide whether an error is a failure to connect. Use
// [Find] for that.
func Classify(cause error) Reason {
	if found, ok := Find(cause); ok {
		return found.Reason
	}
	switch {
	case has[*tls.CertificateVerificationError](cause), has[x509.UnknownAuthorityError](cause),
		has[x509.HostnameError](cause), has[x509.CertificateInvalidError](cause):
		return Untrusted
	case apierrors.IsUnauthorized(cause), certificateRejected(cause):
		return Unauthorized
	case has[*net.DNSError](cause):
		return Unreachable
	case errors.Is(cause, syscall.ECONNREFUSED):
		return Refused
	case timedOut(cause):
		return Timeout
	default:
		return Unreachable
	}
}

func has[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func timedOut(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

// certificateRejected recognises the TLS alerts with which a server turns down a client certificate. It matches the
// alert's text, because crypto/tls does not export the type of a received alert.
func certificateRejected(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	switch {
	case !ok || op.Err == nil:
		return false
	case op.Op != "remote error":
		return certificateRejected(op.Err) // A proxy's OpError may wrap the alert.
	default:
		alert := op.Err.Error()
		return strings.Contains(alert, "certificate") || strings.Contains(alert, "access denied")
	}
}
