package state

import (
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file decides what is begun beside a dial to the API server, so that the
// members need not wait for its round trips. None of it is used before that dial
// has proved its connection, and all of it is closed if the dial fails.

const (
	// likelyMembers is how many sockets are opened before the pods are known.
	likelyMembers = 3
	// mostAhead bounds the tunnels, which take no slots of their own.
	mostAhead = 5
)

// HeadStart is what the members are waiting for. The zero value is nothing.
type HeadStart struct {
	// Pods is the route whose pods have yet to be listed, or nil. Sockets is how
	// many tunnels they are likely to need.
	Pods    *PodRoute
	Sockets int
	// Tunnels lead to pods that are known.
	Tunnels []Endpoint
}

// IsEmpty reports whether no member is waiting.
func (h HeadStart) IsEmpty() bool { return h.Pods == nil && len(h.Tunnels) == 0 }

// deservesHeadStart reports whether a link's next dial is the API server's, and is
// likely to serve. A server that is silent or known to fail gets one socket.
func deservesHeadStart(l *link) bool {
	p, isDialling := l.phase.(dialling)
	return l.member == nil && isDialling && p.urgent && !p.retry && l.newest == l.inUse
}

func (m *Machine) headStart() (h HeadStart) {
	route, throughPods := m.etcd.route.(PodRoute)
	switch {
	case !throughPods, m.etcd.withdrawal() != nil:
		return h
	case !m.etcd.named && m.etcd.listErr == nil:
		return HeadStart{Pods: new(route), Sockets: likelyMembers}
	}
	for _, l := range m.etcd.members {
		switch l.phase.(type) {
		case unread, paused, dialling:
			if l.tunnelled() && len(h.Tunnels) < mostAhead {
				h.Tunnels = append(h.Tunnels, l.member.endpoint)
			}
		}
	}
	return h
}

// addressStagger is the head start of each of a member's addresses over the next,
// as RFC 8305 recommends it.
const addressStagger = 250 * time.Millisecond

// ForAttempt returns where an attempt of a member's dial goes, counted from 0.
func (e Endpoint) ForAttempt(attempt int) Endpoint {
	switch {
	case attempt == 0:
	case e.Tunnelled():
		return Endpoint{Node: e.Node, Address: e.Fallback.Address, ServerName: e.Fallback.ServerName}
	default:
		e.Address, e.ServerName = e.Others.at(attempt - 1)
	}
	return e
}

// search returns the plan for a link's next dial. One that is known to be down
// tries one socket each time, and so gets round the servers too.
func (m *Machine) search(l *link, credentials Credentials) rules.Search {
	etcd, _ := credentials.(EtcdCredentials)
	p, _ := l.phase.(dialling)
	switch {
	case etcd.Endpoint.Fallback.Address != "":
		return rules.Search{Attempts: 2, Stagger: m.timings.DialTimeout / 2, Alive: true, Fallback: true}
	case etcd.Endpoint.Others != "":
		return rules.Search{Attempts: 1 + etcd.Endpoint.Others.count(), Stagger: addressStagger, Alive: true, Addresses: true}
	case l.member != nil, p.retry && !p.urgent:
		return rules.Search{Attempts: 1}
	default:
		search := m.timings.TunnelSearch()
		search.Alive = l.state.Up()
		return search
	}
}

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

// urgently reports whether a job that would be urgent may be. One that may not
// is still charged, so a cluster regains nothing until it has calmed down.
func (m *Machine) urgently(wanted bool) bool {
	if !wanted {
		return false
	}
	granted := !m.usedUpUrgentJobs()
	debt := max(m.debtPaidAt.Sub(m.now), 0) + urgentJobCost
	m.debtPaidAt = m.now.Add(min(debt, (urgentJobs+urgentJobs/4)*urgentJobCost))
	return granted
}

// usedUpUrgentJobs reports whether the cluster has used up its urgent work.
func (m *Machine) usedUpUrgentJobs() bool { return m.debtPaidAt.Sub(m.now) >= urgentJobs*urgentJobCost }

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
	if l.member != nil || !m.usedUpUrgentJobs() {
		return m.now
	}
	return c.openedAt.Add(min(c.dialTook, m.timings.DialTimeout) + 50*time.Millisecond)
}
