//go:build etcdproc

package compat

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// A rollout under all that is normal for a cluster, with an inspection always under way.
func TestNothingCriesWolf(t *testing.T) {
	ctx, s := t.Context(), newSite(t, etcdproc.Options{})
	old, successor := s.Member(0), s.Prepare("")
	for _, m := range s.Members() {
		m.Relay.Delay(125 * time.Millisecond)
	}
	s.routeTo(s.Members()...)
	s.awaitHealthy(3)
	for range 4 {
		s.keepWriting(s.Member(1), 0)
	}

	watching, stop := context.WithCancel(ctx)
	var inspector sync.WaitGroup
	var inspections atomic.Int32
	var leaving atomic.Bool
	defer inspector.Wait()
	defer stop()
	inspector.Go(func() {
		for ; watching.Err() == nil; inspections.Add(1) {
			r, _ := s.admin.Inspect(watching, key)
			for _, m := range r.Members {
				// The successor may not have started, and the old member exits when it is removed.
				if m.Health == etcdadmin.Unhealthy && m.Name != "" && m.Name != successor.Name && (m.ID != old.ID() || !leaving.Load()) {
					t.Errorf("%s is Unhealthy: %v", m.Name, m.Cause)
				}
			}
		}
	})

	t.Log("a defragmentation that outlasts the time for which a member may stand still")
	held := s.Member(2)
	held.StallDisk(etcdproc.DefragmentedFile)
	defragmented := make(chan error)
	go func() {
		_, err := held.Admin.Defragment(ctx, "")
		defragmented <- err
	}()
	testutil.EventuallyEqual(t, "the defragmentation is under way", held.WaitsForDisk, true)
	time.Sleep(13 * time.Second) // The time that passes is what is tested.
	held.Heal()
	held.Relay.Delay(125 * time.Millisecond)
	testutil.NoError(t, <-defragmented)

	t.Log("an election")
	old.Freeze()
	s.await("another leads", func(r etcdadmin.Report) bool { return r.Leader != 0 && r.Leader != old.ID() })
	old.Heal()
	old.Relay.Delay(125 * time.Millisecond)
	s.awaitHealthy(3)

	t.Log("a snapshot, a verification and a rollout")
	if result, err := s.admin.Snapshot(ctx, key, io.Discard); err != nil || !result.Linearizable {
		t.Errorf("got %+v and %v", result, err)
	}
	s.wantVerdict()
	s.join(successor)
	leaving.Store(true)
	testutil.NoError(t, reconcile(t, func() error { return s.admin.RemoveNode(ctx, key, old.Node) }))
	s.wantVoters(s.Member(1), 3)
	if inspections.Load() < 10 {
		t.Errorf("there were only %d inspections", inspections.Load())
	}
}
