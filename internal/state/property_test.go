package state_test

import (
	"flag"
	"maps"
	"math"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// TestMain fixes rapid's seed. For a longer search, pass -rapid.seed 0 -rapid.checks 100000.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// TestTheMachineKeepsItsPromises makes random moves in a world, and then lets
// the faults stop. After every step:
//
//   - Withdrawn credentials are never dialled, and nothing is open with them.
//   - A working connection is given up only for another that works.
//   - New credentials are dialled at once, but for churn, and a retry when it is due.
//   - A change is never sent again once it may have been applied.
//   - etcd's history ends only after a restore or a replacement.
//   - No waiter gets two verdicts, or one from a probe that was too early for it.
//
// In the end:
//
//   - Every link is Connected, with the newest credentials.
//   - Every waiter has a verdict.
//   - Every connection is closed.
//
// Over all worlds, every kind of event must have been sent on every kind of route.
func TestTheMachineKeepsItsPromises(t *testing.T) {
	sent := map[string]bool{}
	defer checkAllWereSent(t, sent)
	rapid.Check(t, func(t *rapid.T) {
		// With every kind of fault in every world, little would ever connect. So
		// each world has some of the moves, and always those that make progress.
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(moves)), func(name string) bool { return !rapid.Bool().Draw(t, name) })
		names = append(names, slices.Repeat([]string{"a job runs", "a result arrives", "all jobs finish"}, 2)...)
		w := newWorld(t)
		w.sent = func(e state.Event) { sent[reflect.TypeOf(e).Name()+" on "+w.inForce] = true }
		w.tell(state.Wanted{Target: remoteerr.APIServer})
		w.tell(state.Wanted{Target: remoteerr.Etcd})
		for step := range 100 {
			// A 0 makes no move, so that a failure shrinks to the moves that matter.
			// Adding the step spreads rapid's liking for small numbers over all moves.
			if n := rapid.IntRange(0, len(names)).Draw(t, "move"); n > 0 {
				name := names[(n+step)%len(names)]
				t.Log(name)
				moves[name](w)
			}
		}
		w.heal()
		w.checkRecovered()
		w.checkAllCloses()
	})
}

func checkAllWereSent(t *testing.T, sent map[string]bool) {
	source, err := os.ReadFile("event.go")
	events := regexp.MustCompile(`(\w+)\) apply\(`).FindAllStringSubmatch(string(source), -1)
	if len(events) == 0 {
		t.Fatalf("found no kind of event: %v", err)
	}
	for _, event := range events {
		for _, route := range routes {
			if !sent[event[1]+" on "+route] && !t.Failed() {
				t.Errorf("no %s was sent on a route of %s", event[1], route)
			}
		}
	}
}

// heal ends the faults, and gives the machine the time that the manual promises.
func (w *world) heal() {
	w.reportTrips()
	clear(w.down)
	for _, link := range sortedIDs(w.defragmenting) {
		if w.defragmenting[link] {
			w.tell(state.Defragmenting{Link: link, Ended: true})
		}
	}
	w.profileErr, w.noStorage = nil, false
	// A Secret that holds no credentials is mended. Otherwise the servers come to accept them.
	if w.kubeconfig == deleted || w.kubeconfig == damaged {
		w.kubeconfig = "A+mended"
	}
	if w.etcd == deleted || w.etcd == damaged {
		w.etcd = "X+mended"
	}
	w.accepted[w.kubeconfig], w.accepted[w.etcd] = true, true

	span := timings.Backoff(math.MaxInt) + 2*timings.ProbeInterval
	if pick(w, "noticed", true, false) {
		w.tell(state.RefreshRequested{Trigger: state.BySecret})
	} else {
		span += timings.RefreshInterval
	}
	w.settle()
	w.pass(span, w.settle)
}

func (w *world) checkRecovered() {
	if nodes, _ := w.view.Nodes(); !slices.EqualFunc(nodes, w.nodes, strings.HasPrefix) {
		w.t.Fatalf("the members are on %v, want %v", nodes, w.nodes)
	}
	for _, l := range w.links() {
		want := w.etcd
		if l.Scope.Node == "" {
			want = w.kubeconfig
		}
		if l.State != state.Connected || !l.Serving() || w.breakers[l.ID] != nil {
			w.t.Fatalf("the link to %q is %s and has not recovered: %v", l.Scope.Node, l.State, l.Err)
		}
		if got := w.name(l.Use.Credentials); got != want {
			w.t.Fatalf("the link to %q serves with %s, want %s", l.Scope.Node, got, want)
		}
	}
	if w.view.RefreshErr != nil {
		w.t.Fatalf("an update is still reported as unusable: %v", w.view.RefreshErr)
	}
	if w.view.Choose(state.AnyVoter, nil) == nil {
		w.t.Fatalf("no voter serves: %v", w.view.NoMember(state.AnyVoter, nil, w.now))
	}
	if waiter := slices.Index(w.verdicts, 0); waiter >= 0 {
		w.t.Fatalf("waiter %d has had no verdict", waiter+1)
	}
}

func (w *world) checkAllCloses() {
	if len(w.open) != len(w.links()) {
		w.t.Fatalf("%d links have the open connections %v", len(w.links()), sortedIDs(w.open))
	}
	w.kubeconfig, w.etcd = deleted, deleted
	w.tell(state.RefreshRequested{Trigger: state.BySecret})
	w.settle()
	if len(w.open) > 0 {
		w.t.Fatalf("the connections %v outlast their Secrets", sortedIDs(w.open))
	}
}
