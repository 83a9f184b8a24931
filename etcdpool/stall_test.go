package etcdpool_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"
)

// A stall stops one goroutine of the pool inside a hook, so that a test can make
// things happen in an order that is otherwise rare. It ignores that goroutine's
// context, like a result that is already on its way. It ends with the test.
type stall struct {
	t       *testing.T
	taken   atomic.Bool
	reached chan struct{}
	ended   context.Context
	release context.CancelFunc
}

func newStall(t *testing.T) *stall {
	s := &stall{t: t, reached: make(chan struct{})}
	s.ended, s.release = context.WithCancel(t.Context())
	return s
}

// enter blocks its first caller until release, and lets all others pass.
func (s *stall) enter() {
	taken := s.taken.Swap(true)
	if !taken {
		close(s.reached)
		<-s.ended.Done()
	}
}

// await returns once a goroutine has entered.
func (s *stall) await(what string) {
	s.t.Helper()
	select {
	case <-s.reached:
	case <-time.After(time.Minute):
		s.t.Fatalf("waited a minute for %s", what)
	}
}

// inBackground starts a call, and returns a function that waits for its error.
func inBackground(t *testing.T, call func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error {
		t.Helper()
		select {
		case err := <-done:
			return err
		case <-time.After(time.Minute):
			t.Fatal("the call has not returned after a minute")
			return nil
		}
	}
}
