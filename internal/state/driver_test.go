package state_test

import (
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// timings are the pool's defaults, with no jitter.
var timings = rules.Timings{
	DialTimeout: 10 * time.Second, ProbeTimeout: 5 * time.Second, ProbeInterval: 10 * time.Second,
	RefreshInterval: 5 * time.Minute, IdleTimeout: 30 * time.Minute,
	Backoff: func(n int) time.Duration { return min(time.Second<<min(n-1, 5), 30*time.Second) },
	Jitter:  func(d time.Duration) time.Duration { return d },
	Spread:  func(d time.Duration) time.Duration { return d },
}

// failer is a *testing.T or a *rapid.T.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// driver stands in for package cluster. It keeps the same books and does no
// I/O: a test supplies each job's result. It fails the test if the machine asks
// for something that the real driver could not do.
type driver struct {
	t       failer
	machine *state.Machine
	now     time.Time
	view    state.View
	// observe sees each action before it is performed.
	observe func(state.Action)
	// sent, which may be nil, sees each event before the machine does.
	sent  func(state.Event)
	idle  bool
	ended bool

	jobs     map[state.ID]state.Action // those under way
	open     map[state.ID]*connection
	served   map[state.ID]state.ID // for each link, the connection of its latest Serve
	breakers map[state.ID]*breaker // those that are open
	verdicts []rules.Verdict       // for each waiter, from 1; 0 while it waits
}

type connection struct {
	link        state.ID
	credentials state.Credentials
	draining    bool
}

type breaker struct {
	cause   *rules.Error
	trips   int
	retryAt time.Time
}

// maxMembers is low, so that a story can pass it.
const maxMembers = 8

func newDriver(t failer, observe func(state.Action)) *driver {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	machine := state.New(now, "default/prod", timings, maxMembers)
	return &driver{
		t: t, machine: machine, now: now, view: machine.View(), observe: observe,
		jobs: map[state.ID]state.Action{}, open: map[state.ID]*connection{},
		served: map[state.ID]state.ID{}, breakers: map[state.ID]*breaker{},
	}
}

// send steps the machine with an event, and with the trips that follow from it.
func (d *driver) send(event state.Event) {
	d.t.Helper()
	for queue := []state.Event{event}; len(queue) > 0 && !d.ended; queue = queue[1:] {
		if d.sent != nil {
			d.sent(queue[0])
		}
		_, isTick := queue[0].(state.Tick)
		mayBePutOff := isTick && d.machine.AtRest()
		actions := d.machine.Step(d.now, queue[0])
		if mayBePutOff && slices.ContainsFunc(actions, isPressing) {
			d.t.Fatalf("a tick that the driver may put off has led to %+v", actions)
		}
		before := d.view
		d.view = d.machine.View()
		if d.machine.StillShows(&before) && !reflect.DeepEqual(untimed(before), untimed(d.view)) {
			d.t.Fatalf("callers would keep the view %+v, and not see %+v", before, d.view)
		}
		for _, action := range actions {
			d.observe(action)
			d.perform(action)
			if trip, ok := action.(state.Trip); ok {
				queue = append(queue, d.tripped(trip.Link))
			}
		}
	}
	for _, l := range d.links() {
		conn := d.open[l.Use.Connection]
		if l.Serving() && (conn == nil || conn.draining || conn.credentials != l.Use.Credentials || d.served[l.ID] != l.Use.Connection) {
			d.t.Fatalf("link %d shows the connection %d, which the driver would not give to callers", l.ID, l.Use.Connection)
		}
	}
}

// isPressing reports whether an action is more than routine work.
func isPressing(action state.Action) bool {
	switch a := action.(type) {
	case state.Probe, state.End:
		return false
	case state.Dial:
		return a.Urgent
	case state.ReadProfile:
		return a.Urgent
	default:
		return true
	}
}

// untimed leaves out the times of the serving links' probes.
func untimed(v state.View) state.View {
	links := append([]state.LinkView{v.API}, v.Members...)
	for i := range links {
		if links[i].Serving() {
			links[i].LastProbe, links[i].LastSuccess = time.Time{}, time.Time{}
		}
	}
	v.API, v.Members = links[0], links[1:]
	return v
}

// finish ends a job, if it is still under way, and sends its result in any case.
func (d *driver) finish(id state.ID, result state.Event) {
	d.t.Helper()
	switch r := result.(type) {
	case state.Dialled:
		if dial, wanted := d.jobs[id].(state.Dial); wanted && r.Err == nil {
			d.open[id] = &connection{link: dial.Link, credentials: dial.Credentials}
		}
	case state.Drained:
		delete(d.open, id)
	}
	delete(d.jobs, id)
	d.send(result)
}

func (d *driver) perform(action state.Action) {
	d.t.Helper()
	switch a := action.(type) {
	case state.AwaitAdmission:
		d.jobs[a.ID] = a
	case state.ReadProfile:
		d.jobs[a.ID] = a
	case state.LoadKubeconfig:
		d.jobs[a.ID] = a
	case state.LoadEtcd:
		d.jobs[a.ID] = a
	case state.WatchPods:
		d.jobs[a.ID] = a
	case state.Dial:
		d.jobs[a.ID] = a
	case state.Probe:
		d.usable(a.Connection)
		d.jobs[a.ID] = a
	case state.Cancel:
		if d.jobs[a.ID] == nil && d.open[a.ID] == nil {
			d.t.Fatalf("job %d was cancelled after its end", a.ID)
		}
		delete(d.jobs, a.ID)
		delete(d.open, a.ID)
	case state.Serve:
		if d.usable(a.Connection).link != a.Link {
			d.t.Fatalf("link %d was given another link's connection", a.Link)
		}
		d.served[a.Link] = a.Connection
	case state.SwapToken:
		d.usable(a.Connection).credentials = d.usable(a.From).credentials
	case state.Drain:
		d.usable(a.ID).draining = true
	case state.Trip:
		d.trip(a.Link, a.Cause)
	case state.ResetBreaker:
		delete(d.breakers, a.Link)
	case state.Answer:
		if d.verdicts[a.Waiter-1] != 0 {
			d.t.Fatalf("waiter %d got a second verdict", a.Waiter)
		}
		d.verdicts[a.Waiter-1] = a.Verdict
	case state.End:
		d.ended = true
	}
}

func (d *driver) usable(id state.ID) *connection {
	d.t.Helper()
	conn := d.open[id]
	if conn == nil || conn.draining {
		d.t.Fatalf("the connection %d is closed or draining", id)
	}
	return conn
}

// trip opens a link's breaker. The machine has yet to hear of that.
func (d *driver) trip(link state.ID, cause *rules.Error) {
	trips := 1
	if open := d.breakers[link]; open != nil {
		trips = open.trips + 1
	}
	d.breakers[link] = &breaker{cause: cause, trips: trips, retryAt: d.now.Add(timings.Backoff(trips))}
}

// tripped returns the event for an open breaker.
func (d *driver) tripped(link state.ID) state.Tripped {
	return state.Tripped{Link: link, Cause: d.breakers[link].cause}
}

func (d *driver) newWaiter() state.Waiter {
	d.verdicts = append(d.verdicts, 0)
	return state.Waiter(len(d.verdicts))
}

// pass moves the clock, with a Tick at each of the machine's deadlines and a
// call of ticked after it.
func (d *driver) pass(span time.Duration, ticked func()) {
	d.t.Helper()
	until := d.now.Add(span)
	for !d.ended && !d.machine.Deadline().After(until) {
		if d.machine.Deadline().After(d.now) {
			d.now = d.machine.Deadline()
		}
		d.send(state.Tick{Used: !d.idle})
		if !d.machine.Deadline().After(d.now) {
			d.t.Fatalf("the machine's deadline has passed even after a Tick, so its timer would spin")
		}
		ticked()
	}
	d.now = until
}

// links returns the API server's link and then the members'.
func (d *driver) links() []state.LinkView {
	return append([]state.LinkView{d.view.API}, d.view.Members...)
}

func sortedIDs[T any](m map[state.ID]T) []state.ID {
	return slices.Sorted(maps.Keys(m))
}
