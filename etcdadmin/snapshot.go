package etcdadmin

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/vote"
)

var errSnapshotDamaged = errors.New("the data does not match etcd's checksum, so it is damaged or cut short")

// SnapshotOption changes a default of [Admin.Snapshot].
type SnapshotOption func(*snapshotCopier)

// WithProgress has report called after each write, on the goroutine that called
// [Admin.Snapshot], with the bytes written so far and the expected total. That
// is an estimate, from the size of the member's database a moment earlier, and
// never less than written. The last call of a snapshot that succeeds has the
// two equal.
func WithProgress(report func(written, total int64)) SnapshotOption {
	return func(c *snapshotCopier) {
		if report != nil {
			c.progress = report
		}
	}
}

// SnapshotResult describes a snapshot that was written and verified.
type SnapshotResult struct {
	// Member is where it came from, as inspected beforehand.
	Member Member
	// Size is the number of bytes written, with the checksum.
	Size int64
	// Linearizable is set if a quorum confirmed that the snapshot holds every
	// write acknowledged before the call. Otherwise it may lack some.
	Linearizable bool
}

// Snapshot streams a copy of the database to w, in the format that "etcdutl
// snapshot restore" reads, and verifies its trailing checksum. After an error,
// discard whatever was written. A snapshot holds every Secret of the cluster.
//
// It reads from the Healthy voter that has applied the most. If there is none,
// as without a quorum, it reads from the member that has applied the most of
// those that answer, leaving out any that is known to be corrupt or to belong
// to another cluster. Without a quorum etcd cannot list CORRUPT alarms. Unless
// most of the nodes that answer are of one cluster, the error is an
// [UnsafeError].
//
// The pool's EtcdTimeout bounds each chunk, and only ctx bounds the whole. While
// another snapshot or a defragmentation of the cluster lasts, the error is a
// [NotYetError]. Other changes go on meanwhile.
func (a *Admin) Snapshot(ctx context.Context, key types.NamespacedName, w io.Writer, options ...SnapshotOption) (SnapshotResult, error) {
	const change = "take a snapshot of etcd"
	copier := snapshotCopier{progress: func(int64, int64) {}}
	for _, option := range options {
		option(&copier)
	}
	turn := a.newTurn(key, change, databaseTurn)
	defer turn.end()
	report, err := turn.inspect(ctx)
	if err != nil {
		return SnapshotResult{}, err
	}
	if !report.outnumbersForeigners() {
		return SnapshotResult{}, &UnsafeError{Name: key.String(), Change: change, Reason: "the nodes that answer may be of another etcd cluster; stop the foreign etcd or take its node out of the route"}
	}
	m, found := snapshotSource(report)
	if !found {
		return SnapshotResult{}, &UnsafeError{Name: key.String(), Change: change, Reason: "every member is silent, corrupt or of another cluster; bring a sound one back first"}
	}
	client, err := a.pool.EtcdMember(ctx, key, m.Node)
	if err != nil {
		return SnapshotResult{}, err
	}
	result := SnapshotResult{Member: m}
	if report.Quorum {
		// A member answers a linearizable call only once it has caught up.
		bounded, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), m.Latency+minorityGraces*a.grace)
		_, err := client.MemberList(bounded)
		cancel()
		result.Linearizable = err == nil
	}

	ctx, cancel := context.WithCancel(ctx) // Closing the reader does not end the stream.
	defer cancel()
	stream, err := client.SnapshotWithVersion(ctx)
	if err == nil {
		defer func() { _ = stream.Snapshot.Close() }()
		result.Size, err = copier.copy(w, stream.Snapshot, m.DBSize+sha256.Size)
	}
	if err != nil {
		return SnapshotResult{}, fmt.Errorf("cluster %s: the snapshot of etcd member %s failed after %d bytes; discard them and take another: %w", key, m.label(), result.Size, err)
	}
	return result, nil
}

// outnumbersForeigners reports whether the members that answered for the report's
// cluster are more than the nodes of all other etcd clusters together. It is
// true if no node is of another cluster.
func (r Report) outnumbersForeigners() bool {
	foreign := map[string]bool{}
	for _, d := range r.Disagreements {
		// Suppose that the real cluster is down and a stray one answers. The report
		// then describes the stray one, and only two things give that away: it has
		// a quorum but the pool confirms no list through it, and the real
		// cluster's nodes have no member. So those nodes count against it.
		if d.Kind == ClusterIDMismatch || d.Kind == NodeWithoutMember && r.Quorum && !r.Linearizable {
			foreign[d.Node] = true
		}
	}
	// A report does not hold the IDs of other clusters, so they vote as one.
	const own, other uint64 = 1, 2
	votes := slices.Repeat([]uint64{other}, len(foreign))
	for _, m := range r.Members {
		if m.Answered && !foreign[m.Node] {
			votes = append(votes, own)
		}
	}
	// As the incumbent, the other side wins a tie.
	return len(foreign) == 0 || vote.Count(other, votes).Winner == own
}

// snapshotSource chooses the member to read from.
func snapshotSource(r Report) (best Member, found bool) {
	sound := func(m Member) bool { return m.Health == Healthy && !m.Learner }
	for _, m := range r.Members {
		foreign := slices.ContainsFunc(r.Disagreements, func(d Disagreement) bool { return d.Kind == ClusterIDMismatch && d.Node == m.Node })
		if !m.Answered || foreign || slices.Contains(m.Alarms, AlarmCorrupt) {
			continue
		}
		better := sound(m)
		if sound(m) == sound(best) { // A tie spares the leader.
			better = m.RaftAppliedIndex > best.RaftAppliedIndex || m.RaftAppliedIndex == best.RaftAppliedIndex && best.ID == r.Leader
		}
		if better || !found {
			best, found = m, true
		}
	}
	return best, found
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
