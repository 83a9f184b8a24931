package etcdadmin

import (
	"cmp"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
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

// This file compares members' names with nodes'. Both usually come from a host's name,
// which Kubernetes alters and etcd takes as it is.

// asNodeName alters a host's name as the kubelet does.
func asNodeName(host string) string { return strings.ToLower(strings.TrimSpace(host)) }

// randomSuffix is what RKE2 and k3s add to a node's name.
var randomSuffix = regexp.MustCompile(`-[0-9a-f]{8}$`)

// namedAfter is the default rule of [WithNaming].
func namedAfter(member, node string) bool {
	suffix, ok := strings.CutPrefix(asNodeName(member), asNodeName(node))
	return ok && suffix == randomSuffix.FindString(suffix)
}

// couldNameANode reports whether a member's name can be read as some node's. "default"
// is that of a member with no --name.
func couldNameANode(member string) bool {
	return len(validation.IsDNS1123Subdomain(asNodeName(member))) == 0 && member != "default"
}

// sameHost reports whether two names are one host's, with or without its domain.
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

// resembles reports whether one name has the other in it, word for word, as "etcd-cp-3",
// "cp_3" and "cp-3.example.com" have "cp-3".
func resembles(member, node string) bool {
	m, n := words(member), words(node)
	return strings.Contains(m, n) || strings.Contains(n, words(randomSuffix.ReplaceAllString(member, "")))
}

// serial is what tells one machine of a series from the next: all from the first digit
// on, or a short last part, such as Kubernetes adds to a generated name.
var serial = regexp.MustCompile(`-[a-z0-9]{1,5}$|[0-9].*`)

// ofOneSeries reports whether a name has in it what a node's has before its serial, as
// "cp-4" and "etcd-cp-4" have for "cp-3".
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
