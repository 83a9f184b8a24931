package etcdadmin

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// This file judges each member's health. Both Healthy and Unhealthy need proof. Most proof
// comes from a single inspection, but it takes several to show that a member has stalled.

var (
	errNeverStarted   = errors.New("the member was added and has never started: start it or remove it")
	errNotSeenToStart = errors.New("the member had not started when the list was made, which may be old")
	errNoNode         = errors.New("the member is on none of the known nodes, so it cannot be asked")
	errNoLeader       = errors.New("the member has no leader")
	errNoQuorum       = errors.New("too few voters are running to make a quorum")
	errNotCurrent     = errors.New("the member has not caught up with a quorum")
	errJustPromoted   = errors.New("the member has yet to hear of its promotion")
	errJustStarted    = errors.New("the member has begun to accept connections during the inspection")
	errNoList         = errors.New("the member answered, but there is no member list to judge it by")
	errCorrupt        = errors.New("the member has a CORRUPT alarm")
	errSplit          = errors.New("the members have split into two clusters, and nothing shows which is the right one")
)

// health judges a member by what its node, which may be nil, has said.
func (j *judgement) health(m *Member, n *nodeFindings) (Health, error) {
	switch {
	case slices.Contains(m.Alarms, AlarmCorrupt):
		return Unhealthy, errCorrupt
	case m.Name == "" && !m.Answered && j.listMayBeOld():
		return Unknown, errNotSeenToStart
	case m.Name == "" && !m.Answered:
		return Unhealthy, errNeverStarted
	case n == nil:
		return Unknown, errNoNode
	case refused(n.statusErr) && j.mayBeRunning(m):
		return Unknown, fmt.Errorf("the quorum shows that the member may be running, so something on the way may be what refuses: %w", n.statusErr)
	case refused(n.statusErr):
		return Unhealthy, n.statusErr
	case !m.Answered:
		return Unknown, n.statusErr
	case !n.in(j.ClusterID):
		return Unhealthy, errors.New(j.foreign(n))
	case j.split:
		return Unknown, errSplit
	}
	cause := j.whyNotWorking(m, n)
	switch {
	case cause == nil:
		return Healthy, nil
	case j.Quorum || !j.mostVotersAreDown():
		return Unknown, cause
	case m.Leader == 0:
		return Unhealthy, errNoLeader
	default:
		return Unhealthy, errNoQuorum
	}
}

// whyNotWorking returns nil if a member that has answered has also done its job. A
// voter's job is to serve a linearizable read. A learner serves no such read, and goes on
// naming its last leader even when it is cut off, so its job is to keep up with the log.
func (j *judgement) whyNotWorking(m *Member, n *nodeFindings) error {
	_, unread := alarmsIn(n.status)
	switch committed := j.committed(); {
	case unread != nil:
		return unread
	case n.current, m.Learner && committed > 0 && m.Leader == j.Leader && m.RaftAppliedIndex >= committed:
		return nil
	case m.Leader == 0:
		return errNoLeader
	case m.Learner:
		return fmt.Errorf("%w: it is not seen to follow the leader's log; check its disk, and the network to its peers", errNotCurrent)
	case isLearnersRefusal(n.readErr):
		return errJustPromoted
	case j.Quorum:
		return fmt.Errorf("%w: it serves no linearizable read in time; check its disk and its load, and the network to its peers", errNotCurrent)
	default:
		return fmt.Errorf("%w: it names a leader, and no voter serves a linearizable read", errNotCurrent)
	}
}

// mayBeRunning reports whether a member whose port refuses connections may be running behind a
// firewall. That needs a quorum to have been seen, and one of two things: the member is the leader,
// or so many voters refuse connections that there could be no quorum if all of them were down.
func (j *judgement) mayBeRunning(m *Member) bool {
	return j.Quorum && !m.Learner && (m.ID == j.Leader || j.mostVotersAreDown())
}

// listMayBeOld reports whether the member list may be out of date. That is so if no quorum has confirmed the list,
// and a majority of the voters are out of reach: those voters could have changed the list without the others.
func (j *judgement) listMayBeOld() bool {
	return !j.Linearizable && j.countVoters(func(n *nodeFindings) bool { return n == nil || n.status == nil && !refused(n.statusErr) }) >= j.majority()
}

func (j *judgement) mostVotersAreDown() bool {
	return j.countVoters(func(n *nodeFindings) bool { return n == nil || !refused(n.statusErr) }) < j.majority()
}

// The code below tells a member that has stopped working from a member that is
// only slow. They look alike in a single inspection, so it compares several.

// stallGraces is how many grace periods a member's log must stand still before the member is
// Unhealthy. By default that outlasts an election, even with the 5 s election timeout of k3s and RKE2.
const stallGraces = 10

// transferFactor multiplies the time that stallGraces allows, for a member that may be receiving the
// whole database from the leader, because the member's log stands still during the transfer too.
const transferFactor = 60

// stall records where a member's log has stopped although it ought to advance, and since when.
type stall struct {
	at    logState
	since time.Time
	// mayReceiveDatabase is set if the member had a leader, and was too far behind to catch up from the log.
	mayReceiveDatabase bool
}

type logState struct {
	committed, applied uint64
	hasLeader          bool
}

// stalls are by member ID.
type stalls map[uint64]stall

// after returns the stalls that a new report shows. A member stands still if it has no leader or lacks a
// committed entry, and its log has not moved since the last report. A member that is being defragmented does
// not stand still in this sense: it applies nothing, but its committed index keeps up with the others'.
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
		at := logState{committed: m.RaftIndex, applied: m.RaftAppliedIndex, hasLeader: !errors.Is(m.Cause, errNoLeader)}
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

// condemn marks as Unhealthy each member that has stood still for at least limit.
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
