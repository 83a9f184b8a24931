package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// ErrLocked means that another holder has a cluster's lock. A [Locker] or a [Lock]
// returns an error that wraps it, and the change then fails with a [NotYetError].
var ErrLocked = errors.New("the lock is taken")

// Locker gives a cluster's lock to one holder at a time, over all processes. It must
// be safe for concurrent use. kcpadapter.NewLeaseLocker returns one.
type Locker interface {
	// Lock takes a cluster's lock until at least d after the call began. It need not
	// wait for another holder, but repeated calls must succeed once that holder's
	// time has run out. Each call is a new holder, even within one process.
	Lock(ctx context.Context, cluster types.NamespacedName, d time.Duration) (Lock, error)
}

// Lock is one holder's lock on a cluster. An Admin calls one method at a time.
type Lock interface {
	// Extend keeps the lock until at least d after the call began. It must fail
	// if anyone else has taken the lock meanwhile, even if it is free again.
	Extend(ctx context.Context, d time.Duration) error
	// Release frees the lock, unless another holder has it by now. If Release
	// fails, the lock is left to run out.
	Release(ctx context.Context)
}

// WithLocker has every change, defragmentation and verification hold the cluster's
// lock, which keeps out other processes that use the same one. By default, and
// with nil, there is no lock. Inspections and snapshots take none.
//
// A call that has a request to send takes the lock for 20 s and inspects again. It
// extends the lock before each request and while it waits for the answer, and sends
// nothing with under 10 s left. It releases the lock when it returns, but after an
// [OutcomeUnknownError] lets it run out. If the lock cannot be had, nothing is sent.
//
// A lock makes a race less likely but cannot rule it out, since etcd knows nothing of the
// lock. etcd applies a request however late it arrives, for example from a process that was
// frozen just as it sent the request. And a defragmentation goes on after its caller has died.
func WithLocker(locker Locker) Option { return func(a *Admin) { a.locker = locker } }

const (
	// lockTerm is how long a lock is taken or extended for. Even if the call to take or extend the lock
	// lasts all of lockLimit, the rest of the term is longer than sendLimit, and so covers a request.
	lockTerm = 20 * time.Second
	// lockLimit bounds one call to take or extend the lock.
	lockLimit = 5 * time.Second
	// extendInterval is the pause between extensions during a request.
	extendInterval = 2 * time.Second
	// releaseLimit is short, since it delays a caller who may have cancelled.
	releaseLimit = 2 * time.Second
)

var errLockRanOut = errors.New("the lock has too little time left")

// heldLock is a [Lock] that an operation holds. Only one goroutine uses it at a time.
type heldLock struct {
	lock Lock
	// until is when the lock runs out at the earliest.
	until time.Time
}

func takeLock(ctx context.Context, locker Locker, key types.NamespacedName) (*heldLock, error) {
	until := time.Now().Add(lockTerm)
	ctx, cancel := context.WithTimeout(ctx, lockLimit)
	defer cancel()
	lock, err := locker.Lock(ctx, key, lockTerm)
	if err != nil {
		return nil, fmt.Errorf("taking the lock: %w", err)
	}
	return &heldLock{lock: lock, until: until}, nil
}

// extend renews the lock for lockTerm, and waits at most limit for the answer.
func (h *heldLock) extend(ctx context.Context, limit time.Duration) error {
	until := time.Now().Add(lockTerm)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := h.lock.Extend(ctx, lockTerm); err != nil {
		return fmt.Errorf("extending the lock: %w", err)
	}
	h.until = until
	return nil
}

// timeLeft returns how long it is until the lock has too little time left to cover a request.
func (h *heldLock) timeLeft() time.Duration { return time.Until(h.until) - sendLimit }

// cover makes sure that this holder still has the lock, and keeps extending the lock during one
// request. The returned context ends after limit, or once the lock is lost or has no time to spare.
// The caller must call end, which returns an error if the context ended because of the lock.
func (h *heldLock) cover(ctx context.Context, limit time.Duration) (_ context.Context, end func() error, _ error) {
	inspectedUnder := h.until // If the lock's present term runs out, the latest report is too old to act on.
	if err := h.extend(ctx, lockLimit); err != nil {
		return nil, nil, err
	}
	// The request's deadline is set before the lock's time is checked. So even if the process
	// is frozen after the check, a request with a limit expires before the lock does.
	ctx, cancel := withLimit(ctx, limit)
	if h.timeLeft() <= 0 || time.Now().After(inspectedUnder) {
		cancel()
		return nil, nil, errLockRanOut
	}

	var lost error
	var keeper sync.WaitGroup
	keeper.Go(func() {
		lost = h.keep(ctx)
		cancel()
	})
	return ctx, func() error {
		cancel()
		keeper.Wait()
		return lost
	}, nil
}

// keep extends the lock until ctx ends, or returns why it could not.
func (h *heldLock) keep(ctx context.Context) error {
	err := errLockRanOut
	for pauseFor(ctx, min(extendInterval, h.timeLeft())) {
		if h.timeLeft() <= 0 {
			return err
		}
		switch failure := h.extend(ctx, min(lockLimit, h.timeLeft())); {
		case errors.Is(failure, ErrLocked):
			return failure
		case failure != nil:
			err = fmt.Errorf("%w: %w", errLockRanOut, failure)
		}
	}
	return nil
}

// release frees the lock even if ctx has been cancelled, but does not run past ctx's deadline.
func (h *heldLock) release(ctx context.Context) {
	limit := releaseLimit
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline))
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	h.lock.Release(ctx)
}

// noLimit leaves a request to the caller's deadline and the pool's own limits.
const noLimit time.Duration = 0

func withLimit(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if limit == noLimit {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, limit)
}
