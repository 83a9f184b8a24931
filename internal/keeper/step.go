package keeper

import (
	"context"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// rereadWait is how long a first failure is kept from callers while the
// credentials are read again. If that finds newer ones, they see no failure.
const rereadWait = time.Second

// stillbornAge is the life of a link that was no use to anyone.
const stillbornAge = 5 * time.Millisecond

// step does whatever is due and returns the time until the next thing is. Its
// context ends early when its input has changed, and then it concludes nothing.
func (k *Keeper[C, L]) step(ctx context.Context) time.Duration {
	var none C
	k.mu.Lock()
	if ctx.Err() != nil {
		k.mu.Unlock()
		return 0
	}
	current, candidate, offered, withdrawn := k.current, k.candidate, k.offered, k.withdrawn.Load()
	k.offered, k.news = false, offered
	k.mu.Unlock()

	held, refusal := k.held.Load(), k.breaker.Err()
	switch {
	case withdrawn != nil:
		k.suspend(withdrawn)
		return task.Never
	case current == none:
		return task.Never
	case held != nil && refusal != nil: // callers' failures opened the breaker
		refusal.BreakerOpen = false
		k.drop(refusal)
		k.setState(Down, refusal)
	case held != nil && held.serving.Err() == nil:
		k.maintain(ctx, held, current, candidate, offered)
	case offered || !time.Now().Before(k.breaker.RetryAt()):
		if !k.connect(ctx, current, candidate) {
			return k.cfg.ProbeInterval
		}
	}

	switch retryAt := k.breaker.RetryAt(); {
	case ctx.Err() != nil:
		if offered { // the step that follows must not lose this
			k.mu.Lock()
			k.offered = true
			k.mu.Unlock()
		}
		return 0
	case !retryAt.IsZero():
		return time.Until(retryAt)
	case k.held.Load() == nil:
		return 0
	default:
		return min(time.Until(k.nextProbe), time.Until(k.nextDial))
	}
}

// suspend closes the link for want of credentials.
func (k *Keeper[C, L]) suspend(cause *Error) {
	k.drop(cause)
	k.breaker.Reset()
	if cause.Reason == remoteerr.NotReady || cause.Reason == remoteerr.NotManaged {
		k.setState(NotReady, cause)
		return
	}
	k.lastProbe.Touch()
	k.mu.Lock()
	k.status.Failures++
	k.mu.Unlock()
	k.setState(Down, cause)
}

// connect makes a link where there is none. It reports false if the gate is shut.
func (k *Keeper[C, L]) connect(ctx context.Context, current, candidate C) bool {
	var none C
	if old := k.held.Swap(nil); old != nil {
		old.retire() // If it is only draining, its calls finish.
		if k.stillborn++; time.Since(old.opened) > stillbornAge {
			k.stillborn = 0
		} else if k.stillborn > 3 {
			k.stillborn = 0
			k.goDown(ctx, k.cfg.Errorf(remoteerr.Unreachable, "the server closes each connection as soon as it is made"))
			return true
		}
	}
	shut := k.gate()
	if shut == nil {
		won := k.race(ctx, current, candidate)
		if won.err == nil {
			k.install(won.held, won.credentials)
			if candidate != none && won.credentials != candidate {
				k.nextDial = time.Now() // it may only have been slower
			}
			return true
		}
		if shut = k.gate(); shut == nil {
			k.goDown(ctx, won.err)
			return true
		}
	}
	if ctx.Err() == nil {
		k.breaker.Reset()
		k.setState(Down, shut)
	}
	return false
}

// goDown opens the breaker after no credentials could make a link.
func (k *Keeper[C, L]) goDown(ctx context.Context, cause *Error) {
	if k.breaker.RetryAt().IsZero() {
		k.awaitReread(ctx, cause)
	}
	if ctx.Err() != nil {
		return
	}
	k.drop(cause)
	k.lastProbe.Touch()
	k.breaker.Trip(cause)
	k.setState(Down, cause)
}

// awaitReread has the credentials read again and, where they may be at fault,
// waits briefly. If they have changed, ctx ends.
func (k *Keeper[C, L]) awaitReread(ctx context.Context, cause *Error) {
	if ctx.Err() != nil {
		return
	}
	done := k.cfg.Reread()
	if !aboutCredentials(cause) && !k.cfg.Strict {
		return
	}
	if task.Pause(ctx, rereadWait, done) && aboutCredentials(cause) {
		cause.Err = fmt.Errorf("%w; a re-read found nothing newer that can be used", cause.Err)
	}
}

// maintain looks after a working link.
func (k *Keeper[C, L]) maintain(ctx context.Context, held *Held[L], current, candidate C, offered bool) {
	var none C
	now := time.Now()
	// A degraded keeper knows already that dials fail, and keeps to its backoff.
	verify := k.verify.Swap(false) && k.Status().State != Degraded
	if offered {
		k.failedDials = 0
	}
	switch {
	case offered && candidate != none, verify, !now.Before(k.nextDial):
		k.redial(ctx, held, current, candidate)
	case k.suspect.Load():
		k.probe(ctx, held)
	case !now.Before(k.nextProbe):
		if recent := k.lastSuccess.Time(); now.Sub(recent) < k.cfg.ProbeInterval/2 {
			k.nextProbe = recent.Add(task.Jitter(k.cfg.ProbeInterval))
			return
		}
		k.probe(ctx, held)
	}
}

// probe checks the link and drops it if it has failed.
func (k *Keeper[C, L]) probe(ctx context.Context, held *Held[L]) bool {
	began := time.Now()
	probeCtx, cancel := context.WithTimeout(ctx, k.cfg.ProbeTimeout)
	defer cancel()
	err := held.Link.Probe(probeCtx)
	if ctx.Err() != nil {
		return false
	}
	k.lastProbe.Touch()
	k.nextProbe = time.Now().Add(task.Jitter(k.cfg.ProbeInterval))
	switch {
	case err == nil:
		k.suspect.Store(false)
		k.lastSuccess.Touch()
		if count, refusal := k.breaker.Allow(); refusal == nil {
			count(nil)
		}
		return true
	case expired(probeCtx) && held.Link.LastRead().After(began):
		// Bytes still arrive: the link is full, or the server is busy.
		return true
	case expired(probeCtx):
		k.drop(k.cfg.Errorf(remoteerr.Timeout, "the connection went silent: no answer to a probe in %v", k.cfg.ProbeTimeout))
	default:
		// The server may well finish the calls that it has accepted.
		k.held.Store(nil)
		held.retire()
	}
	return false
}

// redial tries a new connection beside a working link: first with the
// candidate, if there is one, and then with the current credentials.
func (k *Keeper[C, L]) redial(ctx context.Context, held *Held[L], current, candidate C) {
	var none C
	var rejected *Error
	if k.gate() != nil {
		k.nextDial = time.Now().Add(k.cfg.Breaker.Backoff(1))
		if k.suspect.Load() || !time.Now().Before(k.nextProbe) {
			k.probe(ctx, held)
		}
		return
	}
	if candidate != none {
		tried := k.open(ctx, candidate)
		if tried.err == nil {
			k.install(tried.held, candidate)
			return
		}
		rejected = tried.err
	}
	tried := k.open(ctx, current)
	if ctx.Err() != nil {
		tried.discard()
		return
	}

	switch {
	case tried.err == nil:
		k.reject(candidate, rejected)
		k.nextDial = time.Now().Add(task.Jitter(k.cfg.DialInterval))
		if rejected != nil {
			k.cfg.Reread()
			k.backOff()
		}
		// The new link is only a test, unless the old one proves dead.
		if k.probe(ctx, held) || ctx.Err() != nil {
			tried.discard()
			k.setState(Connected, nil)
			return
		}
		nextDial := k.nextDial
		k.install(tried.held, current)
		k.nextDial = nextDial
	case rejected != nil && k.cfg.Strict:
		k.goDown(ctx, rejected)
	case k.probe(ctx, held):
		if k.failedDials == 0 {
			k.awaitReread(ctx, tried.err)
		} else {
			k.cfg.Reread()
		}
		if ctx.Err() == nil {
			k.reject(candidate, rejected)
			k.backOff()
			k.setState(Degraded, tried.err)
		}
	case k.gate() == nil:
		k.goDown(ctx, tried.err)
	}
}

// Backoff returns the wait after the nth failure in a row.
func (k *Keeper[C, L]) Backoff(n int) time.Duration { return k.cfg.Breaker.Backoff(n) }

func (k *Keeper[C, L]) backOff() {
	k.failedDials++
	k.nextDial = time.Now().Add(k.cfg.Breaker.Backoff(k.failedDials))
}

// reject records why a candidate is not in use, if it still is the candidate.
func (k *Keeper[C, L]) reject(candidate C, cause *Error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.candidate == candidate {
		k.status.Rejected = cause
	}
}

// promote makes credentials the current ones, unless all have been withdrawn.
func (k *Keeper[C, L]) promote(credentials C) {
	var none C
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case credentials == none, k.current == none, credentials == k.current:
	case k.candidate == credentials:
		k.current, k.candidate, k.status.Rejected = credentials, none, nil
	case k.candidate == none: // the offer went back to the current ones meanwhile
		k.current, k.candidate = credentials, k.current
	default:
		k.current = credentials
	}
}

// install makes a new link the serving one, and drains its predecessor.
func (k *Keeper[C, L]) install(next *Held[L], credentials C) {
	k.promote(credentials)
	old := k.Held()
	if old != nil && k.cfg.Absorb != nil && k.cfg.Absorb(old.Link, next.Link) {
		next.close(errReplaced)
	} else {
		if old := k.held.Load(); old != nil {
			old.retire()
		}
		k.cfg.OnLink(next.Link)
		k.suspect.Store(false)
		k.breaker.Reset()
		k.held.Store(next)
		if next.serving.Err() != nil { // it broke before anyone would have noticed
			k.loop.Within(k.cfg.Breaker.Backoff(1))
		}
	}
	k.verify.Store(false)
	k.lastSuccess.Touch()
	k.failedDials = 0
	k.nextProbe = time.Now().Add(task.Jitter(k.cfg.ProbeInterval))
	k.nextDial = time.Now().Add(task.Jitter(k.cfg.DialInterval))
	k.setState(Connected, nil)
}

// drop closes the link at once, failing its calls with cause.
func (k *Keeper[C, L]) drop(cause error) {
	if held := k.held.Swap(nil); held != nil {
		held.close(cause)
	}
}
