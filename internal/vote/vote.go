// Package vote decides which etcd cluster a set of members belongs to, when they
// report different cluster IDs. There is one way to count. How large a win must
// be depends on what it decides, and is left to the caller.
package vote

// Result is the outcome of a vote.
type Result struct {
	// Winner is the cluster ID with the most votes.
	Winner uint64
	// For counts the votes for Winner, and Against those for any other ID.
	For, Against int
}

// Count counts the cluster IDs that members have reported. A 0 stands for a
// member that has reported none. A tie goes to the incumbent, which may be 0,
// and then to the ID that comes first.
func Count(incumbent uint64, reported []uint64) Result {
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
	return Result{Winner: winner, For: votes[winner], Against: cast - votes[winner]}
}
