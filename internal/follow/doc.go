// Package follow decides how a copy of one collection is kept current, and when the copy is known to be current. Like
// package state it has no clock, lock, goroutine or I/O: a loop in package apiclient tells it the time and what has
// happened, and does what it says.
//
// It has one rule: the copy may be read only while there is a [Proof] that is younger than [Timings.Bound]. A silent
// watch proves nothing. Two things give a proof:
//
//   - A whole list.
//   - A watch that has reached a mark. A mark is the server's current version. It is taken with a consistent list that
//     matches no object, and so is cheap. A watch reaches the mark when it sends a change or a bookmark at that version
//     or later. An API server sends a bookmark about 2 s before a watch's time is up, so a mark is taken shortly before
//     that.
//
// A restored cluster reuses versions, so a version has meaning only in the history that gave it. The position is the
// version up to which all changes have been delivered. A new watch starts from the position only if a list or a mark
// has confirmed the position so recently that no restore can have happened since. Otherwise the watch is a replay: it
// starts just before the last change, and the server must send that change again unaltered. Raft does the same when it
// matches the entry before the entries that it appends. If no last change is known, the collection is listed again.
//
// The last change always comes from a watch. The newest object of a list cannot stand in for it. The list also reflects
// the deletions that came after that object, and a restore could undo those deletions without being noticed.
package follow
