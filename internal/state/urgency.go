package state

import (
	"slices"
	"time"
)

// This file decides which of a cluster's jobs go ahead of other clusters'.
//
// Work is urgent if it is likely to help someone: a first connection, a new one
// after a cut, a changed Secret. It is routine if it is periodic, or concerns a
// server that is silent or known to fail. And each cluster has only so much
// urgent work, so one whose Secrets or sockets never settle cannot crowd out the rest.

const (
	// urgentJobs is how many dials and refreshes a cluster may have at once. That
	// is enough to connect to five members, and to rotate all credentials twice.
	urgentJobs = 30
	// urgentJobCost is how long the cluster takes to regain one.
	urgentJobCost = 4 * time.Second
)

// A dial takes a slot at first for SilenceHold, and for [RenewedHold] from each
// answer of its server. A read takes one for AnswerHold, so that a management
// cluster that is slow gets no more than it can answer.
const (
	SilenceHold = 250 * time.Millisecond
	AnswerHold  = 1500 * time.Millisecond
)

// RenewedHold is longer while dials work, and take long. They are then not stalled
// but crowded, and letting in more would slow them until all time out.
func RenewedHold(dialsTake time.Duration) time.Duration { return max(AnswerHold, 2*dialsTake) }

// urgently reports whether a job that would be urgent may be. One that may not
// is still charged, so a cluster regains nothing until it has calmed down.
func (m *Machine) urgently(wanted bool) bool {
	if !wanted {
		return false
	}
	granted := !m.restless()
	debt := max(m.debtPaidAt.Sub(m.now), 0) + urgentJobCost
	m.debtPaidAt = m.now.Add(min(debt, (urgentJobs+urgentJobs/4)*urgentJobCost))
	return granted
}

// restless reports whether the cluster has used up its urgent work.
func (m *Machine) restless() bool { return m.debtPaidAt.Sub(m.now) >= urgentJobs*urgentJobCost }

// Settled reports whether the cluster has been connected, and has needed little
// urgent work lately. Such a one is the likeliest to answer.
func (m *Machine) Settled() bool {
	hasWorked := slices.ContainsFunc(m.links(), func(l *link) bool { return !l.lastSuccess.IsZero() })
	return hasWorked && m.debtPaidAt.Sub(m.now) <= urgentJobs/4*urgentJobCost
}

// nextTrialAt returns when a working connection may make way for one with newer
// credentials. In a restless cluster the API server's first serves for long enough
// that a tunnel can open on it and a watch resume. With the next dial, that is twice
// the time of a dial, and 50 ms.
func (m *Machine) nextTrialAt(l *link, c *connection) time.Time {
	if l.member != nil || !m.restless() {
		return m.now
	}
	return c.openedAt.Add(min(c.dialTook, m.timings.DialTimeout) + 50*time.Millisecond)
}
