package testutil

import (
	"fmt"
	"path/filepath"
	"slices"

	"go.etcd.io/etcd/server/v3/storage/wal"
)

// Flags are the part of etcd's command line that says which cluster a member belongs to.
type Flags struct {
	// Name and Token default to the rig's.
	Name, Token    string
	InitialCluster string
	// Existing is set for --initial-cluster-state=existing.
	Existing bool
}

// Run makes one attempt to start a stopped member, as a command line would, and does not wait until it serves.
func (m *Member) Run(flags Flags) error {
	if flags.Existing && !wal.Exist(filepath.Join(m.dataDir(), "member", "wal")) {
		if !m.listed() {
			return fmt.Errorf("no running member lists %s: add the member first", m.PeerURL())
		}
		// etcd would panic at the leader's first heartbeat, and an embedded member shares our process.
		if m.listedAsStarted() {
			return fmt.Errorf("the member at %s has lost its data: remove it and add it again", m.PeerURL())
		}
	}
	return m.launchWith(flags)
}

// Relaunch stops a member that has started before, starts it again, and does not wait until it serves.
func (m *Member) Relaunch() error {
	m.Stop()
	return m.Run(Flags{InitialCluster: foundersOf([]*Member{m}), Existing: true})
}

// SetVolume has a stopped member keep its data under a name from now on. That data lasts as long as the cluster.
func (m *Member) SetVolume(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.volume = name
}

func (m *Member) listedAsStarted() bool {
	if server := m.etcd.bestInformed(); server != nil {
		for _, listed := range server.Cluster().Members() {
			if slices.Contains(listed.PeerURLs, m.PeerURL()) {
				return listed.IsStarted()
			}
		}
	}
	return false
}
