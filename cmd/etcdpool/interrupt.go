package main

import (
	"bytes"
	"context"
	"io"
	"time"
)

// pipeGrace is how long a read or a write may go on after an interrupt.
const pipeGrace = time.Second

// untilInterrupted gives up on a read or a write, which takes no context and on
// a pipe may never end. Its goroutine may then last until the command exits.
func untilInterrupted[T int | []byte](ctx context.Context, call func() (T, error)) (nothing T, _ error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
	}
	select {
	case r := <-done:
		return r.value, r.err
	case <-time.After(pipeGrace):
		return nothing, ctx.Err()
	}
}

// interruptible is an output whose reader cannot hold up an interrupt.
type interruptible struct {
	ctx  context.Context
	next io.Writer
}

func (w interruptible) Write(data []byte) (int, error) {
	data = bytes.Clone(data) // The write may outlast this call.
	return untilInterrupted(w.ctx, func() (int, error) { return w.next.Write(data) })
}
