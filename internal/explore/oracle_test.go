//go:build etcdproc

package explore

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// This file finds out the truth, from the servers themselves and past every fault on the
// client's side. It imports nothing of the product's.

const (
	// promptly is how long a member that works may take over a request.
	promptly = time.Second
	// soon is how long a cluster may take to recover from a change.
	soon = 15 * time.Second
)

type oracle struct {
	ctx context.Context
	// machines are all that there have been.
	machines []*machine
	// split is the machine that has been forced into a cluster of its own, or nil.
	// The truth is with the others.
	split *machine
	// list is the latest that a quorum has given. owners has the machine that each ID was made for.
	list   []*pb.Member
	owners map[uint64]*machine
	ledger *ledger
}

// ledger has the values that etcd has acknowledged. Each has a key of its own.
type ledger struct {
	mu       sync.Mutex
	values   []string
	revision int64
}

func (l *ledger) read() (values []string, revision int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.values), l.revision
}

// write returns nil if the cluster has agreed on a write, also if it was too full for it.
func (l *ledger) write(ctx context.Context, via *machine) error {
	value := rand.Text()
	reply, err := via.Admin.Put(ctx, fmt.Sprintf("ledger/%x", sha256.Sum224([]byte(value))), value)
	if errors.Is(err, rpctypes.ErrNoSpace) {
		_, err = via.Admin.Delete(ctx, "nothing")
		return err
	}
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.values, l.revision = append(l.values, value), max(l.revision, reply.Header.GetRevision())
	}
	return err
}

func (o *oracle) where(keep func(*machine) bool) (kept []*machine) {
	for _, m := range o.machines {
		if keep(m) {
			kept = append(kept, m)
		}
	}
	return kept
}

func (o *oracle) running() []*machine {
	return o.where(func(m *machine) bool { return m.Running() && m != o.split })
}

// askEach returns the answers that have come promptly.
func askEach[T any](ctx context.Context, machines []*machine, enough int, ask func(context.Context, *machine) (T, error)) map[*machine]T {
	ctx, cancel := context.WithTimeout(ctx, promptly)
	defer cancel()
	var mu sync.Mutex
	var calls sync.WaitGroup
	answers := map[*machine]T{}
	for _, m := range machines {
		calls.Go(func() {
			if answer, err := ask(ctx, m); err == nil {
				mu.Lock()
				defer mu.Unlock()
				if answers[m] = answer; len(answers) == enough {
					cancel()
				}
			}
		})
	}
	calls.Wait()
	return answers
}

// askAny returns the first answer of a running member, trying for some time.
func askAny[T any](o *oracle, limit time.Duration, ask func(context.Context, *machine) (T, error)) (none T, answered bool) {
	for end := time.Now().Add(limit); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		for _, answer := range askEach(o.ctx, o.running(), 1, ask) {
			return answer, true
		}
	}
	return none, false
}

func (o *oracle) takesWrites(within time.Duration) bool {
	_, took := askAny(o, within, func(ctx context.Context, m *machine) (bool, error) { return true, o.ledger.write(ctx, m) })
	return took
}

// observe brings the list up to date, and reports whether there was a quorum for that.
func (o *oracle) observe() bool {
	list, known := askAny(o, 2*promptly, func(ctx context.Context, m *machine) (*clientv3.MemberListResponse, error) {
		if _, err := m.Admin.Get(ctx, "any"); err != nil { // The list of etcd 3.4 does not wait for a quorum by itself.
			return nil, err
		}
		return m.Admin.MemberList(ctx)
	})
	if !known {
		return false
	}
	o.list = list.Members
	for _, listed := range o.list {
		for _, m := range slices.Backward(o.machines) { // A new member is the newest machine's at its address.
			if o.owners[listed.GetID()] == nil && slices.Contains(listed.GetPeerURLs(), m.PeerURL()) {
				o.owners[listed.GetID()] = m
			}
		}
	}
	return true
}

// listed returns the listed member with an ID, or nil.
func (o *oracle) listed(id uint64) *pb.Member {
	for _, listed := range o.list {
		if listed.GetID() == id {
			return listed
		}
	}
	return nil
}

// idOf returns the ID of a machine's member, or 0 if none is listed.
func (o *oracle) idOf(m *machine) uint64 {
	for _, listed := range o.list {
		if o.owners[listed.GetID()] == m {
			return listed.GetID()
		}
	}
	return 0
}

// hasServed reports whether a machine's member is listed, and has data to start again with.
func (o *oracle) hasServed(m *machine) bool { return o.listed(o.idOf(m)).GetName() != "" }

// members returns the machines of the listed learners, or of the voters.
func (o *oracle) members(learners bool) []*machine {
	return o.where(func(m *machine) bool { return o.idOf(m) != 0 && o.listed(o.idOf(m)).GetIsLearner() == learners })
}

// working returns the voters that serve a linearizable read, and the learners that
// have all that the voters have.
func (o *oracle) working() (machines []*machine) {
	statuses := askEach(o.ctx, o.where((*machine).Running), 0, func(ctx context.Context, m *machine) (*clientv3.StatusResponse, error) {
		status, err := m.Admin.Status(ctx, "")
		if err == nil && !status.IsLearner {
			_, err = m.Admin.Get(ctx, "any")
		}
		return status, err
	})
	for m, status := range statuses {
		for _, other := range statuses {
			if !status.IsLearner || other.Header.GetMemberId() == other.Leader && status.RaftAppliedIndex >= other.RaftIndex {
				machines = append(machines, m)
				break
			}
		}
	}
	return machines
}

// contents returns a digest of all that each voter serves, at a moment with no writes.
func (o *oracle) contents() (digests map[*machine][sha256.Size]byte, complete bool) {
	voters := o.members(false)
	for range 5 {
		last := digests
		digests = askEach(o.ctx, voters, 0, func(ctx context.Context, m *machine) ([sha256.Size]byte, error) {
			all, err := m.Admin.Get(ctx, "", clientv3.WithPrefix())
			if err != nil {
				return [sha256.Size]byte{}, err
			}
			return sha256.Sum256(fmt.Append(nil, all.Header.GetRevision(), all.Kvs)), nil
		})
		if len(digests) == len(voters) && maps.Equal(digests, last) {
			return digests, true
		}
	}
	return nil, false
}

// readSnapshot returns a snapshot's latest revision, and those of some values that it lacks.
func readSnapshot(dir string, data []byte, values []string) (revision int64, lacking []string, err error) {
	path := filepath.Join(dir, "snapshot")
	if err := os.WriteFile(path, data[:len(data)-sha256.Size], 0o600); err != nil {
		return 0, nil, err
	}
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true})
	if err != nil {
		return 0, nil, err
	}
	defer db.Close()
	var stored []byte
	err = db.View(func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte("key")).ForEach(func(at, entry []byte) error {
			revision, stored = int64(binary.BigEndian.Uint64(at)), append(stored, entry...)
			return nil
		})
	})
	return revision, slices.DeleteFunc(slices.Clone(values), func(value string) bool { return bytes.Contains(stored, []byte(value)) }), err
}
