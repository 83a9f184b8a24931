package etcdadmin

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// ErrLocked means that a cluster's lock is another's. A [Locker] or a [Lock]
// returns an error that wraps it, and the change then fails with a [NotYetError].
var ErrLocked = errors.New("the lock is taken")

// Locker gives a cluster's lock to one holder at a time, over all processes. It must
// be safe for concurrent use. kcpadapter.NewLeaseLocker returns one.
type Locker interface {
	// Lock takes a cluster's lock until at least d after the call began. It need not
	// wait for another holder, but repeated calls must succeed once that one's time
	// has run out. Each call is a new holder, also within one process.
	Lock(ctx context.Context, cluster types.NamespacedName, d time.Duration) (Lock, error)
}

// Lock is one holder's lock on a cluster. An Admin calls one method at a time.
type Lock interface {
	// Extend keeps the lock until at least d after the call began. It must fail
	// if anyone else has taken the lock meanwhile, even if it is free again.
	Extend(ctx context.Context, d time.Duration) error
	// Release frees the lock, unless it is another's by now. If that fails, the
	// lock is left to run out.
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
// A lock narrows the race and cannot close it, since etcd knows nothing of it. etcd
// applies a request however late it arrives, as from a process that is frozen just
// as it sends. And a defragmentation goes on after its caller has died.
func WithLocker(locker Locker) Option { return func(a *Admin) { a.locker = locker } }
