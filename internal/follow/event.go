package follow

import (
	"strconv"
	"time"
)

// A Job names one list, mark or watch. It is never used again, and [Machine.Step] drops
// the events of a job that has ended or was cancelled.
type Job uint64

// An Event is something that has happened.
type Event interface{ event() }

// Tick says that the time of [Machine.Deadline] may have come.
type Tick struct{}

// Connected says that a new connection serves. The new credentials may have permissions that the old credentials
// lacked, so this event ends a backoff.
type Connected struct{}

// Disconnected says that the connection has broken. It is not sent for a rotation of credentials, since a watch then
// runs to its end on the old connection.
type Disconnected struct{}

// Awaited says that a reader waits for a proof that covers its client's writes.
type Awaited struct{ Writes Writes }

// Answered is the result of a list or a mark.
type Answered struct {
	Job     Job
	Version string
}

// Opened says when a watch's response began.
type Opened struct {
	Job Job
	At  time.Time
}

// Changed is a watch's event about an object.
type Changed struct {
	Job Job
	Change
}

// A Change is what is remembered of an event about an object.
type Change struct {
	Version string
	// Digest is a hash of the event's type and the whole object.
	Digest uint64
}

// Bookmarked says that a watch has sent all changes up to a version.
type Bookmarked struct {
	Job     Job
	Version string
}

// Ended says that a job has failed, or that the server has ended a watch.
type Ended struct {
	Job Job
	// Err is nil for a watch that has ended with no error.
	Err error
	// Unreached is set if Err is a connection error, and TooLarge if its cause is a limit on size.
	Unreached, TooLarge bool
	// Unresumable is set if another watch from the same version would meet the same error.
	Unresumable bool
}

// Rejected says that the copy has failed to store something that was delivered to it.
type Rejected struct{ Err error }

func (Tick) event()         {}
func (Connected) event()    {}
func (Disconnected) event() {}
func (Awaited) event()      {}
func (Answered) event()     {}
func (Opened) event()       {}
func (Changed) event()      {}
func (Bookmarked) event()   {}
func (Ended) event()        {}
func (Rejected) event()     {}

// An Action is something to do.
type Action interface{ action() }

// List asks for the whole collection.
type List struct{ Job Job }

// Mark asks for the server's current version, which a consistent list that matches no object returns.
type Mark struct{ Job Job }

// Watch asks for the changes after a version. The server is to end it after Life.
type Watch struct {
	Job  Job
	From string
	Life time.Duration
}

// Cancel ends a job.
type Cancel struct{ Job Job }

// Deliver says to store in the copy the list or the change that this step's event has reported. The machine never sees
// the objects, so the loop must keep them until the step returns.
type Deliver struct{}

// Publish gives readers the proof, once the copy has stored all that was delivered. If the proof is zero, Err may say
// why. Publish is always the last action of its step.
type Publish struct {
	Proof Proof
	Err   error
}

// ReportPolling says that only repeated lists keep the copy current, and why. A machine returns it at most once.
type ReportPolling struct{ Cause string }

func (List) action()          {}
func (Mark) action()          {}
func (Watch) action()         {}
func (Cancel) action()        {}
func (Deliver) action()       {}
func (Publish) action()       {}
func (ReportPolling) action() {}

// A Proof says how current a copy is. The zero Proof says that it may not be read.
type Proof struct {
	// At is a time such that the copy has every write that was acknowledged before it.
	At time.Time
	// Version is a version up to which every change is in the copy, or 0.
	Version uint64
}

// Writes sums up a client's own writes to a collection. The zero value stands for none.
type Writes struct {
	// Latest is when the latest write ended, and Version is the highest version that any write has returned.
	Latest  time.Time
	Version uint64
	// LatestUnversioned is when the latest write with an unknown version ended.
	LatestUnversioned time.Time
}

// With returns w plus a write that finished at the time ended. version is empty if it is not known.
func (w Writes) With(ended time.Time, version string) Writes {
	w.Latest, w.Version = ended, max(w.Version, number(version))
	if number(version) == 0 {
		w.LatestUnversioned = ended
	}
	return w
}

// Allows reports whether the copy may serve a read that must see every write from before since, and also the client's
// own writes, which own sums up.
func (p Proof) Allows(since time.Time, own Writes) bool {
	return !p.At.IsZero() && !p.At.Before(since) && p.covers(own)
}

func (p Proof) covers(w Writes) bool {
	return !p.At.Before(w.Latest) || !p.At.Before(w.LatestUnversioned) && p.Version >= w.Version
}

// number returns 0 for a version that is not a number, as an aggregated API's may be.
func number(version string) uint64 {
	n, err := strconv.ParseUint(version, 10, 64)
	if err != nil {
		return 0
	}
	return n
}
