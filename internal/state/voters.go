package state

import "slices"

// This file decides which voter serves a call that names no member.

func (v *View) bestVoter(tried []ID) *LinkView {
	var best *LinkView
	for i := range v.Members {
		l := &v.Members[i]
		if !l.Serving() || l.Facts.Learner || v.isStray(l) || slices.Contains(tried, l.ID) {
			continue
		}
		if best == nil || l.merit() > best.merit() {
			best = l
		}
	}
	return best
}

// merit ranks voters. Each quality outweighs all those after it.
func (l *LinkView) merit() (merit int) {
	for _, has := range [...]bool{
		l.Standing != Overdue && !l.Defragmenting,
		l.Facts.Leader != 0,
		l.Standing == Responsive,
		l.Facts.Leader == l.Facts.ID, // The leader saves a hop.
	} {
		merit *= 2
		if has {
			merit++
		}
	}
	return merit
}

// isStray reports whether a member belongs to another etcd cluster than ours.
func (v *View) isStray(l *LinkView) bool {
	return l.Facts.ClusterID != 0 && l.Facts.ClusterID != v.etcdClusterID
}

// HasLeader reports whether a serving voter last said that it had a leader.
func (v *View) HasLeader() bool {
	best := v.bestVoter(nil)
	return best != nil && best.Facts.Leader != 0
}
