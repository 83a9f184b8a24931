package keeper

import (
	"context"
	"errors"
	"sync"
	"time"
)

var errReplaced = errors.New("the connection was replaced")

// Held is a link with its borrowers. A retired link takes no new borrower and
// closes when the last one has left.
type Held[L Link] struct {
	Link   L
	opened time.Time

	alive   context.Context // its end closes the link
	close   context.CancelCauseFunc
	serving context.Context // ends on retirement, and with alive
	stop    context.CancelCauseFunc

	mu        sync.Mutex
	borrowers int
}

func newHeld[L Link](ctx context.Context) *Held[L] {
	h := &Held[L]{}
	h.alive, h.close = context.WithCancelCause(ctx)
	h.serving, h.stop = context.WithCancelCause(h.alive)
	return h
}

// Serving returns a context that ends when the link is retired or broken.
// Streams that can resume elsewhere should then end.
func (h *Held[L]) Serving() context.Context { return h.serving }

func (h *Held[L]) borrow() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.serving.Err() != nil {
		return false
	}
	h.borrowers++
	return true
}

func (h *Held[L]) giveBack() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.borrowers--
	h.closeIfDrained()
}

func (h *Held[L]) retire() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stop(errReplaced)
	h.closeIfDrained()
}

func (h *Held[L]) closeIfDrained() {
	if h.borrowers == 0 && h.serving.Err() != nil {
		h.close(errReplaced)
	}
}
