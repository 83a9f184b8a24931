package etcdadmin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// A member that has been told to stop may run on for a while, and looks healthy until it stops. If the operator is
// killed meanwhile, its successor must not count on that member. So a restart leaves a note, and leaves it in etcd,
// which every process that can change the cluster can read.

const (
	restartKey = "etcdpool/restart"
	// restartNoteLife is the TTL of the note's lease. The lease is renewed at every third of it while the restart
	// lasts, so the note outlasts the call by at least two thirds.
	restartNoteLife = 15 * time.Minute
)

// restartNote is the value of restartKey, in JSON.
type restartNote struct {
	Member uint64 `json:"member,string"`
	// Process is the one that was told to stop.
	Process process `json:"process"`
}

// throughVoter makes short requests of a voter that was Healthy in the latest report.
func (op *operation) throughVoter(ctx context.Context, do request) error {
	via, err := op.latest.healthyVoter()
	if err != nil {
		return err
	}
	ctx, cancel := op.admin.withTimeout(clientv3.WithRequireLeader(ctx), op.admin.patience(via.Latency))
	defer cancel()
	client, err := op.admin.pool.EtcdMember(ctx, op.key, via.Node)
	if err != nil {
		return err
	}
	return do(ctx, client)
}

// readRestartNote returns a nil key if there is no note. The note is zero if the key's value is not one.
func readRestartNote(ctx context.Context, client *etcdpool.EtcdClient) (note restartNote, _ *mvccpb.KeyValue, _ error) {
	reply, err := client.Get(ctx, restartKey)
	if err != nil || len(reply.Kvs) == 0 {
		return note, nil, err
	}
	if json.Unmarshal(reply.Kvs[0].Value, &note) != nil {
		note = restartNote{}
	}
	return note, reply.Kvs[0], nil
}

// checkRestartNote fails if a member other than except has been told to stop, and may still be about to. Otherwise it
// returns the revision of the note, or 0 if there is none.
func (op *operation) checkRestartNote(ctx context.Context, r Report, except uint64) (revision int64, _ error) {
	var note restartNote
	var stored *mvccpb.KeyValue
	var holdsUp uint64
	defer func() { op.admin.memory.update(op.key, func(known *recollection) { known.restarting = holdsUp }) }()
	err := op.throughVoter(ctx, func(ctx context.Context, client *etcdpool.EtcdClient) (err error) {
		note, stored, err = readRestartNote(ctx, client)
		return err
	})
	switch {
	case isAlarmed(err), isForbidden(err): // A corrupt member must stay removable, and etcd refuses such a user's change.
		return 0, nil
	case err != nil:
		return 0, op.again(fmt.Errorf("reading the key %q: %w", restartKey, err))
	case stored == nil:
		return 0, nil
	case note.Member == 0:
		return 0, op.unsafe(fmt.Sprintf("the key %q holds something other than the note of a restart: move it away", restartKey))
	}
	m := r.memberWithID(note.Member)
	if m == nil || m.ID == except || m.isStopped() || op.hasRestarted(ctx, m, note.Process) {
		return stored.ModRevision, nil
	}
	holdsUp = m.ID
	return 0, op.notYet(fmt.Errorf("member %s (%x) was told to restart, and is not seen to have: restart it again, "+
		"or wait up to %v for the key %q to expire, or delete that key if no stop is coming", m.label(), m.ID, restartNoteLife, restartKey))
}

// hasRestarted reports whether a member works, and is known to run in a later process than old.
func (op *operation) hasRestarted(ctx context.Context, m *Member, old process) bool {
	if m.Health != Healthy {
		return false
	}
	now, err := op.processOf(ctx, m)
	return err == nil && now.succeeds(old)
}

// writeRestartNote replaces the note that has the revision, and keeps the new one from expiring until ctx ends.
func (op *operation) writeRestartNote(ctx context.Context, note restartNote, revision int64) error {
	value, err := json.Marshal(note)
	if err != nil {
		return err
	}
	err = op.throughVoter(ctx, func(short context.Context, client *etcdpool.EtcdClient) error {
		lease, err := client.Grant(short, int64(restartNoteLife.Seconds()))
		if err != nil {
			return err
		}
		written, err := client.Txn(short).If(clientv3.Compare(clientv3.ModRevision(restartKey), "=", revision)).
			Then(clientv3.OpPut(restartKey, string(value), clientv3.WithLease(lease.ID))).Commit()
		if err != nil {
			return err
		}
		if !written.Succeeded {
			return errors.New("another restart has begun or ended meanwhile")
		}
		anyVoter, err := op.admin.pool.Etcd(short, op.key)
		if err == nil {
			_, err = anyVoter.KeepAlive(ctx, lease.ID)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("writing the key %q: %w", restartKey, err)
	}
	return nil
}

// dropRestartNote deletes the note if it is about this member, which has restarted. A note that stays does no harm,
// since the next change finds that out for itself.
func (op *operation) dropRestartNote(ctx context.Context, id uint64) {
	_ = op.throughVoter(ctx, func(ctx context.Context, client *etcdpool.EtcdClient) error {
		note, stored, err := readRestartNote(ctx, client)
		if note.Member == id {
			_, err = client.Revoke(ctx, clientv3.LeaseID(stored.Lease))
		}
		return err
	})
}
