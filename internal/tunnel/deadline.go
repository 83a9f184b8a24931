package tunnel

import (
	"sync"
	"time"
)

// deadline is a movable point in time that a select can wait for. The zero
// value never passes.
type deadline struct {
	mu     sync.Mutex
	timer  *time.Timer
	signal chan struct{}
}

// passed returns a channel that is closed when the deadline passes, even if
// the deadline is moved in the meantime.
func (d *deadline) passed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.signal == nil {
		d.signal = make(chan struct{})
	}
	return d.signal
}

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
	if d.signal == nil || isClosed(d.signal) {
		d.signal = make(chan struct{})
	}
	if t.IsZero() {
		return
	}
	wait := time.Until(t)
	if wait <= 0 {
		close(d.signal)
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.timer == timer { // Otherwise it was moved just as it fired.
			close(d.signal)
		}
	})
	d.timer = timer
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
