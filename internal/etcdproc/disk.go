//go:build linux

package etcdproc

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Files is a part of a member's data, by what is in the files' paths.
type Files string

const (
	// AllFiles is the whole disk.
	AllFiles Files = "/"
	// LogFiles is the write-ahead log. A member that cannot write it goes on
	// answering from memory, and names its last leader.
	LogFiles Files = ".wal"
	// DatabaseFile is the database, as where the log is on another disk.
	DatabaseFile Files = "snap/db"
	// DefragmentedFile is the copy that a defragmentation writes, which then lasts.
	DefragmentedFile Files = "db.tmp"
)

// StallDisk makes each sync of some of a running member's files hang, as on a
// volume that has lost its network. An idle member does not notice.
func (m *Member) StallDisk(files Files) {
	d := m.run.Load().disk
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalled = files
}

// WaitsForDisk reports whether a sync hangs now.
func (m *Member) WaitsForDisk() bool {
	d := m.run.Load().disk
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.held) > 0
}

// disk answers one process's calls of fsync and fdatasync, which the kernel hands
// over as seccomp_unotify(2) describes. That works on any etcd program as it is.
// Nothing is really synced: the page cache outlives a process.
type disk struct {
	calls  *os.File
	server sync.WaitGroup

	mu      sync.Mutex
	stalled Files    // empty for none
	held    []uint64 // the IDs of the calls that hang
}

// notification and response are the kernel's seccomp_notif and seccomp_notif_resp.
type notification struct {
	id        uint64
	thread    uint32
	_         [20]byte
	arguments [6]uint64
}

type response struct {
	id uint64
	_  [16]byte // Zeros are a success.
}

// attach takes over the syncs of the calling thread, and so of the process that it starts.
func (d *disk) attach() error {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FSYNC, Jt: 2},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FDATASYNC, Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return fmt.Errorf("install a seccomp filter: %w", errno)
	}
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return err
	}
	d.calls = os.NewFile(fd, "seccomp")
	d.server.Go(d.serve)
	return nil
}

// serve returns when d is closed.
func (d *disk) serve() {
	_ = testutil.Must(d.calls.SyscallConn()).Read(func(fd uintptr) (done bool) {
		for waits(fd) {
			var call notification
			// It fails if a signal has interrupted the call, which then comes again.
			if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call))); errno == 0 && !d.hold(call) {
				succeed(fd, call.id)
			}
		}
		return false
	})
}

func waits(fd uintptr) bool {
	polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(polled, 0); err == nil && polled[0].Revents != unix.POLLERR { // Both mean a signal.
			return polled[0].Revents&unix.POLLIN != 0
		}
	}
}

func (d *disk) hold(call notification) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stalled == "" {
		return false
	}
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", call.thread, call.arguments[0]))
	if !strings.Contains(path, string(d.stalled)) {
		return false
	}
	d.held = append(d.held, call.id)
	return true
}

func (d *disk) resume() {
	d.mu.Lock()
	defer d.mu.Unlock()
	_ = testutil.Must(d.calls.SyscallConn()).Control(func(fd uintptr) { // It fails if the process has gone.
		for _, id := range d.held {
			succeed(fd, id)
		}
	})
	d.stalled, d.held = "", nil
}

func succeed(fd uintptr, id uint64) {
	for errno := unix.EINTR; errno == unix.EINTR; {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&response{id: id})))
	}
}

func (d *disk) close() {
	_ = d.calls.Close()
	d.server.Wait()
}
