//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// crashEtcd kills the members on the nodes, and returns when it did so. They stay
// dead until the test ends: their pods remain, but etcd exits at each restart
// for want of its peer key, before it listens on any port.
func crashEtcd(t *testing.T, nodes ...*node) time.Time {
	t.Helper()
	var pids []int
	for _, n := range nodes {
		pids = append(pids, n.etcdPID(t))
		key := filepath.Join(n.files, "pki/etcd/peer.key")
		must(t, "hide the peer key", os.Rename(key, key+".hidden"))
		t.Cleanup(func() { must(t, "put the peer key back", os.Rename(key+".hidden", key)) })
	}
	for _, pid := range pids {
		must(t, "kill etcd", syscall.Kill(pid, syscall.SIGKILL))
	}
	return time.Now()
}

// switchOff kills all that runs on the node, for good.
func (n *node) switchOff(t *testing.T) {
	t.Helper()
	// The kubelet or containerd may start a process before they die.
	for running := n.processes(t); len(running) > 0; running = n.processes(t) {
		for pid := range running {
			_ = syscall.Kill(pid, syscall.SIGKILL) // It may have ended.
		}
	}
}

func (n *node) etcdPID(t *testing.T) int {
	t.Helper()
	for pid, command := range n.processes(t) {
		if command == "etcd" {
			return pid
		}
	}
	t.Fatalf("no etcd runs on %s", n.name)
	return 0
}

// processes returns the commands that run in the node's network namespace, by process ID.
func (n *node) processes(t *testing.T) map[int]string {
	t.Helper()
	network, err := os.Stat("/run/netns/" + n.name)
	must(t, "find the node's network", err)
	entries, err := os.ReadDir("/proc")
	must(t, "list the processes", err)
	found := map[int]string{}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// Both reads fail if the process has just ended, and then nothing matches.
		command, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "comm"))
		its, _ := os.Stat(filepath.Join("/proc", entry.Name(), "ns/net"))
		if os.SameFile(its, network) {
			found[pid] = strings.TrimSpace(string(command))
		}
	}
	return found
}
