package state

import (
	"cmp"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides who the members are on a route that follows etcd's own list.
//
// The configured endpoints, the seeds, stay members. They alone say which etcd
// cluster is meant, so that a Service can be pointed at another. What a list names
// has come from the remote side, and must prove to be what the list said.

// These bound the connections that a remote list can make the pool open: how many
// members are dialled, and at how many addresses each.
const (
	maxAdvertised = 16
	maxAddresses  = 8
)

// MemberListRoute leads to its seeds, and to the members that they list.
type MemberListRoute struct {
	Seeds DirectRoute
	// ServerName, if set, takes the place of a member's host in its certificate.
	ServerName string
	// Loopback is set if a seed is on this host. Otherwise no member can be.
	Loopback bool
}

func (MemberListRoute) route() {}

func (r MemberListRoute) hasSeedAt(e Endpoint) bool {
	return slices.ContainsFunc(r.Seeds, func(seed Endpoint) bool { return seed.Address == e.Address })
}

// Advertised is a member as a list gives it, less all that cannot be used.
type Advertised struct {
	ID        uint64
	Addresses []Address
}

// Address is where one of a member's https client URLs leads.
type Address struct {
	HostPort, Host string
	Loopback       bool
}

// Addresses are the further ways to a member that has several client URLs. They are
// text, so that endpoints can be compared: a line of "host:port servername" for each.
type Addresses string

// addressesFrom takes the name that the certificate must have, or "" for each host's.
func addressesFrom(addresses []Address, serverName string) (text Addresses) {
	for _, a := range addresses {
		text += Addresses(a.HostPort + " " + cmp.Or(serverName, a.Host) + "\n")
	}
	return text
}

func (a Addresses) count() int { return strings.Count(string(a), "\n") }

// at returns the address with an index, counted from 0.
func (a Addresses) at(i int) (address, serverName string) {
	address, serverName, _ = strings.Cut(strings.Split(string(a), "\n")[i], " ")
	return address, serverName
}

// memberLists is what the lists have told. A view shares it, so its slices are
// replaced and never changed.
type memberLists struct {
	route MemberListRoute
	found []Endpoint
	// removed is the latest member whose removal was seen. One member's copy of the
	// list may still have it.
	removed uint64
	// heard are the lists of this step. They wait for the vote on the cluster's ID.
	heard []MembersListed
	// seedsTried is set once a seed has connected, or all have failed.
	seedsTried bool
}

// Verify returns an error unless a member is the one that its endpoint was listed for.
// said is nil if the member has told nothing.
func (e Endpoint) Verify(said *MemberStatus) *rules.Error {
	scope := rules.Scope{Target: remoteerr.Etcd}
	switch {
	case e.MemberID == 0:
		return nil
	case said == nil || said.ID == 0:
		return scope.Errorf(remoteerr.Unreachable, "%s is listed for member %x, and does not say who it is", e.Address, e.MemberID)
	case said.ID != e.MemberID || said.ClusterID != e.ClusterID:
		return scope.Errorf(remoteerr.Unreachable, "%s is listed for member %x of cluster %x, and answers as member %x of cluster %x",
			e.Address, e.MemberID, e.ClusterID, said.ID, said.ClusterID)
	default:
		return nil
	}
}

// endpointsOf returns an endpoint for each member that has an address of its own
// which is no seed's. Its node is the first such address: a member's name does not
// show which machine it is on.
func (d *memberLists) endpointsOf(list MembersListed) (found []Endpoint) {
	for _, member := range list.Advertised[:min(len(list.Advertised), maxAdvertised)] {
		addresses := d.addressesOf(member, list.Advertised)
		first := slices.IndexFunc(addresses, func(a Address) bool { return !d.route.hasSeedAt(Endpoint{Address: a.HostPort}) })
		if first < 0 || !list.Confirmed && member.ID == d.removed {
			continue
		}
		address := addresses[first]
		found = append(found, Endpoint{
			Node: address.HostPort, Address: address.HostPort, ServerName: cmp.Or(d.route.ServerName, address.Host),
			Others: addressesFrom(slices.Delete(addresses, first, first+1), d.route.ServerName),
			Lists:  true, MemberID: member.ID, ClusterID: list.ClusterID,
		})
	}
	return found
}

// addressesOf returns those of a member's addresses that can lead to it alone.
func (d *memberLists) addressesOf(member Advertised, all []Advertised) (usable []Address) {
	for _, address := range member.Addresses {
		shared := slices.ContainsFunc(all, func(other Advertised) bool { return other.ID != member.ID && slices.Contains(other.Addresses, address) })
		if !shared && (!address.Loopback || d.route.Loopback) && len(usable) < maxAddresses {
			usable = append(usable, address)
		}
	}
	return usable
}

// isNews reports whether a caller's list would change the members. A nil
// discovery has none.
func (d *memberLists) isNews(list MembersListed) bool {
	return d != nil && list.Confirmed && !slices.Equal(d.endpointsOf(list), d.found)
}

// configured returns the members that have not come from a list.
func (m *Machine) configured() []*link {
	if m.etcd.lists == nil {
		return m.etcd.members
	}
	return slices.DeleteFunc(slices.Clone(m.etcd.members), func(l *link) bool { return l.member.endpoint.MemberID != 0 })
}

// on returns what is known on a route, which is nil unless that is a MemberListRoute. d may be nil.
func (d *memberLists) on(route Route) *memberLists {
	next, discovers := route.(MemberListRoute)
	switch {
	case !discovers:
		return nil
	case d == nil || !slices.ContainsFunc(next.Seeds, d.route.hasSeedAt): // With other seeds, another cluster may be meant.
		return &memberLists{route: next}
	}
	d.route = next
	return d
}

// advertised returns the members that the lists have named. d may be nil.
func (d *memberLists) advertised() []Endpoint {
	if d == nil {
		return nil
	}
	return d.found
}

// seeksVoter reports whether a link has led to a learner, which gives no list,
// while no member is known. Another connection may lead to a voter.
func (m *Machine) seeksVoter(l *link) bool {
	return m.etcd.lists != nil && len(m.etcd.lists.found) == 0 && l.member != nil && l.member.facts.Learner
}

// hearFromMember takes in the list that a dial or a probe has brought. A member
// with no leader may be cut off, so its list counts only if there is no other.
func (m *Machine) hearFromMember(said *MemberStatus) {
	if d := m.etcd.lists; d != nil && said != nil && said.List != nil && (!said.Leaderless || len(d.found) == 0) {
		d.heard = append(d.heard, *said.List)
	}
}

func (m *Machine) hearFromCaller(list MembersListed) {
	if d := m.etcd.lists; d != nil && list.Confirmed {
		d.heard = append(d.heard, list)
	}
}

// takeLists takes in the lists of this step, and reports whether they name other members than before.
func (m *Machine) takeLists() (changed bool) {
	d := m.etcd.lists
	if d == nil {
		return false
	}
	before := d.found
	if len(d.found) > 0 && d.found[0].ClusterID != m.etcd.clusterID {
		d.found = nil
	}
	for _, list := range d.heard {
		if list.ClusterID == m.etcd.clusterID {
			d.removed = cmp.Or(list.Removed, d.removed)
			d.found = m.keepingUnconfirmed(d.endpointsOf(list), list)
		}
	}
	d.heard = nil

	seeds := m.configured()
	d.seedsTried = d.seedsTried || slices.ContainsFunc(seeds, func(l *link) bool { return l.state.Up() }) ||
		!slices.ContainsFunc(seeds, func(l *link) bool { return l.state == Connecting })

	return !slices.Equal(before, d.found)
}

// keepingUnconfirmed adds the members that serve although one member's copy of the
// list lacks them. That copy may be behind.
func (m *Machine) keepingUnconfirmed(found []Endpoint, list MembersListed) []Endpoint {
	for _, l := range m.etcd.members {
		e := l.member.endpoint
		_, serves := l.phase.(*serving)
		replaced := slices.ContainsFunc(found, func(other Endpoint) bool { return other.MemberID == e.MemberID || other.Node == e.Node })
		if serves && !list.Confirmed && !replaced && e.ClusterID == list.ClusterID && !list.has(e.MemberID) {
			found = append(found, e)
		}
	}
	return found
}
