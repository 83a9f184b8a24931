package apiclient

import (
	"errors"
	"strings"
	"syscall"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// hideFromClientGoRetry keeps client-go from acting on a connection error.
// client-go v0.36 knows a broken connection by an errno and by certain phrases
// (IsConnectionReset and IsProbableEOF in apimachinery's util/net). It then
// repeats a GET ten times, a second apart, and passes a failed watch off as an
// empty one. It has no switch for either.
func hideFromClientGoRetry(err error) error {
	failure, ok := err.(*remoteerr.RemoteClusterConnectionError) //nolint:errorlint // The transport does not wrap them.
	if !ok || failure.Err == nil {
		return err
	}
	reworded := *failure
	reworded.Err = rewordedCause{failure.Err}
	return &reworded
}

var rewording = strings.NewReplacer(
	"connection reset by peer", "connection reset by the peer",
	"use of closed network connection", "the network connection is closed",
	"http2: client connection lost", "http2: the connection was lost",
	"http2: server sent GOAWAY and closed the connection", "http2: the server sent GOAWAY and hung up",
)

// rewordedCause rewords the text as it will be printed, since tidying can make a phrase.
type rewordedCause struct{ cause error }

func (e rewordedCause) Error() string { return rewording.Replace(printable.Cause(e.cause)) }
func (e rewordedCause) Unwrap() error { return e.cause }

// As answers client-go's search for an errno. errors.Is still finds ECONNRESET.
func (e rewordedCause) As(target any) bool {
	errno, ok := target.(*syscall.Errno)
	if !ok || !errors.Is(e.cause, syscall.ECONNRESET) {
		return false
	}
	*errno = syscall.ECONNABORTED
	return true
}
