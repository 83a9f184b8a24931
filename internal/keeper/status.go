package keeper

import "time"

// State is how a connection stands.
type State string

// The states.
const (
	NotReady   State = "NotReady"
	Connecting State = "Connecting"
	Connected  State = "Connected"
	Degraded   State = "Degraded"
	Down       State = "Down"
)

// Up reports whether calls can be made.
func (s State) Up() bool { return s == Connected || s == Degraded }

// Status is a snapshot of a keeper.
type Status struct {
	State State
	Since time.Time
	// Err is why the state is NotReady, Degraded or Down.
	Err *Error
	// Rejected is why the newest credentials are not in use.
	Rejected *Error

	LastProbe, LastSuccess time.Time
	Failures               int
	BreakerOpen            bool
}

// Status returns a snapshot.
func (k *Keeper[C, L]) Status() Status {
	k.mu.Lock()
	status := k.status
	k.mu.Unlock()
	status.LastSuccess, status.LastProbe = k.lastSuccess.Time(), k.lastProbe.Time()
	if status.LastSuccess.After(status.LastProbe) {
		status.LastProbe = status.LastSuccess
	}
	status.Failures += k.breaker.Failures()
	status.BreakerOpen = !k.breaker.RetryAt().IsZero()
	return status
}

// setState publishes the outcome of a step, and wakes those who wait for it.
func (k *Keeper[C, L]) setState(state State, cause *Error) {
	k.mu.Lock()
	if state != k.status.State {
		k.status.Since = time.Now()
	}
	k.status.State, k.status.Err = state, cause
	if state != Down {
		k.status.Failures = 0
	}
	k.mu.Unlock()
	k.changed.Broadcast()
	k.cfg.OnChange()
}
