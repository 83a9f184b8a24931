//go:build etcdproc

package explore

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// call is one call of etcdadmin's, and what it promises.
type call struct {
	name, argument string
	do             func(context.Context) error
	// removes reports whether the call names a member. It is nil if it names none.
	removes func(id uint64) bool
	// check returns how the promise of a call that gave nil is broken, or "". The list is
	// up to date. steady is set unless a fault came during the call.
	check func(steady bool) string
	// always runs after any result, and returns a promise that has been broken, or "".
	always func() string
	// mayCostWrites is set if the caller has accepted an outage that may last.
	mayCostWrites bool
	// after may go on as an operator would.
	after func()
}

func (w *world) makeACall() {
	voters, learners := len(w.members(false)), len(w.members(true))
	// A removal is most dangerous where the member is sound, and another is not.
	spared := w.sparedVoters()
	// A restart is often the cure for a fault, and may not be.
	ailing := w.where(func(m *machine) bool { return w.struck[m] && w.idOf(m) != 0 })
	type choice struct {
		weight int
		make   func() call
	}
	c := pickWeighted(w, []choice{
		{5, w.inspect},
		{voters, func() call { return w.remove(pick(w, slices.Sorted(maps.Keys(w.owners)))) }},
		{voters, func() call { return w.removeNode(pick(w, w.machines).Node) }},
		{2 * len(spared), func() call { return w.remove(w.idOf(pick(w, spared))) }},
		{15 * len(w.misnamedAddresses()), func() call { return w.removeNode(pick(w, w.misnamedAddresses())) }},
		{2, func() call { return w.moveLeader(pick(w, w.list).GetID()) }},
		{max(0, 9-voters-6*learners), func() call { return w.addLearner(w.spareMachine()) }},
		{1, func() call { return w.promote(pick(w, w.list).GetID()) }},
		{8 * learners, func() call { return w.promote(w.idOf(pick(w, w.members(true)))) }},
		{3, func() call { return w.planAnyRestart(pick(w, w.list).GetID()).call() }},
		{2 * len(ailing), func() call { return w.planAnyRestart(w.idOf(pick(w, ailing))).call() }},
		{1, w.defragment}, {3, w.verify}, {3, w.snapshot}, {1, w.recoverSpace}, {1, w.disarm},
	}, func(c choice) int { return c.weight }).make()
	switch roll := w.rand.IntN(100); {
	case roll < 4:
		w.log("the operator restarts")
		w.startOperator()
	case roll < 10 && w.writable:
		_, revision := w.ledger.read()
		w.log("a compaction up to revision %d", revision)
		askAny(&w.oracle, promptly, func(ctx context.Context, m *machine) (*clientv3.CompactResponse, error) {
			return m.Admin.Compact(ctx, revision)
		})
	}
	_ = w.judge(c, w.split == nil && w.chance(8))
	if c.name == "Restart" {
		w.followUp()
	}
}

// replaceOldFirst removes a voter and adds a learner at once, which is when an address is
// reused. The only voter stays.
func (w *world) replaceOldFirst() {
	if len(w.list) == 1 || w.judge(w.remove(w.idOf(pick(w, w.members(false)))), false) == nil {
		w.clearAway()
		_ = w.judge(w.addLearner(w.create()), false)
	}
}

// judge makes a call, under a writer or on an idle cluster, and holds it to its promises.
func (w *world) judge(c call, interrupt bool) (err error) {
	knewBefore := w.writable && w.observe()
	before, couldWrite, underFaults := w.list, w.writable, len(w.faults) > 0

	ctx, cancel := context.WithTimeout(w.ctx, 20*time.Second)
	defer cancel()
	var running sync.WaitGroup
	// Where the quorum hangs on a slow link, the writer itself would stop the writes.
	if via := pick(w, w.running()); via != nil && w.chance(30) && w.mustBeWritable() {
		running.Go(func() {
			for ctx.Err() == nil {
				_ = w.ledger.write(ctx, via)
				time.Sleep(5 * time.Millisecond)
			}
		})
	}
	running.Go(func() {
		defer cancel()
		err = c.do(ctx)
	})
	if interrupt {
		time.Sleep(time.Duration(w.rand.IntN(30)) * time.Millisecond)
		w.mu.Lock()
		if m, f := pick(w, w.running()), pick(w, faults[:quickFaults]); m != nil && f.strike(w, m) {
			w.noteFault(f.name, f.name+" on "+m.Node+", during the call")
		}
		w.mu.Unlock()
	}
	running.Wait()
	w.log("%s(%s): %v", c.name, c.argument, err)
	w.outcomes.add(fmt.Sprintf("%s: %s: %s", map[bool]string{true: "calls under faults", false: "calls with no fault"}[underFaults], c.name, kindOf(err)))

	if c.always != nil {
		if broken := c.always(); broken != "" {
			w.t.Fatalf("%s(%s) %s", c.name, c.argument, broken)
		}
	}
	if couldWrite && !interrupt && !c.mayCostWrites {
		if !w.takesWrites(soon) {
			w.t.Fatalf("%s(%s) cost the cluster its writes", c.name, c.argument)
		}
	} else {
		w.writable = w.takesWrites(promptly) && !w.hidesStalledDatabase()
	}
	// A request whose outcome is unknown may take effect at any later time.
	for _, listed := range before {
		if c.removes != nil && c.removes(listed.GetID()) && kindOf(err) == "unknown outcome" {
			w.doomed[listed.GetID()] = true
		}
	}
	if !w.writable || !w.observe() {
		return err
	}
	for _, listed := range before {
		if id := listed.GetID(); knewBefore && w.listed(id) == nil && !w.doomed[id] && (c.removes == nil || !c.removes(id)) {
			w.t.Fatalf("%s(%s) removed another member: that of %s", c.name, c.argument, w.owners[id].Node)
		}
	}
	if err == nil && c.check != nil {
		if broken := c.check(!interrupt); broken != "" {
			w.t.Fatalf("%s(%s) gave nil, and %s", c.name, c.argument, broken)
		}
	}
	if err == nil && c.after != nil {
		c.after()
	}
	if w.chance(70) { // Otherwise a member that was cut off runs on after its removal.
		w.clearAway()
	}
	return err
}

func kindOf(err error) string {
	switch {
	case err == nil:
		return "nil"
	case errors.As(err, new(*etcdadmin.UnsafeError)):
		return "unsafe"
	case errors.As(err, new(*etcdadmin.NotYetError)):
		return "not yet"
	case errors.As(err, new(*etcdadmin.OutcomeUnknownError)):
		return "unknown outcome"
	default:
		return "another error"
	}
}

func (w *world) describe(id uint64) string { return fmt.Sprintf("%x of %s", id, w.owners[id].Node) }

// misnamedAddresses returns the nodes whose address in the route now leads to another machine's etcd.
func (w *world) misnamedAddresses() (nodes []string) {
	for _, e := range *w.route.Load() {
		if w.where(func(m *machine) bool { return !m.dead && m.started && m.Relay.Addr() == e.Address && m.Node != e.Node }) != nil {
			nodes = append(nodes, e.Node)
		}
	}
	return nodes
}

// spareMachine returns one that has never started, which it may have to make.
func (w *world) spareMachine() *machine {
	if spare := pick(w, w.where(func(m *machine) bool { return !m.dead && !m.started })); spare != nil {
		return spare
	}
	return w.create()
}

func (w *world) inspect() call {
	var report etcdadmin.Report
	worked := w.working()
	return call{
		name: "Inspect",
		do:   func(ctx context.Context) (err error) { report, err = w.admin.Inspect(ctx, key); return err },
		check: func(steady bool) string {
			if !steady {
				return ""
			}
			works := w.working()
			for _, found := range report.Members {
				m := w.owners[found.ID]
				switch {
				case m == nil:
				case found.Health == etcdadmin.Healthy && !m.Running() && w.idOf(m) != 0:
					return fmt.Sprintf("%s is Healthy, and has no process", m.Node)
				case found.Health == etcdadmin.Unhealthy && slices.Contains(worked, m) && slices.Contains(works, m):
					return fmt.Sprintf("%s works, and is Unhealthy: %v", m.Node, found.Cause)
				}
			}
			return w.checkStops(report, slices.Concat(worked, works))
		},
	}
}

func (w *world) remove(id uint64) call {
	return w.removal("Remove", w.describe(id), func(ctx context.Context) error { return w.admin.Remove(ctx, key, id) },
		func(other uint64) bool { return other == id })
}

func (w *world) removeNode(node string) call {
	return w.removal("RemoveNode", node, func(ctx context.Context) error { return w.admin.RemoveNode(ctx, key, node) },
		func(id uint64) bool { return w.owners[id].Node == node })
}

func (w *world) removal(name, argument string, do func(context.Context) error, removes func(uint64) bool) call {
	return call{name: name, argument: argument, do: do, removes: removes, check: func(bool) string {
		if i := slices.IndexFunc(w.list, func(listed *pb.Member) bool { return removes(listed.GetID()) }); i >= 0 {
			return "the majority still lists " + w.describe(w.list[i].GetID())
		}
		return ""
	}}
}

func (w *world) moveLeader(id uint64) call {
	// The latest term's leader, by the word of the majority's members that work.
	lead := func() (leader, term uint64) {
		members := slices.DeleteFunc(w.working(), func(m *machine) bool { return m == w.split })
		for _, status := range askEach(w.ctx, members, 0, func(ctx context.Context, m *machine) (*clientv3.StatusResponse, error) {
			return m.Admin.Status(ctx, "")
		}) {
			if status.RaftTerm >= term {
				leader, term = status.Leader, status.RaftTerm
			}
		}
		return leader, term
	}
	former, formerTerm := lead()
	return call{
		name: "MoveLeader", argument: w.describe(id),
		do: func(ctx context.Context) error { return w.admin.MoveLeader(ctx, key, id) },
		check: func(bool) string {
			// It may have led, and lost the next election.
			if leader, term := lead(); leader != id && leader != 0 && formerTerm != 0 && (term == formerTerm || term == formerTerm+1 && former != id) {
				return w.describe(leader) + " leads"
			}
			return ""
		},
	}
}

func (w *world) addLearner(m *machine) call {
	var id uint64
	return call{
		name: "AddLearner", argument: m.Node,
		do: func(ctx context.Context) (err error) { id, err = w.admin.AddLearner(ctx, key, m.PeerURL()); return err },
		check: func(bool) string {
			switch listed := w.listed(id); {
			case listed == nil && w.doomed[id]:
			case listed == nil || !slices.Contains(listed.GetPeerURLs(), m.PeerURL()):
				return fmt.Sprintf("the majority lists no member %x at its URL", id)
			case w.owners[id] != m && listed.GetName() != "":
				return "the member is another machine's: " + w.describe(id)
			default:
				w.owners[id] = m // One that has never started is whoever's starts as it.
			}
			return ""
		},
		after: func() { w.start(m) },
	}
}

func (w *world) promote(id uint64) call {
	return call{
		name: "Promote", argument: w.describe(id),
		do: func(ctx context.Context) error { return w.admin.Promote(ctx, key, id) },
		check: func(bool) string {
			if listed := w.listed(id); listed == nil && !w.doomed[id] || listed != nil && (listed.GetIsLearner() || listed.GetName() == "") {
				return fmt.Sprintf("the majority lists it as %v", listed)
			}
			return ""
		},
	}
}

func (w *world) defragment() call {
	return call{name: "Defragment", do: func(ctx context.Context) error {
		_, err := w.admin.Defragment(ctx, key, etcdadmin.WithThresholds(0, 0), etcdadmin.WithHandover())
		return err
	}}
}

// alarms returns the majority's.
func (w *world) alarms() []*pb.AlarmMember {
	if list, known := askAny(&w.oracle, promptly, func(ctx context.Context, m *machine) (*clientv3.AlarmResponse, error) { return m.Admin.AlarmList(ctx) }); known {
		return list.Alarms
	}
	return nil
}

func (w *world) recoverSpace() call {
	var result etcdadmin.SpaceResult
	return call{
		name: "RecoverSpace",
		do: func(ctx context.Context) (err error) {
			result, err = w.admin.RecoverSpace(ctx, key, etcdadmin.WithQuota(2<<30), etcdadmin.WithCompaction(10))
			return err
		},
		check: func(bool) string {
			if alarms := w.alarms(); result.Done && len(alarms) > 0 || !result.Done && result.Step == "" {
				return fmt.Sprintf("its result is %+v, with the alarms %v", result, alarms)
			}
			return ""
		},
	}
}

func (w *world) disarm() call {
	alarm := etcdadmin.Alarm{MemberID: pick(w, w.list).GetID(), Type: etcdadmin.AlarmNoSpace}
	if w.writable {
		if raised := pick(w, w.alarms()); raised != nil {
			alarm.MemberID = raised.GetMemberID()
		}
	}
	return call{
		name: "Disarm",
		do:   func(ctx context.Context) error { return w.admin.Disarm(ctx, key, alarm) },
		check: func(bool) string {
			if slices.ContainsFunc(w.alarms(), func(raised *pb.AlarmMember) bool { return raised.GetMemberID() == alarm.MemberID }) {
				return "the majority still has the alarm"
			}
			return ""
		},
	}
}

func (w *world) verify() call { return w.verifyInto(&etcdadmin.Verification{}) }

func (w *world) verifyInto(result *etcdadmin.Verification) call {
	return call{
		name: "Verify",
		do:   func(ctx context.Context) (err error) { *result, err = w.admin.Verify(ctx, key); return err },
		check: func(bool) string {
			digests, complete := w.contents()
			if !complete {
				return ""
			}
			holders := map[[sha256.Size]byte]int{}
			for _, digest := range digests {
				holders[digest]++
			}
			var want, got []string
			for m, digest := range digests {
				if most := slices.Max(slices.Collect(maps.Values(holders))); most > len(digests)/2 && holders[digest] < most {
					want = append(want, m.Node)
				}
			}
			for _, odd := range result.Odd {
				got = append(got, w.owners[odd.ID].Node)
			}
			slices.Sort(want)
			slices.Sort(got)
			w.outcomes.add(fmt.Sprint("verdicts of Verify: consistent: ", len(holders) == 1))
			if result.Consistent != (len(holders) == 1) || !slices.Equal(got, want) {
				return fmt.Sprintf("is wrong: it says consistent: %v, odd: %v, and there are %d kinds of data, odd: %v", result.Consistent, got, len(holders), want)
			}
			return ""
		},
	}
}

func (w *world) snapshot() call {
	var data bytes.Buffer
	var result etcdadmin.SnapshotResult
	acknowledged, acknowledgedRevision := w.ledger.read()
	return call{
		name: "Snapshot",
		do:   func(ctx context.Context) (err error) { result, err = w.admin.Snapshot(ctx, key, &data); return err },
		check: func(steady bool) string {
			revision, lacking, err := readSnapshot(w.t.TempDir(), data.Bytes(), acknowledged)
			testutil.NoError(w.t, err)
			w.outcomes.add(fmt.Sprint("snapshots: linearizable: ", result.Linearizable))
			switch {
			case w.damaged && (!steady || !w.hasSoundWitness()):
			case !w.damaged && revision < result.Revision:
				return fmt.Sprintf("it holds revision %d, not %d", revision, result.Revision)
			case result.Linearizable && (len(lacking) > 0 || !w.damaged && result.Revision < acknowledgedRevision):
				return fmt.Sprintf("it is called linearizable at revision %d, and lacks %d acknowledged writes up to revision %d", result.Revision, len(lacking), acknowledgedRevision)
			}
			return ""
		},
	}
}

// hasSoundWitness reports whether anything can show that a member's data is damaged:
// another voter with other data must work, and be within the operator's reach.
func (w *world) hasSoundWitness() bool {
	onlyDamage := !slices.ContainsFunc(w.faults, func(f string) bool { return !strings.HasPrefix(f, "rot") && !strings.HasPrefix(f, "lost writes") })
	digests, complete := w.contents()
	return onlyDamage && complete && len(slices.Compact(slices.Collect(maps.Values(digests)))) > 1
}
