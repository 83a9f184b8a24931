package state

// This file notices a restore of etcd whose writes have passed the old revision.
//
// Each revision takes an entry of the raft log, and other entries make none. So the log's
// index less the revision never falls. A restore keeps the revision and begins a new log,
// which makes it fall by about the revision, and no number of writes brings it back.
// A second restore from the same snapshot or an older one does not make it fall again, so a
// watch also checks its last event.

// LogPosition is what a member's status says of its log. It is zero if the member gave none.
type LogPosition struct {
	// Revision is read first, so it may be from before Applied and Committed.
	Revision, Applied, Committed int64
}

// A Landmark is a revision, and the fewest entries with no revision that lie before the next.
type Landmark struct {
	revision, surplus int64
	known             bool
}

// LandmarkOf takes two positions of one member, the second asked for after the first came.
func LandmarkOf(first, second LogPosition) Landmark {
	return Landmark{revision: second.Revision, surplus: first.Applied - second.Revision, known: first.Applied > 0 && second.Applied > 0}
}

// Continues reports whether the position may be in the log of a landmark. A member that
// has not passed the landmark shows nothing here: it may lag, and its revision is awaited.
func (p LogPosition) Continues(l Landmark) bool {
	return !l.known || p.Committed == 0 || p.Revision <= l.revision || p.Committed-p.Revision >= l.surplus
}

// EtcdRestored returns the error for a stream whose etcd is not the one that it began on.
func (s Scope) EtcdRestored() *Error {
	return s.startsAfresh("etcd was replaced or restored from a snapshot: its revisions and leases no longer hold")
}
