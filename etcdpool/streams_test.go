package etcdpool_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// write puts a key n times, past the pool, and returns the last revision.
func (f *fixture) write(n int) (revision int64) {
	f.t.Helper()
	leader := f.Node(f.leader()).Member.Admin()
	for range n {
		revision = testutil.Must(leader.Put(f.t.Context(), "key", "value")).Header.Revision
	}
	return revision
}

func receive(t *testing.T, events clientv3.WatchChan) *clientv3.WatchResponse {
	t.Helper()
	select {
	case response, open := <-events:
		if !open {
			t.Fatal("the watch has ended")
		}
		return &response
	case <-time.After(time.Minute):
		t.Fatal("the watch is silent")
		return nil
	}
}

func TestEtcdWatchesLeasesAndLocksSurvive(t *testing.T) {
	t.Parallel()
	for name, disturb := range map[string]func(f *fixture, serving int){
		"the loss of their member": func(f *fixture, i int) { f.Node(i).Member.Stop() },
		"a silent tunnel":          func(f *fixture, i int) { f.Node(i).Kubelet.Relay.Freeze() },
		"a rotation": func(f *fixture, i int) {
			f.publish(testutil.TLSSecret(f.Key, "etcd", testutil.Bundle(newCA(), f.Etcd.CA()), f.Etcd.CA().KeyPEM))
			testutil.EventuallyEqual(f.t, "tunnels", f.Node(i).Member.Relay.Accepted, 2)
		},
		"a move": func(f *fixture, _ int) {
			old := f.Relay()
			testutil.Must(f.MoveEndpoint())
			f.publish(f.KubeconfigSecret())
			testutil.EventuallyEqual(f.t, "old sockets", old.Open, 0)
		},
		"an outage": func(f *fixture, i int) {
			f.cutOff()
			f.awaitMemberState(i, etcdpool.StateDown)
			f.write(5)
			f.Relay().Heal()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const ttl = 9 // seconds; renewed every three
			f := newFixture(t, members(3), impatient, func(o *etcdpool.Options) { o.ProbeInterval = time.Second })
			f.showLeader()
			etcd := f.etcd()
			session := testutil.Must(concurrency.NewSession(etcd.Client(), concurrency.WithTTL(ttl)))
			defer session.Orphan()
			lock := concurrency.NewMutex(session, "lock")
			testutil.NoError(t, lock.Lock(t.Context()))
			renewals := testutil.Must(etcd.KeepAlive(t.Context(), testutil.Must(etcd.Grant(t.Context(), ttl)).ID))
			began := time.Now()
			events := etcd.Watch(t.Context(), "key")
			next := f.write(1)
			follow := func(last int64) {
				for next <= last {
					response := receive(t, events)
					testutil.NoError(t, response.Err())
					for _, event := range response.Events {
						wantEqual(t, "revision", event.Kv.ModRevision, next)
						next++
					}
				}
			}
			follow(f.write(5))

			disturb(f, f.leader())
			follow(f.write(5))
			for time.Since(began) < (ttl+1)*time.Second {
				if _, open := <-renewals; !open {
					t.Fatal("the keep-alive has ended")
				}
			}
			rival := testutil.Must(concurrency.NewSession(etcd.Client()))
			defer rival.Orphan()
			wantEqual(t, "a rival's try", concurrency.NewMutex(rival, "lock").TryLock(t.Context()), concurrency.ErrLocked)
			testutil.NoError(t, lock.Unlock(t.Context()))
			testutil.NoError(t, concurrency.NewMutex(rival, "lock").TryLock(t.Context()))
		})
	}
}

func TestAnEtcdWatcherIsToldOfCompaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	events := f.etcd().Watch(t.Context(), "key")
	f.write(1)
	receive(t, events)
	f.cutOff()
	f.awaitMemberState(0, etcdpool.StateDown)
	testutil.Must(f.Etcd.Admin().Compact(t.Context(), f.write(5)))
	f.Relay().Heal()
	wantEqual(t, "error", receive(t, events).Err(), rpctypes.ErrCompacted)
}

func TestAnEtcdWatchWaitsForALeaderUnlessItAsksToBeTold(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(2))
	f.allMembers()
	patient, told := f.etcd().Watch(t.Context(), "key"), f.etcd().Watch(clientv3.WithRequireLeader(t.Context()), "key")
	f.Node(0).Member.Stop()
	wantEqual(t, "error", receive(t, told).Err(), rpctypes.ErrNoLeader)
	testutil.NoError(t, f.Node(0).Member.Start(t.Context()))
	revision := f.write(1)
	wantEqual(t, "revision", receive(t, patient).Events[0].Kv.ModRevision, revision)
}

func TestAnEtcdWatchEndsWhenEtcdIsRestored(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	snapshot := testutil.Must(f.Etcd.Snapshot(t.Context()))
	events := f.etcd().Watch(t.Context(), "key")
	f.write(1)
	receive(t, events)
	testutil.NoError(t, f.Etcd.Restore(t.Context(), snapshot))
	wantReason(t, receive(t, events).Err(), remoteerr.Closed, "restored")
}

func TestEtcdPassesOverALearner(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	learner := testutil.Must(f.Etcd.Prepare())
	testutil.Must(f.Etcd.Admin().MemberAddAsLearner(t.Context(), []string{learner.PeerURL()}))
	testutil.NoError(t, learner.Start(t.Context()))
	testutil.Must(f.AddNode(t.Context(), learner))
	f.awaitNodes()
	etcd, pinned := f.etcd(), f.member(1)
	for range 5 {
		if err := errOf(pinned.MemberList(t.Context())); err == nil || errors.Is(err, remoteerr.ErrConnection) {
			t.Fatalf("a learner's refusal is an answer, and got %v", err)
		}
	}
	wantEqual(t, "the learner's state", f.status().Members[1].State, etcdpool.StateConnected)

	f.Node(0).Kubelet.Stop()
	wantReason(t, errOf(etcd.MemberList(t.Context())), remoteerr.TunnelFailed)
	f.Node(0).Kubelet.Start()
	testutil.Eventually(t, "the promotion", func() error { return errOf(etcd.MemberPromote(t.Context(), learner.ID())) })
	f.Node(0).Kubelet.Stop()
	testutil.Eventually(t, "the new voter to serve", func() error { return errOf(etcd.MemberList(t.Context())) })
}

func TestABrokenSnapshotIsAConnectionError(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	etcd := f.etcd()
	testutil.Must(etcd.Put(t.Context(), "key", string(make([]byte, 1<<20))))
	f.Relay().Throttle(100_000)
	snapshot := testutil.Must(etcd.Snapshot(t.Context()))
	defer snapshot.Close()
	testutil.Must(snapshot.Read(make([]byte, 1)))
	f.Relay().Cut()
	wantReason(t, errOf(io.Copy(io.Discard, snapshot)), remoteerr.Unreachable)
}

func TestEndedStreamsHoldNothing(t *testing.T) {
	f := newFixture(t, members(1))
	lease := testutil.Must(f.etcd().Grant(t.Context(), 600)).ID
	testutil.EventuallyEqual(t, "the watch on pods", func() int { return f.API.Count(testutil.Request{User: f.User, Verb: "watch"}) }, 1)
	goroutines := clientGoroutines()
	for range 20 {
		ctx, cancel := context.WithCancel(t.Context())
		etcd := f.etcd()
		testutil.NoError(t, etcd.RequestProgress(ctx))
		events := etcd.Watch(ctx, "key")
		testutil.NoError(t, etcd.RequestProgress(ctx))
		wantEqual(t, "progress", receive(t, events).IsProgressNotify(), true)
		<-testutil.Must(etcd.KeepAlive(ctx, lease))
		cancel()
	}
	testutil.Eventually(t, "goroutines to end", goroutines.Check)
}
