package rules

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides how many sockets one dial may try. An address is often a
// balancer before several servers, so one socket's failure says little.

// searchAttempts is how many sockets it takes to say that an address fails
// everywhere. A balancer that takes turns among three servers then tries each.
const searchAttempts = 3

// Search is a dial's plan. Its attempts may overlap, and the first that works wins.
type Search struct {
	Attempts int
	// Stagger is how long an attempt may take before the next begins beside it.
	Stagger time.Duration
	// Alive is set if the address is known to have answered. Otherwise silence
	// is not worth a second socket until some attempt has been answered.
	Alive bool
	// Fallback is set if the first attempt is a tunnel, and the second an address.
	Fallback bool
	// Addresses is set if each attempt is at another of one member's addresses.
	Addresses bool
}

// NextStep is what follows a failed attempt.
type NextStep int

const (
	// Stop ends the search: another attempt would fail alike.
	Stop NextStep = iota
	// NextAtOnce begins the next attempt.
	NextAtOnce
	// NextAfterStagger leaves it to the Stagger, which gives etcd time for an election,
	// and a gateway time to find another server.
	NextAfterStagger
)

// TunnelSearch is the plan for a tunnel, whose upgrade stalls if it reaches an
// API server that has lost its etcd.
func (t Timings) TunnelSearch() Search {
	return Search{Attempts: searchAttempts, Stagger: t.DialTimeout / (searchAttempts + 1), Alive: true}
}

// After says what follows the failure of an attempt, counted from 0.
func (s Search) After(attempt int, err error) NextStep {
	failure := Scope{}.Wrap(err)
	switch reason := failure.Reason; {
	case s.Fallback && failure.Target == remoteerr.Etcd && attempt == 0 && (reason == remoteerr.Refused || AboutCredentials(failure)):
		return Stop // The tunnel has reached the member's port.
	case s.Fallback, s.Addresses:
		return NextAtOnce
	case reason == remoteerr.StorageUnavailable:
		return NextAfterStagger
	case s.Alive && attempt > 0 && errors.As(err, new(badAnswer)):
		return NextAfterStagger
	case reason == remoteerr.Refused, reason == remoteerr.Unreachable, reason == remoteerr.Timeout:
		return NextAtOnce
	case reason == remoteerr.TunnelFailed && (apierrors.IsTimeout(err) || strings.Contains(err.Error(), "etcdserver:")):
		return NextAtOnce // This API server could not read the pod.
	default:
		return Stop
	}
}

// Failure returns the error for a search, from those of its attempts in order.
func (s Search) Failure(errs []error) error {
	if s.Fallback && len(errs) > 1 {
		failure, tunnel := Scope{}.Wrap(errs[1]), Scope{}.Wrap(errs[0])
		failure.Err = fmt.Errorf("by the fallback route: %w; by tunnel (%s): %s", failure.Err, tunnel.Reason, tunnel.Err.Error())
		return failure
	}
	// A server that has named its fault says more than one that hangs up.
	telling := []remoteerr.Reason{remoteerr.StorageUnavailable}
	if s.Addresses {
		// A refusal means that the member is down, so it counts only if every address refuses.
		telling = []remoteerr.Reason{remoteerr.Unauthorized, remoteerr.Untrusted, remoteerr.Timeout, remoteerr.Unreachable}
	}
	for _, reason := range telling {
		if i := slices.IndexFunc(errs, func(err error) bool { return remoteerr.Classify(err) == reason }); i >= 0 {
			return errs[i]
		}
	}
	return errs[0]
}
