package task

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"time"
)

// This file has the wrappers through which the pool calls the user's hooks, such as a custom dialer.

type panicError string

func (e panicError) Error() string { return string(e) }

// Panicked reports whether err has come from [Recover].
func Panicked(err error) bool {
	_, panicked := errors.AsType[panicError](err)
	return panicked
}

// Recover must be deferred. It turns a panic into an error that has the stack. A hook runs on the pool's goroutines,
// where the user cannot recover, and a hook that panics for one cluster must not end the process.
func Recover(hook string, err *error) {
	if value := recover(); value != nil {
		*err = panicError(fmt.Sprintf("%s panicked: %v\n%s", hook, value, debug.Stack()))
	}
}

// Guard calls a hook under [Recover].
func Guard[T any](hook string, call func() (T, error)) (_ T, err error) {
	defer Recover(hook, &err)
	return call()
}

// DialFunc opens a socket.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// DialWithin wraps dial so that it runs under [Recover], and its context has a deadline after limit. The deadline is in
// real time, because a limit on a [Clock] does not show in ctx.Deadline and dialers need to see one: a net.Dialer
// divides the time among a name's addresses, and a user's dialer may set the deadline on a socket.
func DialWithin(limit time.Duration, dial DialFunc) DialFunc {
	return func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		defer Recover("Dial", &err)
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return dial(ctx, network, address)
	}
}
