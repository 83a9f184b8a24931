package state

import "slices"

// This file decides which voter serves a call that names no member.

func (v *View) bestVoter(tried []ID) *LinkView {
	var best *LinkView
	leader, most := v.leader(), 0
	for i := range v.Members {
		l := &v.Members[i]
		if !l.Serving() || l.Facts.Learner || v.isStray(l) || slices.Contains(tried, l.ID) {
			continue
		}
		if merit := v.merit(l, leader); best == nil || merit > most {
			best, most = l, merit
		}
	}
	return best
}

// merit ranks voters. Each quality outweighs all those after it.
func (v *View) merit(l *LinkView, leader uint64) (merit int) {
	for _, has := range [...]bool{
		l.Facts.Listing == Listed,
		l.Standing != Overdue && !v.defragments(l),
		!l.Facts.Leaderless,
		l.Standing == Responsive,
		leader != 0 && l.Facts.ID == leader, // The leader saves a hop.
	} {
		merit *= 2
		if has {
			merit++
		}
	}
	return merit
}

// leader returns the leader of the latest term, or 0 if no member has named it.
func (v *View) leader() (leader uint64) {
	var term uint64
	for i := range v.Members {
		switch l := &v.Members[i]; {
		case !l.Serving(), l.Facts.Leaderless, v.isStray(l):
		case l.Facts.Term > term, l.Facts.Term == term && leader == 0:
			term, leader = l.Facts.Term, l.Facts.Leader
		}
	}
	return leader
}

// defragments reports whether a link's member is being defragmented, through
// this link or another.
func (v *View) defragments(l *LinkView) bool {
	for i := range v.Members {
		if other := &v.Members[i]; other.Defragmenting && (other == l || l.Facts.ID != 0 && other.Facts.ID == l.Facts.ID) {
			return true
		}
	}
	return false
}

// linkTo returns a link on which a member has reported its ID, one that serves
// if there are several, or nil.
func (v *View) linkTo(id uint64) (found *LinkView) {
	for i := range v.Members {
		if l := &v.Members[i]; l.Facts.ID == id && (found == nil || !found.Serving() && l.Serving()) {
			found = l
		}
	}
	return found
}

// isStray reports whether a member belongs to another etcd cluster than ours.
func (v *View) isStray(l *LinkView) bool {
	return l.Facts.ClusterID != 0 && l.Facts.ClusterID != v.EtcdClusterID
}

// HasLeader reports whether a serving voter last said that it had a leader.
func (v *View) HasLeader() bool {
	best := v.bestVoter(nil)
	return best != nil && !best.Facts.Leaderless
}
