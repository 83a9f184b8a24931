//go:build etcdproc

package explore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// This file has the calls of Restart, with the functions and the callers that it may meet.

// function is what the function that Restart calls does.
type function string

const (
	restartsAtOnce function = "restarts at once"
	restartsLater  function = "returns first"
	// restartsCutOff starts a process that cannot catch up for a while.
	restartsCutOff function = "restarts the member cut off from its peers"
	failsAtOnce    function = "fails"
	// failsAfterOrder stands for a request whose answer is lost.
	failsAfterOrder function = "fails, and yet the member is told"
	failsToStart    function = "stops the member, and fails"
)

// caller is what becomes of the operator that calls Restart.
type caller string

const (
	waits      caller = "waits"
	givesUp    caller = "gives up"
	isReplaced caller = "is replaced"
)

const (
	// noteKey is where Restart notes the member that has been told to stop.
	noteKey = "etcdpool/restart"
	// stopGrace is how long a member has to stop in good order. One that is frozen or stalled never does.
	stopGrace = 300 * time.Millisecond
	// cutOffFor is how long restartsCutOff keeps the member from its peers. It outlasts an inspection, which
	// may wait for a dial.
	cutOffFor = dialTimeout + 2*grace
	// patienceUnderFaults bounds a Restart whose member may be unable to come back.
	patienceUnderFaults = 3 * time.Second
)

var errFunction = errors.New("the function fails")

// restart is one call of Restart. Its choices are made beforehand, since only the test's goroutine may draw them.
type restart struct {
	w        *world
	id       uint64
	m        *machine
	function function
	// delay is how long the member runs on after a function that returns first.
	delay time.Duration
	// graceful is set for a stop in good order, and dwells if the member stays down until the cluster has taken a write.
	graceful, dwells bool
	caller           caller
	// leavesAfter is when a caller that does not wait leaves. With 0 it leaves as the function is called.
	leavesAfter   time.Duration
	acceptsOutage bool
	// install is the program that the member comes back with, or zero for its own.
	install program
	// faults is how many were in force at first. keepsWrites is set if the cluster must do without the member.
	faults      int
	keepsWrites bool

	// The world's mutex guards the rest while the call lasts.
	// started is when the new process did, or zero.
	started time.Time
	cutOff  bool
	// acknowledged is the ledger's revision just before the new process started.
	acknowledged int64
	// broken says which promise has been broken, if any.
	broken string
}

// planRestart returns a restart that works, and that its caller waits for.
func (w *world) planRestart(id uint64) *restart {
	r := &restart{
		w: w, id: id, m: w.owners[id], function: pick(w, []function{restartsAtOnce, restartsAtOnce, restartsLater}), caller: waits,
		delay: time.Duration(w.rand.IntN(500)) * time.Millisecond, graceful: w.chance(50), dwells: w.chance(60),
		faults: len(w.faults),
	}
	if len(w.faults) == 0 && !r.needsOutage() && w.chance(15) {
		r.function = restartsCutOff
	}
	r.acceptOutage(r.needsOutage() && w.chance(80) || w.chance(10))
	return r
}

func (r *restart) needsOutage() bool {
	return len(r.w.members(false)) <= 2 && !r.w.listed(r.id).GetIsLearner()
}

func (r *restart) acceptOutage(accepted bool) {
	r.acceptsOutage, r.keepsWrites = accepted, r.w.writable && (!accepted || !r.needsOutage())
}

// planAnyRestart returns a restart whose function may fail, and whose caller may leave at any point.
func (w *world) planAnyRestart(id uint64) *restart {
	r := w.planRestart(id)
	switch roll := w.rand.IntN(100); {
	case roll < 25:
		r.function = pick(w, []function{failsAtOnce, failsAfterOrder, failsToStart})
	case roll < 55:
		r.caller, r.leavesAfter = pick(w, []caller{givesUp, isReplaced}), time.Duration(w.rand.IntN(4<<w.rand.IntN(9)))*time.Millisecond
	default:
		r.install = w.allowedProgram(id, programs)
	}
	return r
}

// abandonARestart leaves a member that has been told to stop and still runs, unless Restart refuses.
func (w *world) abandonARestart() {
	r := w.planRestart(pick(w, w.list).GetID())
	if r.function = pick(w, []function{restartsLater, restartsLater, failsAfterOrder}); r.function == restartsLater {
		r.caller, r.delay = pick(w, []caller{givesUp, isReplaced}), time.Hour
	}
	_ = w.judge(r.call(), false)
	w.followUp()
}

func (r *restart) call() call {
	argument := fmt.Sprintf("%s; the function %s; the caller %s", r.w.describe(r.id), r.function, r.caller)
	if r.acceptsOutage {
		argument += "; an outage is accepted"
	}
	if r.install != (program{}) {
		argument += "; to " + r.install.version.String()
	}
	var lacking string
	return call{
		name: "Restart", argument: argument,
		mayCostWrites: !r.keepsWrites && (r.faults > 0 || r.function == failsToStart),
		do: func(ctx context.Context) error {
			err := r.do(ctx)
			if err == nil {
				lacking = r.whyNotCaughtUp()
			}
			return err
		},
		always: r.conclude,
		check: func(steady bool) string {
			if !steady || r.w.doomed[r.id] {
				return ""
			}
			return lacking
		},
	}
}

// do calls Restart, and returns once the caller and a late stop have nothing more to do.
func (r *restart) do(ctx context.Context) error {
	defer r.reconnect()
	var beside sync.WaitGroup
	defer beside.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	leave := func() {
		if r.caller == isReplaced {
			r.w.pool.Close()
		}
		cancel()
	}
	after := func(delay time.Duration, act func()) {
		beside.Go(func() {
			select {
			case <-time.After(delay):
				act()
			case <-ctx.Done():
			}
		})
	}
	if r.caller != waits && r.leavesAfter > 0 {
		after(r.leavesAfter, leave)
	}
	var options []etcdadmin.ChangeOption
	if r.acceptsOutage {
		options = append(options, etcdadmin.WithAcceptedOutage())
	}
	err := r.w.admin.Restart(ctx, key, r.id, func(context.Context) error {
		if r.caller != waits && r.leavesAfter == 0 {
			defer leave()
		}
		if !r.tell() {
			return errFunction
		}
		switch r.function {
		case restartsLater:
			after(r.delay, r.carryOut)
		case restartsCutOff:
			r.carryOut()
			after(cutOffFor, r.reconnect)
		case restartsAtOnce, failsToStart:
			r.carryOut()
		}
		if r.function == failsAfterOrder || r.function == failsToStart {
			return errFunction
		}
		if r.faults > 0 {
			after(patienceUnderFaults, cancel)
		}
		return nil
	}, options...)
	returned := time.Now()

	r.w.mu.Lock()
	defer r.w.mu.Unlock()
	switch {
	case err != nil:
	case r.started.IsZero() || r.started.After(returned):
		r.broken = "gave nil, and no new process has started"
	case r.cutOff:
		r.broken = "gave nil, and the member cannot have caught up"
	}
	return err
}

// tell judges that the function is called, and reports whether it has ordered the member to restart.
func (r *restart) tell() bool {
	w := r.w
	w.mu.Lock()
	defer w.mu.Unlock()
	voters := w.members(false)
	away := slices.IndexFunc(voters, func(other *machine) bool { return other != r.m && (!other.Running() || w.told[other] != nil) })
	if away >= 0 && r.isSteady() && slices.Contains(voters, r.m) && slices.Contains(w.working(), r.m) {
		r.broken = fmt.Sprintf("told a voter that works to stop, while %s is down or about to be", voters[away].Node)
	}
	if r.function == failsAtOnce || r.m.dead || r.m == w.split || !w.hasServed(r.m) {
		return false
	}
	w.told[r.m] = r
	return true
}

// isSteady reports whether no fault has come since the restart was planned.
func (r *restart) isSteady() bool { return len(r.w.faults) == r.faults }

// carryOut does as a kubelet does with a member that has been told to restart.
func (r *restart) carryOut() {
	w, m := r.w, r.m
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.told, m)
	if m.dead {
		return
	}
	if r.graceful {
		m.stopWithin(stopGrace)
	} else {
		m.Kill()
	}
	w.log("%s has stopped", m.Node)
	if r.dwells && r.keepsWrites && r.isSteady() && !w.takesWrites(soon) {
		r.broken = "cost the cluster its writes while the member was down"
	}
	if r.function == failsToStart {
		w.struck[m] = true
		w.noteFault("a failed start", "a failed start on "+m.Node)
		return
	}
	if r.install != (program{}) {
		w.install(m, r.install)
	}
	_, r.acknowledged = w.ledger.read()
	if r.cutOff = r.function == restartsCutOff; r.cutOff {
		m.Isolate()
	}
	r.started = time.Now()
	m.Start()
}

// reconnect ends the isolation in which the member has started, if there is one.
func (r *restart) reconnect() {
	r.w.mu.Lock()
	defer r.w.mu.Unlock()
	if r.cutOff {
		r.cutOff = false
		r.m.Heal()
	}
}

// stopWithin stops the process in good order, and kills it if that takes too long.
func (m *machine) stopWithin(limit time.Duration) {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		m.Stop()
	}()
	select {
	case <-stopped:
	case <-time.After(limit):
		m.Kill()
		<-stopped
	}
}

// whyNotCaughtUp returns "" if the member has the writes that were acknowledged before it started.
func (r *restart) whyNotCaughtUp() string {
	ctx, cancel := context.WithTimeout(r.w.ctx, 3*promptly)
	defer cancel()
	reply, err := r.m.Admin.Get(ctx, "any", clientv3.WithSerializable())
	r.w.mu.Lock()
	defer r.w.mu.Unlock()
	switch {
	case err != nil:
		return fmt.Sprint("the member does not serve: ", err)
	case reply.Header.GetRevision() < r.acknowledged && !r.w.damaged:
		return fmt.Sprintf("the member is at revision %d, and %d was acknowledged before it started", reply.Header.GetRevision(), r.acknowledged)
	}
	return ""
}

// conclude returns the promise that the call has broken, whatever its result, or "".
func (r *restart) conclude() string {
	w := r.w
	if r.caller == isReplaced {
		w.startOperator()
	}
	if r.broken == "" && !r.started.IsZero() && r.install != (program{}) && r.isSteady() && !w.doomed[r.id] && !w.canRun(r.m) {
		return fmt.Sprintf("shows that MayUpgrade allowed a version with which the member cannot run; its log ends:\n%s", r.m.LogTail())
	}
	return r.broken
}

// followUp goes on after a call that may have left a member about to stop. It tries changes that would count on that
// member, and then the member stops.
func (w *world) followUp() {
	for _, m := range w.where(func(m *machine) bool { return w.told[m] != nil }) {
		abandoned := w.told[m]
		w.outcomes.add("restarts that were abandoned before the stop")
		// With an alarm, an outage is accepted in place of the note.
		if !abandoned.acceptsOutage || len(w.alarms()) == 0 {
			w.countOn(m)
		}
		abandoned.dwells = true
		if abandoned.carryOut(); abandoned.broken != "" {
			w.t.Fatalf("the abandoned restart of %s %s", m.Node, abandoned.broken)
		}
		w.writable = w.takesWrites(promptly) && !w.hidesStalledDatabase() || len(w.faults) == 0 && w.takesWrites(soon)
	}
	// A note that is left holds up other changes, which would then seldom be explored.
	if len(w.told) == 0 && w.writable && w.chance(70) {
		w.deleteNote()
	}
}

func (w *world) deleteNote() {
	askAny(&w.oracle, promptly, func(ctx context.Context, m *machine) (*clientv3.DeleteResponse, error) {
		return m.Admin.Delete(ctx, noteKey)
	})
}

// countOn tries to restart or remove a voter other than m. It first tries to promote m, if that is a learner.
func (w *world) countOn(m *machine) {
	if slices.Contains(w.members(true), m) {
		_ = w.judge(w.promote(w.idOf(m)), false)
	}
	switch other := pick(w, slices.DeleteFunc(w.members(false), func(other *machine) bool { return other == m })); {
	case other == nil:
	case w.chance(30):
		_ = w.judge(w.remove(w.idOf(other)), false)
	default:
		r := w.planRestart(w.idOf(other))
		r.function = restartsAtOnce
		_ = w.judge(r.call(), false)
	}
}
