package keeper

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Subject is what a failure is about.
type Subject struct {
	Cluster string
	Target  remoteerr.Target
	Node    string
}

// Blame returns cause as a new connection error about the subject. A cause that
// is a connection error already keeps its target, reason and flags.
func (s Subject) Blame(cause error) *Error {
	var blamed Error
	if found, ok := remoteerr.Find(cause); ok {
		blamed = *found
	} else {
		blamed = *remoteerr.New(s.Target, remoteerr.Classify(cause), cause)
	}
	blamed.Name, blamed.Node = s.Cluster, s.Node
	if blamed.Target == "" {
		blamed.Target = s.Target
	}
	if blamed.RetryAfter <= 0 {
		blamed.RetryAfter = time.Second
	}
	return &blamed
}

// Errorf returns a connection error about the subject.
func (s Subject) Errorf(reason remoteerr.Reason, format string, args ...any) *Error {
	return s.Blame(remoteerr.New(s.Target, reason, fmt.Errorf(format, args...)))
}

// Ended returns the error for a part of the pool whose context has ended.
func (s Subject) Ended(life context.Context) *Error {
	ended := s.Blame(context.Cause(life))
	ended.Target = s.Target
	return ended
}

// GaveUp returns the error for a caller whose context ended during a wait.
// Cancellation is passed through. A deadline means that the cluster did not
// answer in time, so the error says what was awaited; it still matches
// context.DeadlineExceeded.
func (s Subject) GaveUp(ctx context.Context, awaited string) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return s.Errorf(remoteerr.Timeout, "the caller's deadline passed while waiting for %s: %w", awaited, context.DeadlineExceeded)
}

// Await blocks until try reports true or an error. It tries again whenever the
// channel that changed returned is closed, and gives up with ctx, with life, or
// after limit.
func (s Subject) Await(ctx, life context.Context, limit time.Duration, awaited string, changed func() <-chan struct{}, try func() (bool, error)) error {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		next := changed()
		if life.Err() != nil {
			return s.Ended(life)
		}
		if ok, err := try(); ok || err != nil {
			return err
		}
		select {
		case <-next:
		case <-life.Done():
		case <-ctx.Done():
			return s.GaveUp(ctx, awaited)
		case <-timer.C:
			return s.Errorf(remoteerr.Timeout, "waited %v for %s", limit, awaited)
		}
	}
}

// aboutCredentials reports whether other credentials might have worked.
func aboutCredentials(err *Error) bool {
	return err.Reason == remoteerr.Unauthorized || err.Reason == remoteerr.Untrusted
}

// expired reports whether ctx has ended. A server that was told the deadline
// can report it before the context's timer has fired.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}
