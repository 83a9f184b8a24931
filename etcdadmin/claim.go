package etcdadmin

import (
	"slices"
	"strings"
)

// This file has the one rule for which member is whose. There are two clues: the node
// whose route leads to the member, and the member's name. Either can mislead. An
// address may have passed to another machine, and a name need not be a node's.

// claim is how sure it is that a member is a node's.
type claim int

const (
	// ruledOut means that the member is known to be another's.
	ruledOut claim = iota
	// possible means that nothing rules it out, or that the clues disagree.
	possible
	// likely means that the route leads from the node to the member, whose name fits
	// the node less well than the others' names fit theirs, and is not like another node's.
	likely
	// certain means that one clue says so, and the other does not object.
	certain
)

// claimOf says how sure it is that a member is a node's.
func (r Report) claimOf(node string, m Member) claim {
	switch {
	case node == "":
		return possible
	case m.isOn(node):
		return r.claimOfItsNode(m)
	case r.isNamedAfter(m, node) && !m.isPlaced():
		return certain
	case r.isNamedAfter(m, node):
		return possible
	case m.isPlaced() && r.isSurelyPlaced(m):
		return ruledOut
	case m.Name != "" && resembles(m.Name, node), m.hasURLOn(node):
		return possible
	case m.isPlaced(), r.namesAnotherNode(m, node):
		return ruledOut
	default:
		return possible
	}
}

// claimOfItsNode says whether a member's name lets it be where the route has found it.
func (r Report) claimOfItsNode(m Member) claim {
	anyOther := func(fits func(Member) bool) bool {
		return slices.ContainsFunc(r.Members, func(other Member) bool { return other.isPlaced() && other.Name != "" && fits(other) })
	}
	resemblesItsNode := func(m Member) bool { return resembles(m.Name, m.Node) }
	switch {
	case !m.isPlaced(), m.Name == "", r.isSurelyPlaced(m):
		return certain
	case !resemblesItsNode(m) && ofOneSeries(m.Name, m.Node):
		return possible // As where cp-4 has inherited the address of cp-3.
	case r.Naming != nil, anyOther(func(other Member) bool { return r.isNamedAfter(other, other.Node) }), !resemblesItsNode(m) && anyOther(resemblesItsNode):
		return likely
	default:
		return certain // Its name fits as well as any member's does.
	}
}

// isSurelyPlaced reports whether both clues put a member on its node, or a tunnel
// does. A tunnel ends on the node itself, whoever has which address.
func (r Report) isSurelyPlaced(m Member) bool {
	return m.ByTunnel || r.isNamedAfter(m, m.Node) || m.Name != "" && sameHost(m.Name, m.Node)
}

// namesAnotherNode reports whether a name that is not after a node rules that node
// out. A name that no node could have may be anyone's. So may "etcd3", where the nodes
// are "cp-1", "cp-2" and so on.
func (r Report) namesAnotherNode(m Member, node string) bool {
	inSeries := slices.ContainsFunc(r.Members, func(other Member) bool { return other.isPlaced() && ofOneSeries(other.Node, node) })
	return m.Name != "" && r.namesTell() && (r.Naming != nil || couldNameANode(m.Name) && (!inSeries || ofOneSeries(m.Name, node)))
}

// namesTell reports whether members are named after their nodes. Every member whose node
// is known must be. Unless the caller has given the rule, there must be at least one.
func (r Report) namesTell() bool {
	witnesses := r.filter(func(m Member) bool { return m.isPlaced() && m.Name != "" })
	return (r.Naming != nil || len(witnesses) > 0) && !slices.ContainsFunc(witnesses, func(m Member) bool { return !r.isNamedAfter(m, m.Node) })
}

func (r Report) isNamedAfter(m Member, node string) bool {
	switch {
	case m.Name == "" || node == "":
		return false
	case r.Naming != nil:
		return r.Naming(m.Name, node)
	default:
		return namedAfter(m.Name, node)
	}
}

func (m *Member) isOn(node string) bool {
	return m.Node != "" && asNodeName(m.Node) == asNodeName(node)
}

// isPlaced reports whether the route has found the member on a node. An endpoint that
// goes by its "host:port" says nothing of the machine behind it.
func (m *Member) isPlaced() bool { return m.Node != "" && !strings.Contains(m.Node, ":") }
