package state

import (
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// idleChecks is how often, at least, a cluster is looked at in one IdleTimeout.
// Callers only set a flag, which costs them less than reading the clock would.
const idleChecks = 8

type idleness struct {
	// lastUse is the latest Tick that found the cluster used.
	lastUse time.Time
	checkAt time.Time
}

func (m *Machine) checkIdle(used bool) {
	if used || m.defragmenting() {
		m.idleness.lastUse = m.now
	}
	timeout := m.timings.IdleTimeout
	m.idleness.checkAt = m.now.Add(timeout / idleChecks)

	// The Secret that the cluster cannot do without.
	goneSince := m.etcd.secret.goneSince
	if m.usesAPI() {
		goneSince = m.api.secret.goneSince
	}
	mayBeBack := m.refresh.running != nil || m.etcd.secret.loading != nil
	switch scope := m.scope(remoteerr.APIServer); {
	case !goneSince.IsZero() && m.now.Sub(goneSince) >= timeout && !mayBeBack:
		m.do(End{Kind: Orphaned, Cause: scope.startsAfresh("the cluster was evicted, since its Secrets are gone")})
	case m.now.Sub(m.idleness.lastUse) >= timeout:
		m.do(End{Kind: Idle, Cause: scope.startsAfresh("the cluster was evicted as idle")})
	}
}

// usesAPI reports whether the cluster's state is that of its API server.
func (m *Machine) usesAPI() bool { return m.api.wanted && !m.api.absent }
