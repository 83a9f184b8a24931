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
// The configured endpoints, called seeds, always stay members. Only the seeds vote on which etcd cluster is meant.
// Otherwise, if a seed were a Service that is pointed at another cluster, the old cluster's listed members would
// outvote it. The other addresses come from the remote side, so a server at such an address must report the member ID
// and cluster ID that the list gave.

// maxAddresses bounds how many of a listed member's addresses are dialled.
const maxAddresses = 8

// MemberListRoute leads to its seeds, and to the members that they list.
type MemberListRoute struct {
	Seeds DirectRoute
	// ServerName, if set, is the name that a member's certificate must have, in place of the member's host.
	ServerName string
	// Loopback is set if a seed is on this host. Otherwise the loopback addresses that members advertise are ignored.
	Loopback bool
	// Plain is set if the seeds speak plain HTTP. Only the members' addresses with the seeds' scheme are used, so a
	// list cannot lead the pool away from TLS.
	Plain bool
}

func (MemberListRoute) route() {}

func (r MemberListRoute) hasSeedAt(e Endpoint) bool {
	return slices.ContainsFunc(r.Seeds, func(seed Endpoint) bool { return seed.Address == e.Address })
}

// Advertised is a member as a member list gives it, without the client URLs that cannot be used.
type Advertised struct {
	ID        uint64
	Addresses []Address
}

// Address is where one of a member's client URLs leads.
type Address struct {
	HostPort, Host  string
	Loopback, Plain bool
}

// Addresses are the further addresses of a member that has several client URLs. They are held in a string, so that
// endpoints can be compared with ==. Each address is one line of the form "host:port servername".
type Addresses string

// addressesFrom encodes addresses. serverName is the name that certificates must have, or "" for each address's host.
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

// memberLists is what is known from etcd's member lists. A View shares its slices, so they are replaced and never
// changed in place.
type memberLists struct {
	route MemberListRoute
	found []Endpoint
	// length is the number of members in the latest list. If a list has more than maxLength members, none of them is
	// put in found.
	length, maxLength int
	// removed is the latest member whose removal was seen. An unconfirmed list may be out of date and still have that
	// member, so endpointsOf leaves it out of such a list.
	removed uint64
	// heard are the lists that have arrived in this step. They wait here until countVotes has settled etcd's cluster
	// ID, because takeLists accepts only the lists of that cluster.
	heard []MembersListed
	// seedsTried is set once a seed has connected, or all have failed.
	seedsTried bool
}

// Verify returns an error if the endpoint came from a member list, and the server there does not report the IDs that
// the list gave. said is nil if the server has reported nothing.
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

// endpointsOf returns an endpoint for each listed member, at the member's first usable address that is not a seed's. It
// skips a member with no such address. If the list is unconfirmed, it also skips the member in lists.removed. It
// returns nil if the list is too long. An endpoint's Node is its address and not the member's name, because the name
// need not identify a machine.
func (lists *memberLists) endpointsOf(list MembersListed) (found []Endpoint) {
	if len(list.Advertised) > lists.maxLength {
		return nil
	}
	for _, member := range list.Advertised {
		addresses := lists.addressesOf(member, list.Advertised)
		first := slices.IndexFunc(addresses, func(a Address) bool { return !lists.route.hasSeedAt(Endpoint{Address: a.HostPort}) })
		if first < 0 || !list.Confirmed && member.ID == lists.removed {
			continue
		}
		address := addresses[first]
		found = append(found, Endpoint{
			Node: address.HostPort, Address: address.HostPort, ServerName: cmp.Or(lists.route.ServerName, address.Host),
			Others: addressesFrom(slices.Delete(addresses, first, first+1), lists.route.ServerName),
			Lists:  true, MemberID: member.ID, ClusterID: list.ClusterID, MayBeLoopback: lists.route.Loopback, Plain: address.Plain,
		})
	}
	return found
}

// addressesOf returns up to maxAddresses of a member's addresses that can lead to that member and to no other.
func (lists *memberLists) addressesOf(member Advertised, all []Advertised) (usable []Address) {
	for _, address := range member.Addresses {
		shared := slices.ContainsFunc(all, func(other Advertised) bool { return other.ID != member.ID && slices.Contains(other.Addresses, address) })
		if !shared && address.Plain == lists.route.Plain && (!address.Loopback || lists.route.Loopback) && len(usable) < maxAddresses {
			usable = append(usable, address)
		}
	}
	return usable
}

// isNews reports whether a member list that a caller was given would change the members. If lists is nil, the route does
// not follow member lists, and the result is false.
func (lists *memberLists) isNews(list MembersListed) bool {
	return lists != nil && list.Confirmed && !slices.Equal(lists.endpointsOf(list), lists.found)
}

// configured returns the members that have not come from a list.
func (m *Machine) configured() []*link {
	if m.etcd.lists == nil {
		return m.etcd.members
	}
	return slices.DeleteFunc(slices.Clone(m.etcd.members), func(l *link) bool { return l.member.endpoint.MemberID != 0 })
}

// on returns the memberLists to use with route, or nil unless route is a MemberListRoute. lists may be nil.
func (lists *memberLists) on(route Route, maxLength int) *memberLists {
	next, followsLists := route.(MemberListRoute)
	switch {
	case !followsLists:
		return nil
	case lists == nil || !slices.ContainsFunc(next.Seeds, lists.route.hasSeedAt): // With other seeds, another cluster may be meant.
		return &memberLists{route: next, maxLength: maxLength}
	}
	lists.route = next
	return lists
}

// advertised returns the members that the lists have named. lists may be nil.
func (lists *memberLists) advertised() []Endpoint {
	if lists == nil {
		return nil
	}
	return lists.found
}

// seeksVoter reports whether a link has led to a learner while no list has named any member yet. A learner gives no
// member list, but another connection to the same address may lead to a voter, which does.
func (m *Machine) seeksVoter(l *link) bool {
	return m.etcd.lists != nil && len(m.etcd.lists.found) == 0 && l.member != nil && l.member.facts.Learner
}

// hearFromMember records the member list that a dial or a probe has brought. A member with no leader may be cut off
// from the others, so its list counts only if no list has named any member yet.
func (m *Machine) hearFromMember(said *MemberStatus) {
	if lists := m.etcd.lists; lists != nil && said != nil && said.List != nil && (!said.Leaderless || len(lists.found) == 0) {
		lists.heard = append(lists.heard, *said.List)
	}
}

func (m *Machine) hearFromCaller(list MembersListed) {
	if lists := m.etcd.lists; lists != nil && list.Confirmed {
		lists.heard = append(lists.heard, list)
	}
}

// takeLists applies the lists that have arrived in this step, and reports whether the listed members have changed.
func (m *Machine) takeLists() (changed bool) {
	lists := m.etcd.lists
	if lists == nil {
		return false
	}
	before, lengthBefore := lists.found, lists.length
	if len(lists.found) > 0 && lists.found[0].ClusterID != m.etcd.clusterID {
		lists.found = nil
	}
	for _, list := range lists.heard {
		if list.ClusterID == m.etcd.clusterID {
			lists.removed, lists.length = cmp.Or(list.Removed, lists.removed), len(list.Advertised)
			lists.found = m.keepingUnconfirmed(lists.endpointsOf(list), list)
		}
	}
	lists.heard = nil

	seeds := m.configured()
	lists.seedsTried = lists.seedsTried || slices.ContainsFunc(seeds, func(l *link) bool { return l.state.Up() }) ||
		!slices.ContainsFunc(seeds, func(l *link) bool { return l.state == Connecting })

	return !slices.Equal(before, lists.found) || lists.length != lengthBefore
}

// keepingUnconfirmed returns found, plus the serving members that an unconfirmed list lacks. Such a list is one
// member's copy, and may be out of date.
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
