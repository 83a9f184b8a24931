package etcdadmin

import (
	"errors"
	"fmt"
	"time"
)

// This file tells a member that has stopped working from one that is only slow. In
// one inspection they look alike, so it goes by several.

// stallGraces is for how many grace periods a member must stand still to be Unhealthy.
// By default that outlasts an election, also with the 5 s timeout of k3s and RKE2.
const stallGraces = 10

// transferFactor lengthens that for a member that may be receiving the whole database,
// during which its log stands still too.
const transferFactor = 60

// stall is where a member has stood, and since when, while it ought to move.
type stall struct {
	at    standing
	since time.Time
	// mayReceiveDatabase is set if it had a leader, and was too far behind for the log to serve.
	mayReceiveDatabase bool
}

type standing struct {
	committed, applied uint64
	hasLeader          bool
}

// stalls are by member ID.
type stalls map[uint64]stall

// after returns the stalls that a report shows. A member stands still if it has no
// leader or lacks a committed entry, and has not moved since the last report. One
// that is being defragmented applies nothing, but it hears of every commit.
func (s stalls) after(r Report, now time.Time) (next stalls) {
	var committed uint64
	for _, m := range r.Members {
		if m.Health == Healthy {
			committed = max(committed, m.RaftAppliedIndex)
		}
	}
	for _, m := range r.Members {
		if m.Health != Unknown || !errors.Is(m.Cause, errNoLeader) && (!errors.Is(m.Cause, errNotCurrent) || m.RaftIndex >= committed) {
			continue
		}
		at := standing{committed: m.RaftIndex, applied: m.RaftAppliedIndex, hasLeader: !errors.Is(m.Cause, errNoLeader)}
		latest, known := s[m.ID]
		if !known || latest.at != at {
			latest = stall{at: at, since: now, mayReceiveDatabase: at.hasLeader && committed-at.committed >= keptEntries}
		}
		if next == nil {
			next = stalls{}
		}
		next[m.ID] = latest
	}
	return next
}

// condemn makes the members Unhealthy that have stood still for a limit.
func (s stalls) condemn(r *Report, now time.Time, limit time.Duration) {
	for i := range r.Members {
		m := &r.Members[i]
		stall, stands := s[m.ID]
		stood := now.Sub(stall.since)
		if stall.mayReceiveDatabase {
			stood /= transferFactor
		}
		if stands && stood >= limit {
			m.Health, m.Cause = Unhealthy, fmt.Errorf("%w, and its log has stopped at entry %d", m.Cause, stall.at.committed)
		}
	}
}
