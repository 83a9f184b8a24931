package rules

// This file decides whether etcd is still the same: which cluster its members belong to (CountVotes), and whether a
// watch may resume. A watch must not resume after a restore, even if new writes have since taken the revision past its
// old value. There are two checks for such a restore.
//
// The first check is on the raft log. Call the log's index minus the revision the surplus. Each new revision adds an
// entry to the log, and some entries make no revision, so the surplus never falls in normal operation. A restore keeps
// the revision and begins a new log, which makes the surplus fall by about the revision.
//
// If etcd had been restored before, the surplus is already low, and another restore need not lower it. So there is a
// second check. The watch remembers one recent event, called its anchor, and the member must still have that event
// unaltered.

// LogPosition is what a member's status says of its log. It is zero if the member gave none.
type LogPosition struct {
	// The member reads Revision first, so Revision may be older than the log indexes Applied and Committed.
	Revision, Applied, Committed int64
}

// A Landmark is a revision, and a lower bound on the surplus that the log has at any later revision.
type Landmark struct {
	revision, surplus int64
	known             bool
}

// LandmarkOf makes a Landmark from two positions of one member. second must be requested after first has arrived. Then
// first's index was read before second's revision, so their difference cannot overstate the surplus.
func LandmarkOf(first, second LogPosition) Landmark {
	return Landmark{revision: second.Revision, surplus: first.Applied - second.Revision, known: first.Applied > 0 && second.Applied > 0}
}

// A Match says whether a member has a watch's anchor.
type Match int

const (
	// MatchUnknown means that there is no anchor, or that it has been compacted, or that we may not read it.
	MatchUnknown Match = iota
	// Matches means that the member has the event exactly as the watch saw it.
	Matches
	// Differs means that the member's history lacks the event.
	Differs
)

// Resumption is what is known of a member on which a watch stream is about to resume.
type Resumption struct {
	Landmark Landmark
	Now      LogPosition
	// Reached is the highest revision up to which any watch on the stream believes that it has seen all events.
	Reached int64
	// AnchorRevision is 0 if there is no anchor.
	AnchorRevision int64
	Anchor         Match
	// Delivered says whether the member has the latest event that a watch received, if that event is not the anchor.
	Delivered Match
}

// Refusal returns why the stream must end, or nil if it may resume.
func (r Resumption) Refusal(s Scope) *Error {
	l, now := r.Landmark, r.Now
	logsCompare := l.known && now.Committed > 0
	switch {
	case r.Anchor == Differs, r.Delivered == Differs, logsCompare && now.Revision > l.revision && now.Committed-now.Revision < l.surplus:
		return s.EtcdRestored()
	case r.Anchor == Matches && r.AnchorRevision >= r.Reached:
		return nil
	case logsCompare && l.surplus >= -1:
		// A surplus this high means that etcd had not been restored before the landmark. A restore since then would
		// have lowered the surplus, which the first case checks.
		return nil
	case now.Revision > 0 && now.Revision <= r.Reached:
		// The member is not past the revision that the watches have reached, so it may just be lagging. If etcd was
		// restored, package state sees that the revision has gone backwards, and ends the stream.
		return nil
	default:
		return s.StartsAfresh("etcd may have been restored from a snapshot while the watch was interrupted, and nothing shows that it was not: read afresh, and watch from there")
	}
}

// Vote says which etcd cluster a set of members belongs to, when they report different cluster IDs. The caller decides
// how many votes the winner needs, because that depends on what the result is used for.
type Vote struct {
	// Winner is the cluster ID with the most votes.
	Winner uint64
	// For counts the votes for Winner, and Against those for any other ID.
	For, Against int
}

// CountVotes counts the cluster IDs that members have reported. A 0 stands for a
// member that has reported none. A tie goes to the incumbent, which may be 0,
// and then to the ID that comes first.
func CountVotes(incumbent uint64, reported []uint64) Vote {
	votes, cast := map[uint64]int{}, 0
	for _, id := range reported {
		if id != 0 {
			votes[id]++
			cast++
		}
	}
	winner := incumbent
	for _, id := range reported {
		if votes[id] > votes[winner] {
			winner = id
		}
	}
	return Vote{Winner: winner, For: votes[winner], Against: cast - votes[winner]}
}
