package apiclient

import (
	"context"
	"sync/atomic"
	"time"
)

// Trust says for how long what a watch has delivered can be taken for current: while
// its connection serves, and up to a time if one is set. A nil Trust never holds.
type Trust struct {
	serving context.Context
	until   atomic.Pointer[time.Time]
}

// Holds reports whether that is so now.
func (t *Trust) Holds() bool {
	if t == nil || t.serving.Err() != nil {
		return false
	}
	until := t.until.Load()
	return until == nil || time.Now().Before(*until)
}

// limit never extends it. Only the follower calls it.
func (t *Trust) limit(to time.Time) {
	if until := t.until.Load(); until == nil || to.Before(*until) {
		t.until.Store(&to)
	}
}
