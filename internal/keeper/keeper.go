// Package keeper keeps one connection alive: to an API server, or to an etcd
// member. It dials, probes, backs off, tries new credentials and drains the
// connection that they replace. What a connection is, it leaves to its user.
//
// One loop does all of that and is the only writer of the keeper's state.
// Callers borrow the connection, and tell the loop what they saw.
package keeper

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Error is short for the connection error.
type Error = remoteerr.RemoteClusterConnectionError

// Settings are the timings that all keepers of a pool share.
type Settings struct {
	DialTimeout   time.Duration
	ProbeTimeout  time.Duration
	ProbeInterval time.Duration
	// DialInterval is how often a new connection is tried beside a working one.
	DialInterval time.Duration
	Breaker      breaker.Options
	Slots        *Slots
}

// Link is an open connection.
type Link interface {
	// Probe checks that the server still answers on this connection.
	Probe(ctx context.Context) error
	// LastRead is when the connection last received a byte.
	LastRead() time.Time
	// Close releases everything, without waiting for the peer.
	Close()
}

// Credentials are all that is needed to open a link. Equal values open equal
// links, and the zero value means none.
type Credentials interface {
	comparable
	// Origin names where they came from, for messages.
	Origin() string
}

// Hooks tie a keeper to the cluster that it belongs to. They run under no lock.
type Hooks struct {
	// Reread asks for an uncached read of the credentials. The channel is
	// closed when it is done. Callers' goroutines call it too.
	Reread func() <-chan struct{}
	// OnChange is called after the state may have changed.
	OnChange func()
	// Meter may be nil.
	Meter Meter
}

// Meter is told how dials and calls went. It must not block.
type Meter interface {
	// Dialled gets a nil failure for a dial that worked.
	Dialled(took time.Duration, failure *Error)
	Answered(took time.Duration)
	Failed(failure *Error)
}

// Config binds a keeper to one server. The functions run on the keeper's loop,
// under no lock.
type Config[C Credentials, L Link] struct {
	Settings
	Subject
	Hooks

	// Open dials and makes one authenticated call. The link calls lost when
	// it breaks.
	Open func(ctx context.Context, credentials C, lost func(error)) (L, error)
	// OnLink is called before a new link serves anyone, and after the old one
	// has stopped.
	OnLink func(L)

	// Absorb, if set, may move next's credentials into current and report
	// true. Then current stays and next is closed.
	Absorb func(current, next L) bool
	// Gate, if set, returns an error while dialling is pointless. That counts
	// as no failure. Callers' goroutines call it too.
	Gate func() *Error
	// Prepare, if set, waits for what a dial depends on, so that the dial does
	// not spend its slot and its time on that.
	Prepare func(ctx context.Context)
	// Strict gives up a working link as soon as its credentials cannot open a
	// new connection and others are on offer: living on old sockets would hide
	// that the server has moved. Either way, both are tried until one works.
	Strict bool
}

// Keeper looks after one connection. It does nothing until it is offered
// credentials, and stops when its context ends.
type Keeper[C Credentials, L Link] struct {
	cfg     Config[C, L]
	ctx     context.Context
	loop    *task.Loop
	breaker *breaker.Breaker
	links   sync.WaitGroup // those not closed yet
	changed task.Signal

	held        atomic.Pointer[Held[L]]
	withdrawn   atomic.Pointer[Error]
	suspect     atomic.Bool // a caller wants the link probed
	verify      atomic.Bool // a caller wants a new connection tried
	lastSuccess task.Stamp
	lastProbe   task.Stamp

	mu        sync.Mutex
	current   C    // promoted
	candidate C    // newer, and not shown to work
	offered   bool // since the loop last looked
	status    Status

	// The loop's own.
	news                bool // this step follows an Offer or a Retry
	nextProbe, nextDial time.Time
	failedDials         int // in a row, beside a working link
	stillborn           int // links in a row that broke as soon as they were made
}

// New returns a keeper that lives until ctx ends. The cause of that, a
// connection error, is what callers get from then on.
func New[C Credentials, L Link](ctx context.Context, cfg Config[C, L]) *Keeper[C, L] {
	k := &Keeper[C, L]{cfg: cfg, ctx: ctx, status: Status{State: Connecting, Since: time.Now()}}
	k.loop = task.NewLoop(ctx, k.step)
	k.breaker = breaker.New(cfg.Breaker, func() {
		cfg.Reread()
		if k.held.Load() != nil {
			k.loop.Restart() // Callers' failures have overtaken any probe.
		}
	})
	return k
}

// Offer hands over the newest credentials. If they differ from those known,
// they are tried at once, whatever the backoff.
func (k *Keeper[C, L]) Offer(credentials C) {
	var none C
	k.mu.Lock()
	if credentials == k.candidate || credentials == k.current && k.candidate == none {
		k.mu.Unlock()
		return
	}
	if k.current == none || k.current == credentials {
		k.current, k.candidate = credentials, none
	} else {
		k.candidate = credentials
	}
	k.offered, k.status.Rejected = true, nil
	k.withdrawn.Store(nil)
	k.loop.Restart()
	k.mu.Unlock()
}

// Withdraw takes all credentials away and closes the link. Callers get cause
// until the next Offer.
func (k *Keeper[C, L]) Withdraw(cause *Error) {
	var none C
	k.mu.Lock()
	k.current, k.candidate, k.status.Rejected = none, none, nil
	k.withdrawn.Store(k.cfg.Blame(cause))
	if held := k.held.Load(); held != nil {
		held.close(cause) // An Offer may come before the loop's next step.
	}
	k.loop.Restart()
	k.mu.Unlock()
	k.changed.Broadcast()
}

// Current returns the promoted credentials, or the zero value.
func (k *Keeper[C, L]) Current() C {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.current
}

// Suspect asks for a probe of the link. The channel is closed when the keeper
// has acted on the result.
func (k *Keeper[C, L]) Suspect() <-chan struct{} {
	k.suspect.Store(true)
	return k.loop.Within(0)
}

// Suspected reports whether a probe that was asked for is still to succeed.
func (k *Keeper[C, L]) Suspected() bool { return k.suspect.Load() }

// Verify asks for a new connection to be tried, since someone else's dial to
// the same server failed. The channel is closed when the keeper has acted on
// the result.
func (k *Keeper[C, L]) Verify() <-chan struct{} {
	k.verify.Store(true)
	return k.loop.Within(0)
}

// Retry skips the backoff of a keeper that has no link, since something on the
// way to the server has changed.
func (k *Keeper[C, L]) Retry() {
	if k.Held() != nil {
		return
	}
	k.mu.Lock()
	k.offered = true
	k.mu.Unlock()
	k.loop.Within(0)
}

// Changed returns a channel that is closed when the link or the state changes.
func (k *Keeper[C, L]) Changed() <-chan struct{} { return k.changed.Next() }

// Wait blocks until the loop has stopped and all links are closed. Call it
// after the keeper's context has ended.
func (k *Keeper[C, L]) Wait() {
	k.loop.Wait()
	k.links.Wait()
}
