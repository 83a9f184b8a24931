package etcdadmin

import (
	"cmp"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// This file decides which member belongs to which node. There are two clues: the node
// whose route leads to the member, and the member's name. Either can mislead. An address
// may have passed to another machine, and a member need not be named after its node.

// claim is how sure it is that a member belongs to a given node.
type claim int

const (
	// ruledOut means that the member is known to belong to another node.
	ruledOut claim = iota
	// possible means that nothing shows that the member belongs to another node, or that the two clues disagree.
	possible
	// likely means that the route has found the member on this node, but the member's name
	// neither confirms that nor points to another node.
	likely
	// certain means that one clue ties the member to the node, and the other clue does not contradict it.
	certain
)

// claimOf says how sure it is that m belongs to node.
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

// claimOfItsNode says how sure it is that m belongs to m.Node, where the route found it. m's name decides that.
func (r Report) claimOfItsNode(m Member) claim {
	anyOther := func(fits func(Member) bool) bool {
		return slices.ContainsFunc(r.Members, func(other Member) bool { return other.isPlaced() && other.Name != "" && fits(other) })
	}
	resemblesItsNode := func(m Member) bool { return resembles(m.Name, m.Node) }
	switch {
	case !m.isPlaced(), m.Name == "", r.isSurelyPlaced(m):
		return certain
	case !resemblesItsNode(m) && ofOneSeries(m.Name, m.Node):
		return possible // For example, member cp-4 is found on node cp-3, whose address it has inherited.
	case r.Naming != nil, anyOther(func(other Member) bool { return r.isNamedAfter(other, other.Node) }), !resemblesItsNode(m) && anyOther(resemblesItsNode):
		return likely
	default:
		return certain // No other member's name fits its node better, so m's name is no reason for doubt.
	}
}

// isSurelyPlaced reports whether the route and the name agree on m's node, or m was reached
// through a tunnel. A tunnel ends on the node itself, so a reused address cannot mislead it.
func (r Report) isSurelyPlaced(m Member) bool {
	return m.ByTunnel || r.isNamedAfter(m, m.Node) || m.Name != "" && sameHost(m.Name, m.Node)
}

// namesAnotherNode reports whether m's name, which does not match node, shows that m belongs to another node. Under
// the default naming rule, a name shows this only if another node could have that name. So it must be a valid node
// name and, if the nodes form a series such as "cp-1" and "cp-2", it must fit the series, which "etcd3" does not.
func (r Report) namesAnotherNode(m Member, node string) bool {
	inSeries := slices.ContainsFunc(r.Members, func(other Member) bool { return other.isPlaced() && ofOneSeries(other.Node, node) })
	return m.Name != "" && r.namesTell() && (r.Naming != nil || couldNameANode(m.Name) && (!inSeries || ofOneSeries(m.Name, node)))
}

// namesTell reports whether this cluster's members are named after their nodes. Every member
// that has a name and a known node must be named after that node. Unless the caller has
// given a naming rule, there must be at least one such member.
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

// isPlaced reports whether the route has found the member on a named node. A Node of the
// form "host:port" is only an endpoint, and does not say which machine is behind it.
func (m *Member) isPlaced() bool { return m.Node != "" && !strings.Contains(m.Node, ":") }

// The functions below compare member names with node names. Both usually come
// from the host name, which Kubernetes normalises and etcd takes as it is.

// asNodeName alters a host's name as the kubelet does.
func asNodeName(host string) string { return strings.ToLower(strings.TrimSpace(host)) }

// randomSuffix is what RKE2 and k3s add to a node's name.
var randomSuffix = regexp.MustCompile(`-[0-9a-f]{8}$`)

// namedAfter is the default rule of [WithNaming].
func namedAfter(member, node string) bool {
	suffix, ok := strings.CutPrefix(asNodeName(member), asNodeName(node))
	return ok && suffix == randomSuffix.FindString(suffix)
}

// couldNameANode reports whether a member's name would be a valid node name.
// "default" does not count, because etcd gives that name to a member with no --name.
func couldNameANode(member string) bool {
	return len(validation.IsDNS1123Subdomain(asNodeName(member))) == 0 && member != "default"
}

// sameHost reports whether two names refer to the same host, with or without its domain.
func sameHost(a, b string) bool {
	a, b = asNodeName(a)+".", asNodeName(b)+"."
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

var word = regexp.MustCompile(`\pL+|[0-9]+`)

// words returns the runs of letters and the numbers in a name, each with a space on
// both sides.
func words(name string) string {
	all := word.FindAllString(asNodeName(name), -1)
	for i := range all {
		all[i] = cmp.Or(strings.TrimLeft(all[i], "0"), "0")
	}
	return " " + strings.Join(all, " ") + " "
}

// resembles reports whether either name contains the other, word for word. For
// example, "etcd-cp-3", "cp_3" and "cp-3.example.com" all contain "cp-3".
func resembles(member, node string) bool {
	m, n := words(member), words(node)
	return strings.Contains(m, n) || strings.Contains(n, words(randomSuffix.ReplaceAllString(member, "")))
}

// serial matches the part of a name that differs between the machines of a series: everything
// from the first digit on, or a short last part, such as Kubernetes adds to a generated name.
var serial = regexp.MustCompile(`-[a-z0-9]{1,5}$|[0-9].*`)

// ofOneSeries reports whether name contains the part of the node's name that comes before the
// serial. For the node "cp-3" that part is "cp", which both "cp-4" and "etcd-cp-4" contain.
func ofOneSeries(name, node string) bool {
	series := serial.ReplaceAllString(asNodeName(node), "")
	return series != asNodeName(node) && strings.Contains(words(name), words(series))
}

// hasURLOn reports whether one of the member's URLs has a node's name as its host, or as its "host:port".
func (m *Member) hasURLOn(node string) bool {
	return slices.ContainsFunc(slices.Concat(m.PeerURLs, m.ClientURLs), func(text string) bool {
		u, err := url.Parse(text)
		return err == nil && (sameHost(u.Hostname(), node) || strings.EqualFold(u.Host, node))
	})
}
