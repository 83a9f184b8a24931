//go:build etcdproc

package explore

import (
	"bytes"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file has the recipes of docs/etcd.md. With no fault in force, each must finish.

const recipeLimit = time.Minute

func (w *world) followRecipes() {
	if !w.writable {
		w.restore()
	}
	w.correctRoute()
	w.repair()
	w.until("NOSPACE is over", func() bool { return w.judge(w.recoverSpace(), false) == nil && len(w.alarms()) == 0 })
	if w.damaged {
		w.removeOddMembers()
	}
	// The newcomer joins before the old member goes. A small cluster just grows.
	old := pick(w, w.members(false))
	w.join(w.spareMachine())
	if voters := len(w.members(false)); voters > 5 || voters > 1 && w.chance(50) {
		w.until("the old member is removed", func() bool { return w.judge(w.removeNode(old.Node), false) == nil })
		w.clearAway()
	}
	w.outcomes.add("recipes: a member joins")
}

// until repeats a step, as a reconciler does.
func (w *world) until(goal string, step func() (done bool)) {
	for began := time.Now(); !step(); time.Sleep(300 * time.Millisecond) {
		for _, m := range w.living() { // A kubelet would do so.
			if w.hasServed(m) && !m.Running() {
				w.log("%s has exited, and starts again; its log ends:\n%s", m.Node, m.LogTail())
				w.outcomes.add("members that exited by themselves")
				m.Start()
			}
		}
		if time.Since(began) > recipeLimit {
			report, err := w.admin.Inspect(w.ctx, key)
			w.t.Fatalf("a recipe does not finish: it waits until %s; the report is %+v, %v", goal, report, err)
		}
	}
}

// repair removes the members of dead machines, and finishes what has been begun.
func (w *world) repair() {
	w.until("every member is a voter on a machine that lives", func() bool {
		w.observe()
		if i := slices.IndexFunc(w.list, func(listed *pb.Member) bool { return listed.GetName() == "" }); i >= 0 {
			if m := w.owners[w.list[i].GetID()]; !m.dead { // It has never served, so it starts again with nothing.
				w.destroy(m)
			}
			_ = w.judge(w.remove(w.list[i].GetID()), false)
			return false
		}
		if dead := w.where(func(m *machine) bool { return m.dead && w.idOf(m) != 0 }); dead != nil {
			w.outcomes.add("recipes: a dead member is removed")
			if namesakes := w.where(func(m *machine) bool { return m.Node == dead[0].Node }); len(namesakes) > 1 {
				_ = w.judge(w.remove(w.idOf(dead[0])), false)
			} else {
				_ = w.judge(w.removeNode(dead[0].Node), false)
			}
			return false
		}
		learners := w.members(true)
		for _, m := range learners {
			_ = w.judge(w.promote(w.idOf(m)), false)
		}
		return learners == nil
	})
	w.clearAway()
	w.correctRoute()
}

func (w *world) join(m *machine) {
	w.correctRoute()
	w.until(m.Node+" is added", func() bool { return w.judge(w.addLearner(m), false) == nil })
	w.until(m.Node+" is promoted", func() bool {
		w.start(m) // It gives up if the member that it asks has yet to list it.
		return w.observe() && w.judge(w.promote(w.idOf(m)), false) == nil
	})
}

func (w *world) removeOddMembers() {
	var verdict etcdadmin.Verification
	w.until("there is a verdict", func() bool { return w.judge(w.verifyInto(&verdict), false) == nil })
	for _, odd := range verdict.Odd {
		w.until("the odd member is removed", func() bool { return w.judge(w.remove(odd.ID), false) == nil })
		w.outcomes.add("recipes: an odd member is removed")
	}
	w.clearAway()
}

// restore makes one survivor a new cluster, from a snapshot. The route goes on naming
// the machines that are lost.
func (w *world) restore() {
	w.outcomes.add("recipes: a restore")
	w.log("the quorum is gone for good")
	if w.living() == nil {
		w.create()
	}
	survivor := w.living()[0]
	var data bytes.Buffer
	if _, err := w.admin.Snapshot(w.ctx, key, &data); err != nil { // One that has started with no quorum serves nothing.
		w.log("Snapshot: %v", err)
		data.Reset()
		data.Write(w.backup)
	}
	for _, m := range w.living() {
		if m != survivor {
			w.destroy(m)
		}
	}
	w.rig.Restore(data.Bytes(), survivor.Member)
	survivor.started = true
	if !slices.Contains(*w.route.Load(), etcdpool.Endpoint{Node: survivor.Node, Address: survivor.Relay.Addr()}) {
		w.correctRoute()
	}

	// What the snapshot lacks is lost, and the members are new.
	values, _ := w.ledger.read()
	revision, lacking, err := readSnapshot(w.t.TempDir(), data.Bytes(), values)
	testutil.NoError(w.t, err)
	w.ledger = &ledger{values: slices.DeleteFunc(values, func(value string) bool { return slices.Contains(lacking, value) }), revision: revision}
	w.owners = map[uint64]*machine{survivor.ID(): survivor}
	w.writable = w.takesWrites(soon) && w.observe()

	w.until("the pool has the restored etcd", func() bool {
		report, err := w.admin.Inspect(w.ctx, key)
		if err == nil && slices.ContainsFunc(report.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterReplaced }) {
			w.outcomes.add("recipes: a restored etcd is accepted")
			testutil.NoError(w.t, w.pool.AcceptEtcd(key, report.ClusterID))
		}
		return report.Linearizable
	})
}
