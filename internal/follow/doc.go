// Package follow decides how a copy of one collection is kept current, and when it is
// known to be. Like package state it has no clock, lock, goroutine or I/O: a loop in
// package apiclient tells it the time and what has happened, and does what it says.
//
// It has one rule: the copy may be read only on a [Proof] that is younger than the bound.
// Silence proves nothing. Two things do:
//
//   - A whole list.
//   - A watch that has reached a mark. A mark is the version of a consistent list that
//     matches nothing. An API server sends a bookmark about 2 s before a watch's time is
//     up, so a mark is taken shortly before that.
//
// A restore uses versions again, so a version means something only in the history that
// gave it. A watch goes on from the position only if that was confirmed a moment ago, too
// recently for a restore to have come in between. Otherwise it is a replay: it begins just
// before the last change, which must come again unaltered, as Raft matches the entry
// before those that it appends. With no such change there is a new list.
//
// The newest object of a list cannot stand in for that change. The list also reflects the
// deletions after that object, and a restore could undo those unseen.
package follow
