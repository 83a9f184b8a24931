package follow

import (
	"strconv"
	"time"
)

// A Proof says how current a copy is. The zero Proof says that it may not be read.
type Proof struct {
	// At is a time before which every acknowledged write is in the copy.
	At time.Time
	// Version is a version up to which every change is in the copy, or 0.
	Version uint64
}

// Writes sums up a client's own writes to a collection. The zero value stands for none.
type Writes struct {
	// Latest is when the latest ended, and Version the highest version that any has given.
	Latest  time.Time
	Version uint64
	// LatestUnversioned is when the latest ended whose version is not known.
	LatestUnversioned time.Time
}

// With adds a write that has ended at a time. version is empty if it is not known.
func (w Writes) With(ended time.Time, version string) Writes {
	w.Latest, w.Version = ended, max(w.Version, number(version))
	if number(version) == 0 {
		w.LatestUnversioned = ended
	}
	return w
}

// Allows reports whether the copy may serve a read that needs every write from before a
// time, and a client's own.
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
