package apiconn

import (
	"errors"
	"strings"
	"syscall"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// final keeps client-go from acting on a connection error. It knows a broken
// connection by an errno and by certain phrases, and then repeats a GET ten
// times, a second apart, and passes a failed watch off as an empty one.
func final(err error) error {
	failure, ok := err.(*remoteerr.RemoteClusterConnectionError) //nolint:errorlint // The transport does not wrap them.
	if !ok || failure.Err == nil {
		return err
	}
	reworded := *failure
	reworded.Err = finalCause{failure.Err}
	return &reworded
}

var rewording = strings.NewReplacer(
	"connection reset by peer", "connection reset by the peer",
	"use of closed network connection", "the network connection is closed",
	"http2: client connection lost", "http2: the connection was lost",
	"http2: server sent GOAWAY and closed the connection", "http2: the server sent GOAWAY and hung up",
)

type finalCause struct{ cause error }

func (e finalCause) Error() string { return rewording.Replace(e.cause.Error()) }
func (e finalCause) Unwrap() error { return e.cause }

// As answers client-go's search for an errno. errors.Is still finds ECONNRESET.
func (e finalCause) As(target any) bool {
	errno, ok := target.(*syscall.Errno)
	if ok = ok && errors.Is(e.cause, syscall.ECONNRESET); ok {
		*errno = syscall.ECONNABORTED
	}
	return ok
}
