//go:build etcdproc

package explore

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
)

type fault struct {
	name   string
	weight int
	// strike reports whether the fault was possible.
	strike func(w *world, m *machine) bool
}

func always(strike func(*etcdproc.Member)) func(*world, *machine) bool {
	return func(w *world, m *machine) bool {
		strike(m.Member)
		w.struck[m] = true
		return true
	}
}

const (
	// greyFaults is how many of the first faults leave a member answering.
	greyFaults = 7
	// quickFaults is how many of them need no word from the cluster.
	quickFaults = 13
)

var faults = []fault{
	{"a stalled log", 4, always(func(m *etcdproc.Member) { m.StallDisk(etcdproc.LogFiles) })},
	{"a stalled disk", 2, always(func(m *etcdproc.Member) { m.StallDisk(etcdproc.AllFiles) })},
	{"a stalled database", 2, always(func(m *etcdproc.Member) { m.StallDisk(etcdproc.DatabaseFile) })},
	{"a slow peer link", 2, always(func(m *etcdproc.Member) { m.Throttle(8 << 10) })},
	{"isolation", 4, always((*etcdproc.Member).Isolate)},
	{"a link that only receives", 2, always((*etcdproc.Member).Mute)},
	{"a link that only sends", 2, always((*etcdproc.Member).Deafen)},
	{"a frozen process", 2, always((*etcdproc.Member).Freeze)},
	{"a crash", 2, always((*etcdproc.Member).Kill)},
	{"a power cut", 1, always((*etcdproc.Member).PowerOff)},
	{"a cut between two", 2, func(w *world, m *machine) bool {
		other := pick(w, slices.DeleteFunc(w.running(), func(other *machine) bool { return other == m }))
		if other != nil {
			m.CutFrom(other.Member)
			w.struck[m], w.struck[other] = true, true
		}
		return other != nil
	}},
	{"a silent client port", 2, func(_ *world, m *machine) bool { m.Relay.Freeze(); return true }},
	{"a slow client link", 1, func(_ *world, m *machine) bool { m.Relay.Delay(125 * time.Millisecond); return true }},
	{"a death", 4, func(w *world, m *machine) bool {
		if len(w.members(false)) == 1 && !w.listed(w.idOf(m)).GetIsLearner() {
			return false // Nothing would be left to restore.
		}
		w.destroy(m)
		return true
	}},
	{"NOSPACE", 1, func(w *world, m *machine) bool {
		_, raised := askAny(&w.oracle, promptly, func(ctx context.Context, via *machine) (*pb.AlarmResponse, error) {
			return pb.NewMaintenanceClient(via.Admin.ActiveConnection()).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: w.idOf(m), Alarm: pb.AlarmType_NOSPACE})
		})
		return raised
	}},
	{"rot", 3, damage(func(w *world, m *machine) {
		values, _ := w.ledger.read()
		m.Rot(pick(w, values))
	})},
	{"lost writes", 3, damage(func(w *world, m *machine) {
		m.LoseWrites(pick(w, []int{1, 3, 50}))
		m.AwaitReady()
	})},
	{"a forced new cluster", 3, func(w *world, m *machine) bool {
		if !w.isCalmVoter(m) || len(w.members(false)) < 3 {
			return false
		}
		m.ForceNewCluster()
		w.split, w.struck[m] = m, true
		w.takesWrites(soon) // The lone side lacks this one.
		return true
	}},
}

// damage strikes the data of at most one member.
func damage(strike func(*world, *machine)) func(*world, *machine) bool {
	return func(w *world, m *machine) bool {
		if w.damaged || !w.isCalmVoter(m) || len(w.members(false)) < 2 {
			return false
		}
		strike(w, m)
		w.damaged = true
		return true
	}
}

// isCalmVoter reports whether there is no fault, all machines work, and m has a vote.
func (w *world) isCalmVoter(m *machine) bool {
	return len(w.faults) == 0 && slices.Contains(w.members(false), m) && len(w.working()) == len(w.list)
}

func (w *world) hasUnstruckLearner() bool {
	return w.writable && w.split == nil && slices.ContainsFunc(w.members(true), func(m *machine) bool { return m.Running() && !w.struck[m] })
}

// ambush brings a grey fault on a member, and makes a change that would count on that
// member: its promotion, or another voter's restart or removal. Or it restarts the member, which
// may be unable to catch up. It reports whether it could.
func (w *world) ambush() bool {
	m := w.strike(faults[:greyFaults])
	switch other := pick(w, w.sparedVoters()); {
	case m != nil && slices.Contains(w.members(true), m):
		_ = w.judge(w.promote(w.idOf(m)), false)
	case m != nil && other != nil && w.chance(35):
		_ = w.judge(w.planRestart(w.idOf(pick(w, []*machine{m, other}))).call(), false)
		w.followUp()
	case m != nil && other != nil:
		_ = w.judge(w.remove(w.idOf(other)), false)
	default:
		return false
	}
	return true
}

// sparedVoters returns those with no fault, if another member has one.
func (w *world) sparedVoters() []*machine {
	return slices.DeleteFunc(w.members(false), func(m *machine) bool { return w.struck[m] || len(w.struck) == 0 })
}

// strike brings one of the faults on a member, which it returns, or nil if that was not
// possible. A learner is the likeliest, since it is soon promoted.
func (w *world) strike(among []fault) *machine {
	victims := w.members(w.hasUnstruckLearner() && w.chance(85))
	m, f := pick(w, slices.DeleteFunc(victims, func(m *machine) bool { return !m.Running() || w.struck[m] })), pickWeighted(w, among, func(f fault) int { return f.weight })
	if m == nil || !f.strike(w, m) {
		return nil
	}
	w.noteFault(f.name, f.name+" on "+m.Node)
	// A write would show a stalled disk, so often none is tried where the outcome is certain.
	if !w.mustBeWritable() || w.chance(30) {
		w.writable = w.takesWrites(3*promptly) && !w.hidesStalledDatabase()
	}
	return m
}

// hidesStalledDatabase reports whether the cluster has taken a write only because that has
// not reached a stalled database yet. Under NOSPACE none does.
func (w *world) hidesStalledDatabase() bool {
	if w.mustBeWritable() || !slices.ContainsFunc(w.faults, func(f string) bool { return strings.HasPrefix(f, "a stalled") }) {
		return false
	}
	time.Sleep(300 * time.Millisecond) // etcd commits every 100 ms.
	return !w.takesWrites(promptly) || len(w.alarms()) > 0
}

func (w *world) noteFault(kind, text string) {
	w.log("FAULT: %s", text)
	w.faults = append(w.faults, text)
	w.outcomes.add("faults: " + kind)
}

// mustBeWritable reports whether the cluster was, and a majority of its voters are untouched.
func (w *world) mustBeWritable() bool {
	voters := w.members(false)
	untouched := slices.DeleteFunc(slices.Clone(voters), func(m *machine) bool { return w.struck[m] || !m.Running() })
	return w.writable && len(untouched) > len(voters)/2
}

// heal ends every fault. What has died stays dead, and so does the lone side of a split.
func (w *world) heal() {
	if w.split != nil {
		w.destroy(w.split)
	}
	w.log("the faults stop")
	w.rig.Heal()
	w.faults, w.struck, w.split = nil, map[*machine]bool{}, nil
	for _, m := range w.living() {
		if w.hasServed(m) {
			m.Start()
		}
	}
	living := slices.DeleteFunc(w.members(false), func(m *machine) bool { return m.dead })
	w.writable = w.takesWrites(promptly) || len(living) > len(w.members(false))/2 && w.takesWrites(soon)
	if w.observe() {
		w.clearAway()
		w.correctRoute()
	}
}

func pickWeighted[T any](w *world, choices []T, weight func(T) int) T {
	var all []T
	for _, choice := range choices {
		all = append(all, slices.Repeat([]T{choice}, weight(choice))...)
	}
	return pick(w, all)
}
