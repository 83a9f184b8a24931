//go:build linux

package etcdproc

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func (m *Member) database() string { return filepath.Join(m.dataDir(), "member", "snap", "db") }

// Snapshot returns all that a running member has applied, in etcd's format. To give
// it, the member also writes all of that to its database file.
func (m *Member) Snapshot() (data []byte) {
	m.cluster.t.Helper()
	m.cluster.retry("a snapshot of "+m.Name, func(ctx context.Context) error {
		stream, err := m.Admin.SnapshotWithVersion(ctx)
		if err != nil {
			return err
		}
		defer stream.Snapshot.Close()
		data, err = io.ReadAll(stream.Snapshot)
		return err
	})
	return data
}

// Rot changes a value in a running member's file, and no revision, as a bad disk would.
// The value must be long enough to be nowhere else in the file. Until the next write,
// the member may serve a copy from its memory.
func (m *Member) Rot(value string) {
	m.cluster.t.Helper()
	rotten := []byte(value)
	rotten[0] ^= 1
	// A commit that is under way may write a copy of the sound value.
	testutil.Eventually(m.cluster.t, "the value has rotted on "+m.Name, func() error {
		if data := m.Snapshot(); bytes.Contains(data, rotten) && !bytes.Contains(data, []byte(value)) {
			return nil
		}
		m.Freeze()
		defer m.thaw()
		return cmp.Or(overwrite(m.database(), []byte(value), rotten), errors.New("it is not in the file"))
	})
}

func overwrite(path string, old, replacement []byte) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for at := bytes.LastIndex(data, old); at >= 0 && err == nil; at = bytes.LastIndex(data[:at], old) {
		_, err = file.WriteAt(replacement, int64(at))
	}
	return errors.Join(err, file.Close())
}

// LoseWrites restarts a running member without its latest writes, which it still
// takes for applied. So its revision is lower than the others' for good.
func (m *Member) LoseWrites(count int) {
	t := m.cluster.t
	t.Helper()
	m.Snapshot()
	m.Kill()
	db, err := bbolt.Open(m.database(), 0o600, &bbolt.Options{NoSync: true})
	testutil.NoError(t, err)
	testutil.NoError(t, errors.Join(db.Update(func(tx *bbolt.Tx) error {
		revisions := tx.Bucket([]byte("key"))
		var latest [][]byte
		cursor := revisions.Cursor()
		for revision, _ := cursor.Last(); revision != nil && len(latest) < count; revision, _ = cursor.Prev() {
			latest = append(latest, bytes.Clone(revision))
		}
		for _, revision := range latest {
			if err := revisions.Delete(revision); err != nil {
				return err
			}
		}
		return nil
	}), db.Close()))
	m.Start()
}

// ForceNewCluster restarts a member with --force-new-cluster, and isolates it.
// Otherwise it would tell the others that they are removed, and they would exit.
func (m *Member) ForceNewCluster() {
	m.cluster.t.Helper()
	m.Kill()
	m.Isolate()
	m.launch("--force-new-cluster")
	m.AwaitReady()
}

// Restore restarts some members from a snapshot, as a cluster of their own with a
// new ID. It leaves the others alone.
func (c *Cluster) Restore(data []byte, founders ...*Member) {
	c.t.Helper()
	path, token := filepath.Join(c.dir, "snapshot"), rand.Text()
	testutil.NoError(c.t, os.WriteFile(path, data, 0o600))
	for _, m := range founders {
		m.Kill()
		m.Heal()
		testutil.NoError(c.t, os.RemoveAll(m.dataDir()))
		testutil.NoError(c.t, snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath: path, Name: m.Name, OutputDataDir: m.dataDir(), PeerURLs: []string{m.PeerURL()},
			InitialCluster: initialCluster(founders), InitialClusterToken: token,
		}))
	}
	c.found(founders, token)
}
