package state

import (
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// This file plans dials and other jobs: the head start that goes with a dial to the API server, the addresses and
// sockets that a dial tries, and which of a cluster's jobs are urgent.

const (
	// likelyMembers is a guess at the number of members. A head start opens this many sockets for tunnels if the pods
	// have not been listed yet.
	likelyMembers = 3
	// mostAhead is the most tunnels in a head start. These tunnels do not count against the pool's limit on concurrent
	// dials, so they need a bound of their own.
	mostAhead = 5
)

// HeadStart is the work that is begun beside a dial to the API server, so that the members need not wait for the dial's
// round trips. None of it is used before the dial's greeting has passed, and all of it is closed if the dial fails. The
// zero value means that there is no such work.
type HeadStart struct {
	// Pods is the route whose pods have yet to be listed, or nil. Sockets is how
	// many tunnels they are likely to need.
	Pods    *PodRoute
	Sockets int
	// Tunnels lead to pods that are known.
	Tunnels []Endpoint
}

// IsEmpty reports whether the head start has no work: no pods to list, and no tunnels to open.
func (h HeadStart) IsEmpty() bool { return h.Pods == nil && len(h.Tunnels) == 0 }

// deservesHeadStart reports whether a link's next dial is to the API server, and is likely to succeed. A server that is
// silent or known to fail gets no head start, so no extra sockets are opened to it.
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

// addressStagger is how long a dial waits for one of a member's addresses before it also tries the next. RFC 8305
// recommends this value.
const addressStagger = 250 * time.Millisecond

// ForAttempt returns the endpoint for one attempt of a member's dial. Attempts are counted from 0.
func (e Endpoint) ForAttempt(attempt int) Endpoint {
	switch {
	case attempt == 0:
	case e.Tunnelled():
		return Endpoint{Node: e.Node, Address: e.Fallback.Address, ServerName: e.Fallback.ServerName, Plain: e.Fallback.Plain}
	default:
		e.Address, e.ServerName = e.Others.at(attempt - 1)
	}
	return e
}

// search returns the plan for a link's next dial. A routine retry of an API server that is down tries only one socket.
// That is enough behind a load balancer too, because successive retries reach its different servers.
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
		search := m.timings.BalancerSearch()
		search.Alive = l.state.Up()
		return search
	}
}

// The rest of this file decides which of a cluster's jobs go ahead of other clusters' jobs.
//
// Work is urgent if it is likely to help someone: a first connection, a new connection after one has broken, or a
// changed Secret. Work is routine if it is periodic, or concerns a server that is silent or known to fail. Each cluster
// has an allowance of urgent jobs, so a cluster whose Secrets or sockets never settle cannot crowd out the rest.

const (
	// urgentJobs is the allowance: how many urgent dials and refreshes a cluster may have in a burst. That is enough to
	// connect to five members, and to rotate all credentials twice.
	urgentJobs = 30
	// urgentJobCost is how long the cluster takes to regain one urgent job.
	urgentJobCost = 4 * time.Second
)

// urgently reports whether a job is urgent: wanted must be set, and some of the allowance must be left. A job that
// wants urgency is charged to the allowance even if it is denied. So a cluster that has used up its allowance gets no
// more urgent jobs until it asks for them less often.
func (m *Machine) urgently(wanted bool) bool {
	if !wanted {
		return false
	}
	granted := !m.usedUpUrgentJobs()
	debt := max(m.debtPaidAt.Sub(m.now), 0) + urgentJobCost
	m.debtPaidAt = m.now.Add(min(debt, (urgentJobs+urgentJobs/4)*urgentJobCost))
	return granted
}

// usedUpUrgentJobs reports whether the cluster has used up its allowance of urgent jobs.
func (m *Machine) usedUpUrgentJobs() bool { return m.debtPaidAt.Sub(m.now) >= urgentJobs*urgentJobCost }

// Settled reports whether the cluster has been connected, and has needed little urgent work lately. Such a cluster is
// the likeliest to answer, so the driver ranks its urgent jobs higher at the pool's gates.
func (m *Machine) Settled() bool {
	hasWorked := slices.ContainsFunc(m.links(), func(l *link) bool { return !l.lastSuccess.IsZero() })
	return hasWorked && m.debtPaidAt.Sub(m.now) <= urgentJobs/4*urgentJobCost
}

// nextTrialAt returns when a trial may begin to replace a working connection with one that has newer credentials.
// Usually it may begin at once. The exception is the API server's link in a cluster that has used up its urgent jobs,
// as happens when a Secret keeps changing. Each connection could then be replaced before a tunnel had opened on it or a
// watch had resumed. So the trial waits until c has served for as long as its dial took, plus 50 ms. The trial's own
// dial takes about as long again, so c serves for about two dial times plus 50 ms.
func (m *Machine) nextTrialAt(l *link, c *connection) time.Time {
	if l.member != nil || !m.usedUpUrgentJobs() {
		return m.now
	}
	return c.openedAt.Add(min(c.dialTook, m.timings.DialTimeout) + 50*time.Millisecond)
}
