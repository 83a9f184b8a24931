package keeper

import (
	"context"
	"errors"
	"time"
)

// Held returns the link that serves now, or nil. It does not block.
func (k *Keeper[C, L]) Held() *Held[L] {
	if h := k.held.Load(); h != nil && h.serving.Err() == nil && k.withdrawn.Load() == nil && k.breaker.RetryAt().IsZero() {
		return h
	}
	return nil
}

// Refusal returns why a caller should not wait for a link, or nil if there is
// one or a dial is worth waiting for.
func (k *Keeper[C, L]) Refusal() *Error {
	if k.ctx.Err() != nil {
		return k.cfg.Ended(k.ctx)
	}
	if cause := k.withdrawn.Load(); cause != nil {
		return k.cfg.Blame(cause)
	}
	if refusal := k.breaker.Err(); refusal != nil {
		return refusal
	}
	if k.Held() == nil {
		return k.gate()
	}
	return nil
}

func (k *Keeper[C, L]) gate() *Error {
	if k.cfg.Gate != nil {
		if shut := k.cfg.Gate(); shut != nil {
			return k.cfg.Blame(shut)
		}
	}
	return nil
}

// Demand asks for a link without waiting for it.
func (k *Keeper[C, L]) Demand() { k.loop.Within(0) }

// Patience bounds a wait for a link: a read of the credentials, a dial and a
// re-read, with room to spare so that their own errors come first.
func (s Settings) Patience() time.Duration { return 2*s.DialTimeout + 2*rereadWait }

// Ready returns the serving link. If there is none it waits for the keeper's
// dial, unless the breaker is open.
func (k *Keeper[C, L]) Ready(ctx context.Context) (*Held[L], error) {
	if h := k.Held(); h != nil {
		return h, nil
	}
	if refusal := k.Refusal(); refusal != nil {
		return nil, refusal
	}
	var h *Held[L]
	err := k.cfg.Await(ctx, k.ctx, k.cfg.Patience(), "a connection", k.Changed, func() (bool, error) {
		if h = k.Held(); h != nil {
			return true, nil
		}
		if refusal := k.Refusal(); refusal != nil {
			refusal.BreakerOpen = false // this caller shared the attempt
			return false, refusal
		}
		k.Demand()
		return false, nil
	})
	return h, err
}

// Call is one use of a link. Report its outcome once, with Answered, Fail or
// Abandon, and Release it when the link is no longer needed.
type Call[C Credentials, L Link] struct {
	*Held[L]
	keeper *Keeper[C, L]
	began  time.Time
	count  func(error)
	slow   *time.Timer
}

// Begin waits for a link as Ready does, and borrows it.
func (k *Keeper[C, L]) Begin(ctx context.Context) (*Call[C, L], error) {
	for {
		h, err := k.Ready(ctx)
		if err != nil {
			return nil, err
		}
		// This fails only if h has stopped serving, and then Ready finds
		// another link, waits or refuses.
		if call, err := k.BeginOn(h); err == nil {
			return call, nil
		}
	}
}

// BeginOn borrows this link and no other.
func (k *Keeper[C, L]) BeginOn(h *Held[L]) (*Call[C, L], error) {
	count, err := k.breaker.Allow()
	if err != nil {
		return nil, err
	}
	if !h.borrow() {
		count(errReplaced)
		return nil, k.cfg.Blame(context.Cause(h.serving))
	}
	// A slow call sets off a probe. That finds a dead link long before the
	// call times out, and clears a live one of blame.
	slow := time.AfterFunc(k.cfg.ProbeTimeout/5, func() { k.Suspect() })
	return &Call[C, L]{Held: h, keeper: k, began: time.Now(), count: count, slow: slow}, nil
}

// Answered reports that the server answered, whatever it said.
func (c *Call[C, L]) Answered() {
	c.slow.Stop()
	c.count(nil)
	c.keeper.lastSuccess.Touch()
	if meter := c.keeper.cfg.Meter; meter != nil {
		meter.Answered(time.Since(c.began))
	}
}

// Abandon reports an outcome that says nothing about the server.
func (c *Call[C, L]) Abandon() {
	c.slow.Stop()
	c.count(context.Canceled)
}

// Fail reports that no answer came, and returns the error for the caller, whose
// context is ctx.
func (c *Call[C, L]) Fail(ctx context.Context, cause error, sent bool) error {
	err := c.Explain(ctx, cause, sent)
	k := c.keeper
	switch {
	case errors.Is(ctx.Err(), context.Canceled), c.serving.Err() != nil:
		// A broken link fails all its calls at once; the redial decides.
		c.Abandon()
	case expired(ctx), k.lastSuccess.Time().After(c.began):
		c.Abandon()
		k.Suspect()
	default:
		c.slow.Stop()
		c.count(err)
		k.Suspect()
	}
	return err
}

// Explain returns the error that Fail would, and counts nothing against the
// breaker.
func (c *Call[C, L]) Explain(ctx context.Context, cause error, sent bool) error {
	k := c.keeper
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case k.ctx.Err() != nil:
		cause = k.cfg.Ended(k.ctx)
	case expired(ctx):
		cause = k.cfg.GaveUp(ctx, "an answer")
	case c.alive.Err() != nil && !errors.Is(context.Cause(c.alive), errReplaced):
		cause = context.Cause(c.alive)
	}
	failure := k.cfg.Blame(cause)
	failure.MaybeSent, failure.BreakerOpen = sent, false
	if k.cfg.Meter != nil {
		k.cfg.Meter.Failed(failure)
	}
	return failure
}

// Release gives the link back.
func (c *Call[C, L]) Release() { c.giveBack() }
