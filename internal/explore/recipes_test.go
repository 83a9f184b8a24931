//go:build etcdproc

package explore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file has the recipes of the manual. With no fault in force, each must finish.

const recipeLimit = time.Minute

// followRecipes mends what the faults have left, and then makes a planned change.
func (w *world) followRecipes(change func()) {
	if !w.writable {
		w.restore()
	}
	w.correctRoute()
	w.finishRestart()
	w.repair()
	w.until("NOSPACE is over", func() bool { return w.judge(w.recoverSpace(), false) == nil && len(w.alarms()) == 0 })
	if w.damaged {
		w.removeOddMembers()
	}
	change()
}

// replaceAMember has a newcomer join before an old member goes. A small cluster just grows.
func (w *world) replaceAMember() {
	old := pick(w, w.members(false))
	w.join(w.spareMachine())
	if voters := len(w.members(false)); voters > 5 || voters > 1 && w.chance(50) {
		w.until("the old member is removed", func() bool { return w.judge(w.removeNode(old.Node), false) == nil })
		w.clearAway()
	}
	w.outcomes.add("recipes: a member joins")
}

// rollingRestart restarts every member, and gives each the same release if MayUpgrade allows that.
func (w *world) rollingRestart() {
	var due []uint64
	for _, listed := range w.list {
		due = append(due, listed.GetID())
	}
	target := []program{pick(w, programs)}
	w.until("every member has restarted", func() bool {
		for {
			// A removal whose outcome was unknown may have taken effect.
			if due = slices.DeleteFunc(due, func(id uint64) bool { return w.listed(id) == nil }); len(due) == 0 {
				return true
			}
			report, err := w.admin.Inspect(w.ctx, key)
			next, verdict := report.NextToStop(due...)
			if err != nil || next == 0 {
				w.log("NextToStop: %s, %v", verdict.Reason, err)
				return false
			}
			r := w.planRestart(next)
			r.acceptOutage(!verdict.Allowed)
			r.install = w.allowedProgram(next, target)
			if w.judge(r.call(), false) != nil {
				return false
			}
			due = slices.DeleteFunc(due, func(id uint64) bool { return id == next })
		}
	})
	w.outcomes.add("recipes: a rolling restart")
}

// finishRestart restarts the member whose abandoned restart has left a note, which holds up the other members' changes.
// If that cannot be done, as while another voter is dead, it deletes the note, since no stop is coming.
func (w *world) finishRestart() {
	w.until("no restart is noted", func() bool {
		reply, known := askAny(&w.oracle, promptly, func(ctx context.Context, m *machine) (*clientv3.GetResponse, error) {
			return m.Admin.Get(ctx, noteKey)
		})
		if !known || len(reply.Kvs) == 0 {
			return known
		}
		var note struct {
			Member uint64 `json:"member,string"`
		}
		testutil.NoError(w.t, json.Unmarshal(reply.Kvs[0].Value, &note))
		if w.listed(note.Member) == nil {
			return true
		}
		w.outcomes.add("recipes: an abandoned restart is repeated")
		r := w.planRestart(note.Member)
		r.acceptOutage(true) // There may be an alarm, or too few voters.
		err := w.judge(r.call(), false)
		if kindOf(err) == "unsafe" || errors.Is(err, errFunction) {
			w.outcomes.add("recipes: a note is deleted")
			w.deleteNote()
		}
		return err == nil
	})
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
	survivor.Install(w.newest.path) // The snapshot may be that of a member that has been upgraded.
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
