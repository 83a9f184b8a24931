package testutil

import "syscall"

// dataParent returns a file system in memory for etcd's data, or "" for the usual
// temporary folder if there is none with room. Reads wait for etcd's commits, and
// even with no fsync a busy disk can hold one up for longer than a test's timeouts.
func dataParent() string {
	const memory, room, writable = "/dev/shm", 2 << 30, 2
	var stat syscall.Statfs_t
	if syscall.Statfs(memory, &stat) != nil || syscall.Access(memory, writable) != nil || float64(stat.Bavail)*float64(stat.Bsize) < room {
		return ""
	}
	return memory
}
