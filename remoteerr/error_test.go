package remoteerr_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestMessageNamesClusterTargetReasonAndCause(t *testing.T) {
	for want, err := range map[string]*remoteerr.RemoteClusterConnectionError{
		"cannot reach the API server (Closed)": {Target: remoteerr.APIServer, Reason: remoteerr.Closed},
		"cluster a/b: cannot reach etcd (Unreachable): EOF": {
			Name: "a/b", Target: remoteerr.Etcd, Reason: remoteerr.Unreachable, Err: io.EOF,
		},
		"cannot reach etcd on cp-1 (Timeout, request may have been sent)": {
			Target: remoteerr.Etcd, Node: "cp-1", Reason: remoteerr.Timeout, MaybeSent: true,
		},
		"cannot reach the API server, on the way to etcd on cp-1 (Refused, breaker open)": {
			Target: remoteerr.APIServer, Node: "cp-1", Reason: remoteerr.Refused, BreakerOpen: true,
		},
	} {
		if got := err.Error(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestAnyCauseMakesOneShortLine(t *testing.T) {
	for name, tc := range map[string]struct{ cause, want string }{
		"control characters": {"valid for a\x1b[2J,\tnot b", "valid for a?[2J, not b"},
		"joined errors":      {"sealed\nnot found\n", "sealed; not found"},
		"at the limit":       {strings.Repeat("a", 4096), strings.Repeat("a", 4096)},
		"long, and cut within characters": {
			"<" + strings.Repeat("é", 1<<20) + ">",
			"<" + strings.Repeat("é", 1023) + "? [...] ?" + strings.Repeat("é", 1023) + ">",
		},
	} {
		err := remoteerr.New(remoteerr.Etcd, remoteerr.Unreachable, errors.New(tc.cause))
		if got, want := err.Error(), "cannot reach etcd (Unreachable): "+tc.want; got != want {
			t.Errorf("%s: got %d bytes, %.100q; want %d, %.100q", name, len(got), got, len(want), want)
		}
	}
}

func TestNewMatchesTheSentinelAndItsCause(t *testing.T) {
	err := remoteerr.New(remoteerr.Etcd, remoteerr.Unreachable, io.EOF)
	for target, want := range map[error]bool{remoteerr.ErrConnection: true, io.EOF: true, context.Canceled: false} {
		if got := errors.Is(err, target); got != want {
			t.Errorf("errors.Is(err, %v) = %t, want %t", target, got, want)
		}
	}
	if err.RetryAfter <= 0 {
		t.Errorf("RetryAfter = %v, want it positive", err.RetryAfter)
	}
}

func TestFindReturnsTheFirstAtAnyDepth(t *testing.T) {
	later := remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, nil)
	first := remoteerr.New(remoteerr.APIServer, remoteerr.Refused, later)
	aggregate := func(errs ...error) error { return utilerrors.NewAggregate(errs) }
	wrap := func(err error) error { return fmt.Errorf("reconciling: %w", err) }

	for _, tc := range []struct {
		name string
		err  error
		want *remoteerr.RemoteClusterConnectionError
	}{
		{"nil", nil, nil},
		{"another error", wrap(io.EOF), nil},
		{"the sentinel alone", remoteerr.ErrConnection, nil},
		{"aggregate of others", aggregate(io.EOF, errors.Join(io.EOF)), nil},
		{"bare", first, first},
		{"wrapped", wrap(wrap(first)), first},
		{"joined", errors.Join(io.EOF, first, later), first},
		{"aggregated", aggregate(io.EOF, first, later), first},
		{"nested", wrap(aggregate(aggregate(io.EOF), errors.Join(wrap(aggregate(wrap(first)))), later)), first},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if got, ok := remoteerr.Find(tc.err); got != tc.want || ok != (tc.want != nil) {
				t.Errorf("Find = %v, %t; want %v", got, ok, tc.want)
			}
		})
	}
}

func TestAnOverloadIsNoConnectionError(t *testing.T) {
	err := fmt.Errorf("listing: %w", &remoteerr.OverloadError{Name: "default/prod", Err: context.DeadlineExceeded})
	if _, found := remoteerr.Find(err); found || errors.Is(err, remoteerr.ErrConnection) || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v matches the wrong errors", err)
	}
	if want := "listing: cluster default/prod: too many API calls, so this one was not sent: context deadline exceeded"; err.Error() != want {
		t.Errorf("got %q, want %q", err, want)
	}
}
