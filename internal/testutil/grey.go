package testutil

import (
	"context"
	"slices"
	"time"
)

// This file has the faults under which a member runs on and half works. They outlast its restarts, until HealMembers.

type memberFaults struct {
	stalled bool
	delay   time.Duration
	// side has a bit for each partition that has named the member. Only members on the same side reach each other.
	side uint64
}

// impairingDelay makes a round trip as long as the election timeout.
const impairingDelay = 500 * time.Millisecond

func (m *Member) currentFaults() memberFaults {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.faults
}

func (m *Member) changeFaults(change func(*memberFaults)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.faults)
}

// StallDisk makes each write to the member's log or database block.
func (m *Member) StallDisk() error {
	m.changeFaults(func(f *memberFaults) { f.stalled = true })
	if run := m.run.Load(); run != nil {
		return run.disk.stall(run.server)
	}
	return nil
}

// DelayPeers adds latency to each direction between the member and its peers. It needs PeerRelays.
func (m *Member) DelayPeers(oneWay time.Duration) {
	m.changeFaults(func(f *memberFaults) { f.delay = oneWay })
	m.etcd.each(func(m *Member) { m.gate.applyFaults() })
}

// Partition silences the links between these members and all others. It needs PeerRelays.
func (e *Etcd) Partition(members ...*Member) {
	e.mu.Lock()
	bit := uint64(1) << (e.partitions % 64)
	e.partitions++
	e.mu.Unlock()
	for _, m := range members {
		m.changeFaults(func(f *memberFaults) { f.side |= bit })
	}
	e.each(func(m *Member) { m.gate.applyFaults() })
}

// HealMembers undoes StallDisk, DelayPeers and Partition.
func (e *Etcd) HealMembers() {
	e.mu.Lock()
	e.partitions = 0
	e.mu.Unlock()
	e.each(func(m *Member) { m.changeFaults(func(f *memberFaults) { *f = memberFaults{} }) })
	e.each(func(m *Member) {
		if run := m.run.Load(); run != nil {
			run.disk.resume()
		}
		if m.gate != nil {
			m.gate.heal()
		}
	})
}

// Faulty reports whether one of these faults has been given to the member.
func (m *Member) Faulty() bool { return m.currentFaults() != memberFaults{} }

// Impaired reports whether one of these faults may keep the member from following the log.
func (m *Member) Impaired() bool {
	f := m.currentFaults()
	return f.stalled || f.delay >= impairingDelay || m.inMinority()
}

// inMinority reports whether there is a partition, and the member's side has no majority of running voters.
func (m *Member) inMinority() bool {
	side := m.currentFaults().side
	beside := func(other *Member) bool { return other.currentFaults().side == side }
	if !slices.ContainsFunc(m.etcd.Members(), func(other *Member) bool { return !beside(other) }) {
		return false
	}
	server := m.etcd.bestInformed()
	return server == nil || !m.etcd.majority(server, beside)
}

// MissesLeader reports false while a voter that a partition has left in a minority has yet to notice. A member with a
// stalled disk may never notice, so for it the answer is true.
func (m *Member) MissesLeader() bool {
	server := m.server()
	return server == nil || !m.Votes() || m.currentFaults().stalled || !m.inMinority() || server.Lead() == 0
}

// CatchUp waits a short while for a running member to apply all that is committed.
func (m *Member) CatchUp(ctx context.Context) error {
	server := m.server()
	if server == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	return server.LinearizableReadNotify(ctx)
}
