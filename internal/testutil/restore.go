package testutil

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
)

// Replace swaps the cluster for an empty one with a new cluster ID and new member
// IDs, under the same names and addresses. A non-nil ca replaces the CA too.
func (e *Etcd) Replace(ctx context.Context, ca *CA) error {
	if err := e.wipe(); err != nil {
		return err
	}
	e.mu.Lock()
	e.token = rand.Text()
	if ca != nil {
		e.ca = ca
	}
	e.mu.Unlock()
	if ca != nil {
		e.each(func(m *Member) { m.SetCAs(ca, ca) })
	}
	return e.bootstrap(ctx)
}

// Snapshot returns the current state in etcd's snapshot format.
func (e *Etcd) Snapshot(ctx context.Context) ([]byte, error) {
	leader, err := e.Leader(ctx)
	if err != nil {
		return nil, err
	}
	// A linearizable read makes the member apply all that was acknowledged.
	if _, err := leader.Admin().Get(ctx, "/"); err != nil {
		return nil, fmt.Errorf("read from %s before its snapshot: %w", leader.Name, err)
	}
	stream, err := leader.Admin().SnapshotWithVersion(ctx)
	if err != nil {
		return nil, fmt.Errorf("snapshot %s: %w", leader.Name, err)
	}
	defer func() { _ = stream.Snapshot.Close() }()
	return io.ReadAll(stream.Snapshot)
}

// Restore restarts all members from a snapshot, with etcdutl's code. The revision
// goes back to the snapshot's. The cluster ID stays if the members are still the
// founders. Stop an API server that is stored here first.
func (e *Etcd) Restore(ctx context.Context, data []byte) error {
	if err := e.unpack(data, e.Members()); err != nil {
		return err
	}
	return e.bootstrap(ctx)
}

// RestoreOn starts a cluster with a new ID from a snapshot, on these members alone. The others are stopped and lose
// their data.
func (e *Etcd) RestoreOn(ctx context.Context, data []byte, members []*Member) error {
	e.mu.Lock()
	e.token = rand.Text()
	e.mu.Unlock()
	if err := e.unpack(data, members); err != nil {
		return err
	}
	for _, m := range members {
		if err := m.launch(foundersOf(members), false); err != nil {
			return err
		}
	}
	for _, m := range members {
		if err := m.AwaitReady(ctx); err != nil {
			return err
		}
	}
	return nil
}

// unpack stops and wipes all members, and gives some of them a snapshot's data.
func (e *Etcd) unpack(data []byte, members []*Member) error {
	f := files{dir: e.dir}
	path := f.write("snapshot.db", data)
	if f.err != nil {
		return f.err
	}
	if err := e.wipe(); err != nil {
		return err
	}
	for _, m := range members {
		if err := snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath:        path,
			Name:                m.Name,
			OutputDataDir:       m.dataDir(),
			PeerURLs:            []string{m.PeerURL()},
			InitialCluster:      foundersOf(members),
			InitialClusterToken: e.clusterToken(),
		}); err != nil {
			return fmt.Errorf("restore %s: %w", m.Name, err)
		}
	}
	return nil
}

func (e *Etcd) wipe() error {
	e.each((*Member).Stop)
	for _, m := range e.Members() {
		if err := os.RemoveAll(m.dataDir()); err != nil {
			return err
		}
	}
	return nil
}

func (e *Etcd) clusterToken() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.token
}
