package etcdadmin

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/types"
)

var errSnapshotDamaged = errors.New("the data does not match etcd's checksum, so it is damaged or cut short")

// SnapshotOption changes a default of [Admin.Snapshot].
type SnapshotOption func(*snapshotRequest)

type snapshotRequest struct {
	snapshotCopier
	// from is nil unless the caller has chosen the member.
	from *uint64
}

// WithProgress has report called after each write, on the goroutine that called
// [Admin.Snapshot], with the bytes written so far and the expected total. That
// is an estimate, from the size of the member's database a moment earlier, and
// never less than written. The last call of a snapshot that succeeds has the
// two equal.
func WithProgress(report func(written, total int64)) SnapshotOption {
	return func(r *snapshotRequest) {
		if report != nil {
			r.progress = report
		}
	}
}

// FromMember takes the snapshot from the member with this ID, and from no other. It
// only has to answer: it may be corrupt, differ from the others, or be on one side of
// a split. The result is then not Linearizable.
func FromMember(id uint64) SnapshotOption { return func(r *snapshotRequest) { r.from = &id } }

// SnapshotResult describes a snapshot that was written and verified.
type SnapshotResult struct {
	// Member is where it came from, as inspected beforehand.
	Member Member
	// Size is the number of bytes written, with the checksum.
	Size int64
	// Revision is the member's revision just before the snapshot began. The snapshot
	// holds every revision up to it and, on a busy cluster, a few later ones.
	Revision int64
	// Linearizable is set if a quorum confirmed that the snapshot holds every
	// write acknowledged before the call. Otherwise it may lack some.
	Linearizable bool
	// CrossChecked is set if another member has the same hash of its data. Otherwise there
	// was none to compare with, and damage that etcd has not noticed may be in the snapshot.
	CrossChecked bool
}

// Snapshot streams a copy of the database to w, in the format that "etcdutl
// snapshot restore" reads, and verifies its trailing checksum. After an error,
// discard whatever was written. A snapshot holds every Secret of the cluster.
//
// It reads from the Healthy voter that has applied the most. If there is none,
// as without a quorum, it reads from the member that has applied the most of
// those that answer. It passes over any that has a CORRUPT alarm, or whose data
// differs from the others'. That shows in their revisions and hashes, and in this
// Admin's latest [Admin.Verify]. A database of up to 100 MiB is hashed afresh. For a
// larger one that would hold up writes, so the hashes from its last compaction serve.
// At most one member that has none, as just after a restart, is hashed all the same.
//
// The error is an [UnsafeError] if no member is left, or if it is not known which
// etcd is the cluster's. [FromMember] then lets the caller choose.
//
// The pool's EtcdTimeout bounds each chunk, and only ctx bounds the whole. While
// another snapshot or a defragmentation of the cluster lasts, the error is a
// [NotYetError]. Other changes go on meanwhile.
func (a *Admin) Snapshot(ctx context.Context, key types.NamespacedName, w io.Writer, options ...SnapshotOption) (SnapshotResult, error) {
	c := &operation{admin: a, key: key, what: "take a snapshot of etcd"}
	request := snapshotRequest{snapshotCopier: snapshotCopier{progress: func(int64, int64) {}}}
	for _, option := range options {
		option(&request)
	}
	turn := a.newTurn(key, c.what, databaseTurn)
	defer turn.end()
	report, err := turn.inspect(ctx)
	if err != nil {
		return SnapshotResult{}, err
	}
	source, err := c.snapshotSource(ctx, report, request.from)
	if err != nil {
		return SnapshotResult{}, err
	}
	m := source.member
	client, err := a.pool.EtcdMember(ctx, key, m.Node)
	if err != nil {
		return SnapshotResult{}, err
	}
	status, err := statusOf(ctx, client, report, m)
	if err != nil {
		return SnapshotResult{}, c.failed(err)
	}
	// A Healthy voter has caught up with a quorum since the call began.
	result := SnapshotResult{
		Member: m, Revision: status.Header.GetRevision(), CrossChecked: source.crossChecked,
		Linearizable: report.Linearizable && m.isHealthyVoter() && source.sound,
	}

	ctx, cancel := context.WithCancel(ctx) // Closing the reader does not end the stream.
	defer cancel()
	stream, err := client.SnapshotWithVersion(ctx)
	if err == nil {
		defer func() { _ = stream.Snapshot.Close() }()
		result.Size, err = request.copy(w, stream.Snapshot, m.DBSize+sha256.Size)
	}
	if err != nil {
		return SnapshotResult{}, fmt.Errorf("cluster %s: the snapshot of etcd member %s failed after %d bytes; discard them and take another: %w", key, m.label(), result.Size, err)
	}
	return result, nil
}

type snapshotCopier struct {
	progress func(written, total int64)
}

// copy passes the stream on, and checks that it ends with the SHA-256 of the rest.
func (c snapshotCopier) copy(w io.Writer, stream io.Reader, expected int64) (written int64, err error) {
	hash := sha256.New()
	buffer := make([]byte, sha256.Size+32<<10)
	held := 0 // bytes at the buffer's start that may be the checksum
	for {
		n, readErr := stream.Read(buffer[held:])
		if n > 0 {
			took, err := w.Write(buffer[held : held+n])
			written += int64(took)
			if err == nil && took < n {
				err = io.ErrShortWrite
			}
			if err != nil {
				return written, fmt.Errorf("writing to the destination: %w", err)
			}
			c.progress(written, max(written, expected))
			data := max(0, held+n-sha256.Size)
			hash.Write(buffer[:data])
			held = copy(buffer, buffer[data:held+n])
		}
		if readErr == io.EOF { // Not errors.Is: a broken connection may wrap one.
			break
		}
		if readErr != nil {
			return written, fmt.Errorf("reading from etcd: %w", readErr)
		}
	}
	if !bytes.Equal(buffer[:held], hash.Sum(nil)) {
		return written, errSnapshotDamaged
	}
	if written < expected {
		c.progress(written, written)
	}
	return written, nil
}
