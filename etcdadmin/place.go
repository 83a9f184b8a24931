package etcdadmin

import (
	"slices"
	"strings"
)

// This file finds out which member each node leads to. A member is one member
// by its ID, however many nodes lead to it, as its pod's and its address's may.

// place puts members on nodes: by the ID reported now or last, then by name,
// and then by address.
func (j *judgement) place() {
	j.on, j.leadsTo = make([]*nodeFindings, len(j.Members)), map[*nodeFindings]*Member{}
	for i := range j.Members {
		for k := range j.nodes {
			if n := &j.nodes[k]; n.id == j.Members[i].ID {
				j.put(i, n)
			}
		}
	}
	j.placeByName()

	// A silent node may be a second way to a member that has its place already.
	for k := range j.nodes {
		n := &j.nodes[k]
		if j.leadsTo[n] != nil || n.status != nil || n.leftOut() {
			continue
		}
		var candidates []int
		for i := range j.Members {
			if m := &j.Members[i]; j.on[i] != nil && j.isNamedAfter(*m, n.name) || m.hasAddress(n.name) {
				candidates = append(candidates, i)
			}
		}
		if len(candidates) == 1 {
			j.put(candidates[0], n)
		}
	}

	// Where nothing listens, there is no member that answers elsewhere.
	for i, best := range j.on {
		for n, m := range j.leadsTo {
			if m == &j.Members[i] && refused(n.statusErr) && best.in(j.ClusterID) {
				delete(j.leadsTo, n)
			}
		}
	}
}

// placeByName places the members that have no node yet. A node that answers for
// this cluster has said who is on it. One that answers for another is where its
// namesake ought to be.
func (j *judgement) placeByName() {
	type match struct {
		member int
		node   *nodeFindings
	}
	var matches []match
	for i := range j.Members {
		if j.on[i] != nil || j.Members[i].Name == "" {
			continue
		}
		for k := range j.nodes {
			if n := &j.nodes[k]; !n.in(j.ClusterID) && !n.leftOut() && j.leadsTo[n] == nil && j.isNamedAfter(j.Members[i], n.name) {
				matches = append(matches, match{i, n})
			}
		}
	}
	for _, m := range matches {
		if !slices.ContainsFunc(matches, func(rival match) bool { return rival != m && (rival.member == m.member || rival.node == m.node) }) {
			j.put(m.member, m.node)
		}
	}
}

// put records that a node leads to a member. The member is on the node that
// tells the most about it and, of equals, on the one that it is named after, or else
// on its own address.
func (j *judgement) put(member int, n *nodeFindings) {
	m, rival := &j.Members[member], j.on[member]
	j.leadsTo[n] = m
	isItsOwn := j.isNamedAfter(*m, n.name) || m.hasAddress(n.name) && (rival == nil || !j.isNamedAfter(*m, rival.name))
	if rival == nil || j.evidence(n) > j.evidence(rival) || j.evidence(n) == j.evidence(rival) && isItsOwn {
		j.on[member] = n
	}
}

// evidence ranks what nodes tell about their member.
func (j *judgement) evidence(n *nodeFindings) int {
	switch {
	case n.in(j.ClusterID):
		return 2
	case n.status != nil, refused(n.statusErr):
		return 1
	default:
		return 0
	}
}

// hasAddress reports whether one of the member's client URLs is at "host:port".
func (m *Member) hasAddress(address string) bool {
	return slices.ContainsFunc(m.ClientURLs, func(url string) bool { return strings.TrimPrefix(url, "https://") == address })
}
