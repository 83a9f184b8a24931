package etcdadmin

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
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

// WithProgress makes [Admin.Snapshot] call report after each write, on the caller's goroutine, with the bytes
// written so far and the expected total. The total is an estimate, from the size of the member's database a
// moment earlier, and is never less than written. If the snapshot succeeds, the two are equal in the last call.
func WithProgress(report func(written, total int64)) SnapshotOption {
	return func(r *snapshotRequest) {
		if report != nil {
			r.progress = report
		}
	}
}

// FromMember takes the snapshot from the member with this ID, and from no other.
// The member only has to answer: it may be corrupt, differ from the others, or
// be on one side of a split. In those cases the result is not Linearizable.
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
	// CrossChecked is set if another member's data has the same hash as the source's. Otherwise there
	// was no hash to compare with, and damage that etcd has not noticed may be in the snapshot.
	CrossChecked bool
}

// Snapshot streams a copy of the database to w, in the format that "etcdutl
// snapshot restore" reads, and verifies its trailing checksum. After an error,
// discard whatever was written. A snapshot holds every Secret of the cluster.
//
// It reads from the Healthy voter that has applied the most. If there is none, as without a quorum,
// it reads from the member that has applied the most of those that answer. It passes over any
// member that has a CORRUPT alarm, or whose data differs from the others'. It finds differences
// from the members' revisions and hashes, and from this Admin's latest [Admin.Verify]. A database
// of up to 100 MiB is hashed afresh. Hashing a larger database would hold up writes, so the hashes
// that the members stored at the last compaction are used. A member with no stored hash, as just
// after a restart, hashes its data all the same, but at most one member is made to do so.
//
// The error is an [UnsafeError] if no member is left, or if it is not known which
// etcd is the cluster's. [FromMember] then lets the caller choose.
//
// The pool's EtcdTimeout bounds each chunk, and only ctx bounds the whole. While
// another snapshot or a defragmentation of the cluster lasts, the error is a
// [NotYetError]. Other changes go on meanwhile.
func (a *Admin) Snapshot(ctx context.Context, key types.NamespacedName, w io.Writer, options ...SnapshotOption) (SnapshotResult, error) {
	op := &operation{admin: a, key: key, what: "take a snapshot of etcd"}
	request := snapshotRequest{snapshotCopier: snapshotCopier{progress: func(int64, int64) {}}}
	for _, option := range options {
		option(&request)
	}
	turn := a.newTurn(key, op.what, databaseTurn)
	defer turn.end()
	report, err := turn.inspect(ctx)
	if err != nil {
		return SnapshotResult{}, err
	}
	source, err := op.snapshotSource(ctx, report, request.from)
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
		return SnapshotResult{}, op.failed(err)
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
		if readErr == io.EOF { // Not errors.Is: a broken connection's error may wrap io.EOF.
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

// The code below chooses the member that a snapshot comes from.

// hashLimit is the most data that is hashed for a snapshot. A member applies no
// write while it hashes, and this much takes about a tenth of a second.
const hashLimit = 100 << 20

const chooseAMember = "to take it all the same, choose a member (FromMember, or the command's --member)"

// source is the member that a snapshot is read from.
type source struct {
	member Member
	// sound is set if nothing shows that the member's data differs from the cluster's, and
	// crossChecked if another member also has the same hash.
	sound, crossChecked bool
}

// snapshotSource returns the member to read from. If chosen is not nil, that is the member with this ID.
func (op *operation) snapshotSource(ctx context.Context, r Report, chosen *uint64) (source, error) {
	answering := r.answering()
	if chosen != nil {
		switch m := r.memberWithID(*chosen); {
		case m == nil:
			return source{}, op.failed(fmt.Errorf("member %x: %w", *chosen, errNotListed))
		case !m.Answered || r.isForeign(*m):
			return source{}, op.failed(fmt.Errorf("member %s: %w", m.label(), m.Cause))
		}
	} else if doubt := r.snapshotInDoubt(); doubt != "" {
		return source{}, op.unsafe(doubt + "; " + chooseAMember)
	}

	suspects := op.admin.memory.of(op.key).suspects
	candidates := slices.DeleteFunc(slices.Clone(answering), func(m Member) bool { return slices.Contains(m.Alarms, AlarmCorrupt) || suspects.include(r, m) })
	compared := op.admin.compareLightly(ctx, op.key, r, candidates)
	// If some members are damaged, a member that was not compared is not a safe source either. That includes
	// every learner: learners are never compared, and may have got their data from a damaged member.
	if agreeing := compared.agreeing(); len(agreeing) < len(compared.positions) {
		candidates = slices.DeleteFunc(candidates, func(m Member) bool {
			_, hashed := compared.digests[m.ID]
			return !slices.Contains(agreeing, m.ID) || !hashed && len(compared.digests) > 0
		})
	} else if len(candidates) < len(answering) {
		candidates = slices.DeleteFunc(candidates, func(m Member) bool { return m.Learner })
	}
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return source{}, ctx.Err()
	case ctx.Err() != nil:
		return source{}, op.notYet(fmt.Errorf("choosing a member left no time for it: %w", ctx.Err()))
	case chosen != nil:
		m, sound := *r.memberWithID(*chosen), slices.ContainsFunc(candidates, func(m Member) bool { return m.ID == *chosen })
		return source{member: m, sound: sound, crossChecked: sound && compared.isConfirmed(m)}, nil
	case len(candidates) > 0:
		m := r.bestSource(candidates, compared)
		return source{member: m, sound: true, crossChecked: compared.isConfirmed(m)}, nil
	case len(answering) > 0:
		return source{}, op.unsafe("every member that answers is corrupt, or has data that no majority shares; if that has been repaired, verify the data again; " + chooseAMember)
	default:
		return source{}, op.unsafe("every member is silent or of another cluster; bring a sound one back first")
	}
}

// bestSource chooses among sound members. In a tie it prefers a follower, to spare the leader the work.
func (r Report) bestSource(candidates []Member, compared comparison) Member {
	return slices.MinFunc(candidates, func(a, b Member) int {
		return cmp.Or(
			trueFirst(a.isHealthyVoter(), b.isHealthyVoter()),
			trueFirst(compared.isConfirmed(a), compared.isConfirmed(b)),
			cmp.Compare(b.RaftAppliedIndex, a.RaftAppliedIndex),
			r.leaderLast(a, b),
		)
	})
}

// answering returns the members that have answered for the report's cluster.
func (r Report) answering() []Member {
	return r.filter(func(m Member) bool { return m.Answered && !r.isForeign(m) })
}

func (r Report) isForeign(m Member) bool {
	return slices.ContainsFunc(r.Disagreements, func(d Disagreement) bool { return d.Kind == ClusterIDMismatch && d.Node == m.Node })
}

// snapshotInDoubt returns why the members that answer may not be the cluster's, or "". A stray is a node
// whose etcd has another cluster ID. Unlike a change, a snapshot tolerates strays, provided that the
// members that answer outnumber them and that the pool does not believe the strays to be the cluster.
func (r Report) snapshotInDoubt() string {
	strays := 0
	for _, d := range r.Disagreements {
		if d.Kind == ClusterIDMismatch {
			strays++
		}
	}
	switch {
	case r.disagrees(ClusterSplit) || r.disagrees(ClusterReplaced):
		return r.identityInDoubt()
	case strays > 0 && (len(r.answering()) <= strays || r.Quorum && !r.Linearizable):
		return "the nodes that answer are of different etcd clusters; take the wrong ones out of the route"
	default:
		return ""
	}
}

// compareLightly compares the voters among some members, at little cost to them. A snapshot is most
// needed when things fail, so compareLightly never fails: it leaves out what it cannot find out.
func (a *Admin) compareLightly(ctx context.Context, key types.NamespacedName, r Report, members []Member) comparison {
	// If there is a quorum, skip lagging voters. They would delay the others, and force a comparison of old data.
	voters := slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return m.Learner || r.Quorum && m.Health != Healthy })
	if len(voters) < 2 || r.disagrees(ClusterSplit) {
		return comparison{}
	}
	slices.SortStableFunc(voters, r.leaderLast)
	compared, _ := a.locate(ctx, key, r, voters)
	large := slices.ContainsFunc(voters, func(m Member) bool { return m.DBSizeInUse > hashLimit })
	var revision int64
	if !large {
		revision = a.revisionToHash(ctx, key, compared)
	} else if revision = a.compactionRevision(ctx, key, voters[0]); revision == 0 {
		return compared
	}
	for _, p := range compared.inStep() {
		var reply *clientv3.HashKVResponse
		client, err := a.pool.EtcdMember(ctx, key, p.member.Node)
		if err == nil {
			reply, err = client.HashKV(ctx, p.member.Node, revision)
		}
		if err == nil {
			compared.note(p.member, revision, reply)
		}
		// For a large database only stored hashes are wanted. A member that has no stored hash reads all its data
		// instead, and its reply's CompactRevision is then the revision asked for. After such a reply, ask no
		// more members: the compaction may still be running, and then they would all have to read their data too.
		if large && (err != nil || reply.CompactRevision == revision) {
			break
		}
	}
	return compared
}

// compactionRevision returns the revision that a member has last compacted up to, or 0.
// etcd reveals that revision only to a watch that begins at an earlier revision.
func (a *Admin) compactionRevision(ctx context.Context, key types.NamespacedName, m Member) int64 {
	ctx, cancel := a.withTimeout(ctx, a.patience(m.Latency))
	defer cancel()
	client, err := a.pool.EtcdMember(ctx, key, m.Node)
	if err != nil || !a.hasCompacted(ctx, key, m, 1) { // With no compaction, the watch would read the whole history.
		return 0
	}
	return (<-client.Watch(ctx, healthKey, clientv3.WithRev(1))).CompactRevision
}
