//go:build soak

package soak

import (
	"errors"
	"os/exec"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// The faults that leave a watch silent, and so are followed by a long pause.
const (
	longOutage  = "a member stays down"
	frozenWatch = "the gateway's watches freeze"
)

// The faults that start an API server beside two others and their etcd.
const (
	replacement   = "a node is replaced"
	serverRestart = "an API server restarts"
)

var stackedFaults = []fault{
	{longOutage, "nodes/*/member", 2, func(w *world, s step) func() { return w.stopMembers((*testutil.Member).Stop, s.node) }},
	{frozenWatch, "watches", 2, func(w *world, _ step) func() {
		w.gateway.freezeWatches()
		return nil
	}},
	// A server starts only with a quorum.
	{serverRestart, allNodes, 2, func(w *world, s step) func() { return w.stopServer(w.servers()[s.node]) }},
	{"the balancer cuts its connections", "balancer", 3, func(w *world, _ step) func() {
		w.plane.Balancer.Cut()
		return nil
	}},
	{"the balancer's connections freeze", "balancer", 3, func(w *world, _ step) func() {
		w.plane.Balancer.FreezeExisting()
		return w.plane.Balancer.Heal
	}},
	{"the balancer picks one server, ready or not", "balancer", 3, func(w *world, s step) func() {
		w.plane.Balancer.Force(w.servers()[s.node].Addr())
		return func() { w.plane.Balancer.Force() }
	}},
	{replacement, allNodes, 3, replaceNode},
	{"the process is stopped", "process", 2, stopProcess},
	{"etcd is restored", everything, 1, func(w *world, _ step) func() {
		restore(w, false)
		return nil
	}},
	{"etcd is restored, and writes past the caches", everything, 1, func(w *world, _ step) func() {
		restore(w, true)
		return nil
	}},
}

// replaceNode is one step of a rollout. As there, the old node's API server runs
// on for a while after its member has been removed.
func replaceNode(w *world, s step) func() {
	ctx, old := w.t.Context(), w.Node(s.node)
	testutil.NoError(w.t, w.plane.AwaitServers(ctx))
	added, err := w.AddMember(ctx)
	testutil.NoError(w.t, err)
	w.plane.Enlist(added.Member)
	testutil.EventuallyEqual(w.t, "the new member to vote", added.Member.Votes, true)
	testutil.NoError(w.t, w.plane.AwaitServers(ctx))

	w.tracef("%s has joined, and %s is removed", added.Name, old.Name)
	testutil.Eventually(w.t, "the old member to be removed", func() error {
		_, err := added.Member.Admin().MemberRemove(ctx, old.Member.ID())
		if errors.Is(err, rpctypes.ErrMemberNotFound) {
			return nil
		}
		return err
	})
	time.Sleep(s.pause)
	w.plane.Dismiss(old.Member)
	testutil.Must(w.Etcd.Leader(ctx))
	testutil.NoError(w.t, w.RemoveNode(ctx, old))
	w.replacements++
	return nil
}

// lostRevisions is how far a restore goes back at least.
const lostRevisions = 500

// restore takes a snapshot under load, and goes back to it after some more
// writes. Callers go on, but for the moments in which the test does its counting.
// If writesPast is set, the pool is kept away until the cluster has used all lost revisions again.
func restore(w *world, writesPast bool) {
	ctx, endpoint := w.t.Context(), w.endpoints[w.current].relay
	fill := func() int64 {
		response, err := w.Etcd.Admin().Put(ctx, "filler", "")
		testutil.NoError(w.t, err)
		return response.Header.Revision
	}
	snapshot, err := w.Etcd.Snapshot(ctx)
	testutil.NoError(w.t, err)
	for range lostRevisions {
		fill()
	}
	w.awaitRecovery()

	var lastLost int64
	w.withWritersPaused(func() {
		w.awaitWatchers()
		w.countWrites()
		w.restoring.Store(true)
		for _, server := range w.servers() {
			server.Stop()
		}
		if lastLost = fill(); writesPast {
			endpoint.Refuse()
			endpoint.Cut()
		}
		testutil.NoError(w.t, w.Etcd.Restore(ctx, snapshot))
		w.history.split(w.readRegisters())
		w.beats.forget()
	})
	w.tracef("etcd has been restored")
	var starting errgroup.Group
	for _, server := range w.servers() {
		starting.Go(func() error { return server.Start(ctx) })
	}
	testutil.NoError(w.t, starting.Wait())
	for writesPast && fill() <= lastLost { //nolint:revive // The condition does the work.
	}
	endpoint.Heal()

	w.awaitRecovery()
	w.withWritersPaused(w.awaitWatchers)
	w.restoring.Store(false)
	w.restores++
}

// stopProcess stops the pool for longer than any of its timeouts. The members and the relays stop with it,
// since they are in the same process. The API servers go on.
func stopProcess(w *world, _ step) func() {
	const script = `kill -STOP $PPID; sleep 5; kill -CONT $PPID`
	testutil.NoError(w.t, exec.CommandContext(w.t.Context(), "sh", "-c", script).Run())
	return nil
}
