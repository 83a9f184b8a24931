package state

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
	pods := m.etcd.pods
	switch {
	case pods == nil, m.etcd.withdrawal() != nil:
		return h
	case !m.etcd.listed && m.etcd.listErr == nil:
		return HeadStart{Pods: &pods.route, Sockets: likelyMembers}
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
