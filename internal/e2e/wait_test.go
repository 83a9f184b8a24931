//go:build e2e

package e2e

import (
	"context"
	"testing"
	"time"
)

const (
	pollInterval = 250 * time.Millisecond
	// patience bounds the waits for which the pool promises no time.
	patience = time.Minute
)

// eventually repeats check until it succeeds, and returns how long that took.
// It ends the test if the limit passes first.
func eventually(t *testing.T, limit time.Duration, what string, check func(context.Context) error) time.Duration {
	t.Helper()
	began := time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	var cause error
	for {
		err := check(ctx)
		if err == nil {
			return since(began)
		}
		// A check that the limit cut short says less than the one before it.
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		select {
		case <-ctx.Done():
			t.Fatalf("waited %v until %s: %v", limit, what, cause)
		case <-time.After(pollInterval):
		}
	}
}

// bounded returns a context for calls that must end within patience.
func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// since is time.Since, rounded for the log.
func since(began time.Time) time.Duration {
	return time.Since(began).Round(time.Millisecond)
}

func must(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
