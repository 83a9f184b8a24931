package keeper

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// attempt is the outcome of one dial.
type attempt[C Credentials, L Link] struct {
	credentials C
	held        *Held[L]
	err         *Error
}

func (a attempt[C, L]) discard() {
	if a.held != nil {
		a.held.close(errReplaced)
	}
}

// race dials with both sets of credentials at once, so that neither's silence
// delays the other. It returns the first success or the newer set's failure.
func (k *Keeper[C, L]) race(ctx context.Context, current, candidate C) attempt[C, L] {
	var none C
	if candidate == none {
		return k.open(ctx, current)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan attempt[C, L])
	for _, credentials := range []C{candidate, current} {
		go func() { results <- k.open(ctx, credentials) }()
	}
	first := <-results
	if first.err == nil {
		cancel()
	}
	second := <-results
	if second.err == nil && (first.err != nil || second.credentials == candidate) ||
		first.err != nil && second.credentials == candidate {
		first, second = second, first
	}
	second.discard()
	return first
}

// open dials once, when it is its turn.
func (k *Keeper[C, L]) open(ctx context.Context, credentials C) attempt[C, L] {
	if k.cfg.Prepare != nil {
		k.cfg.Prepare(ctx)
	}
	// Someone may be waiting, unless there is a link or they are being refused.
	urgent := k.held.Load() == nil && k.breaker.RetryAt().IsZero() || k.news
	defer k.cfg.Slots.Take(ctx, urgent)()
	began := time.Now()
	result := k.dial(ctx, credentials)
	if k.cfg.Meter != nil && ctx.Err() == nil {
		k.cfg.Meter.Dialled(time.Since(began), result.err)
	}
	return result
}

func (k *Keeper[C, L]) dial(ctx context.Context, credentials C) attempt[C, L] {
	ctx, cancel := context.WithTimeout(ctx, k.cfg.DialTimeout)
	defer cancel()
	held := newHeld[L](k.ctx)
	link, err := k.cfg.Open(ctx, credentials, func(cause error) { k.lose(held, cause) })
	if err != nil {
		held.close(err)
		failure := k.cfg.Blame(err)
		failure.MaybeSent, failure.BreakerOpen = false, false
		switch {
		case errors.Is(failure, context.DeadlineExceeded):
			failure.Err = fmt.Errorf("no connection within %v: %w", k.cfg.DialTimeout, failure.Err)
		case aboutCredentials(failure) && failure.Target == k.cfg.Target:
			failure.Err = fmt.Errorf("with the credentials from %s: %w", credentials.Origin(), failure.Err)
		}
		return attempt[C, L]{credentials: credentials, err: failure}
	}
	held.Link, held.opened = link, time.Now()
	k.links.Add(1)
	context.AfterFunc(held.alive, func() {
		defer k.links.Done()
		link.Close()
	})
	return attempt[C, L]{credentials: credentials, held: held}
}

// lose handles a link's report that it has broken.
func (k *Keeper[C, L]) lose(held *Held[L], cause error) {
	if held.alive.Err() != nil {
		return
	}
	if errors.Is(cause, ErrDraining) {
		held.retire()
	} else {
		held.close(fmt.Errorf("the connection broke: %w", cause))
	}
	if k.held.Load() != held {
		return
	}
	// A server that drops every new connection is not redialled in a tight
	// loop, unless callers ask for it.
	if young := k.cfg.Breaker.Backoff(1) - time.Since(held.opened); young > 0 {
		k.loop.Within(young)
	} else {
		k.loop.Restart()
	}
	k.changed.Broadcast()
}

// ErrDraining is how a link reports that it takes no new calls and will finish
// those that it has.
var ErrDraining = errors.New("the server asked for a new connection")
