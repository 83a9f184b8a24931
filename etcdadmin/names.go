package etcdadmin

import (
	"cmp"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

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
