//go:build etcdproc

package explore

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var key = types.NamespacedName{Namespace: "default", Name: "c1"}

// These are shorter than the defaults, to fit more into a run.
const (
	election    = 500 * time.Millisecond
	grace       = 400 * time.Millisecond
	dialTimeout = 2 * time.Second
)

// machine is a host and the etcd that it was made for.
type machine struct {
	*etcdproc.Member
	// started is set once its etcd has been started.
	started bool
	// dead is set once it is gone for good, and inherited once another has its address.
	dead, inherited bool
}

// world is one schedule's cluster, and an operator that looks after it. Only the
// test's goroutine uses it, but for a restart's function.
type world struct {
	oracle
	t        *testing.T
	rand     *rand.Rand
	rig      *etcdproc.Cluster
	outcomes *tally
	began    time.Time
	history  []string

	// faults are those in force. struck has the machines that they are on.
	faults []string
	struck map[*machine]bool
	// writable is set if the cluster took a write when that was last tried.
	writable bool
	// damaged is set once a member's data has been.
	damaged bool
	// doomed has the members whose removal may still take effect.
	doomed map[uint64]bool
	// backup is a snapshot from the start.
	backup []byte
	// told has the machines that have been told to restart, and have yet to.
	told map[*machine]*restart
	// newest is the program for newcomers, since no older one can join once all members run it.
	newest program
	// mu is held during a call by a restart's function, and by a fault that interrupts the call.
	mu sync.Mutex

	route atomic.Pointer[[]etcdpool.Endpoint]
	pool  *etcdpool.Pool
	admin *etcdadmin.Admin
}

func newWorld(t *testing.T, seed uint64, servers string, outcomes *tally) *world {
	w := &world{t: t, rand: rand.New(rand.NewPCG(seed, 0)), outcomes: outcomes, began: time.Now(), struck: map[*machine]bool{}, doomed: map[uint64]bool{}}
	w.told = map[*machine]*restart{}
	w.newest = programs[slices.IndexFunc(programs, func(p program) bool { return strings.HasSuffix(servers, p.path) })] // The rig gives newcomers the last.
	t.Cleanup(func() {
		if t.Failed() || *trace {
			t.Log("the schedule:\n" + strings.Join(w.history, "\n"))
		}
	})
	options := etcdproc.Options{Servers: servers, Members: pick(w, []int{1, 1, 2, 3, 3, 3, 3, 5}), Election: election}
	// etcd's own check of a change would often hide that ours has failed.
	options.Flags = []string{fmt.Sprint("--strict-reconfig-check=", w.chance(30))}
	w.log("%d members of %s, with %s", options.Members, servers, options.Flags[0])
	w.rig = etcdproc.New(t, options)
	w.oracle = oracle{ctx: t.Context(), owners: map[uint64]*machine{}, ledger: &ledger{}}
	for _, m := range w.rig.Members() {
		w.machines = append(w.machines, &machine{Member: m, started: true})
	}
	for range 100 { // With a short log, etcd itself would promote no learner that lags at all.
		w.writable = w.takesWrites(soon)
	}
	w.observe()
	w.backup = w.rig.Member(0).Snapshot()
	w.route.Store(&[]etcdpool.Endpoint{})
	w.startOperator()
	w.correctRoute()
	return w
}

// startOperator has a new pool and Admin, which know nothing.
func (w *world) startOperator() {
	if w.pool != nil {
		w.pool.Close()
	}
	w.pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: w.rig.Secrets(key, "root")},
		DialTimeout: dialTimeout, EtcdTimeout: 3 * time.Second, ProbeTimeout: time.Second,
		ProfileFor: func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			return etcdpool.Profile{Route: etcdpool.Direct{Endpoints: *w.route.Load()}}, nil
		},
	}))
	w.t.Cleanup(w.pool.Close)
	w.admin = etcdadmin.New(w.pool, etcdadmin.WithGrace(grace))
}

// setRoute returns once the pool follows the route.
func (w *world) setRoute(route []etcdpool.Endpoint) {
	w.route.Store(&route)
	w.pool.Refresh(key)
	var want []string
	for _, e := range route {
		want = append(want, e.Node)
	}
	slices.Sort(want)
	testutil.EventuallyEqual(w.t, "the pool's nodes", func() string {
		nodes, err := w.pool.EtcdNodes(w.ctx, key)
		return fmt.Sprint(nodes, err)
	}, fmt.Sprint(want, nil))
}

// correctRoute names the machines that live, and no other.
func (w *world) correctRoute() {
	var route []etcdpool.Endpoint
	for _, m := range w.living() {
		route = append(route, etcdpool.Endpoint{Node: m.Node, Address: m.Relay.Addr()})
	}
	w.setRoute(route)
	w.faults = slices.DeleteFunc(w.faults, func(f string) bool { return strings.HasPrefix(f, staleRoute) })
}

const staleRoute = "a stale route"

func (w *world) living() []*machine { return w.where(func(m *machine) bool { return !m.dead }) }

// create makes a machine, which may have the address or the name of one that is gone.
// The route gains it, unless it is left to say that the address is the former machine's.
func (w *world) create() *machine {
	var node string
	m := &machine{}
	isGone := func(m *machine) bool { return m.dead && !m.inherited }
	isInRoute := func(m *machine) bool {
		return slices.ContainsFunc(*w.route.Load(), func(e etcdpool.Endpoint) bool { return e.Address == m.Relay.Addr() })
	}
	former := cmp.Or(pick(w, w.where(func(m *machine) bool { return isGone(m) && isInRoute(m) })), pick(w, w.where(isGone)))
	if former != nil && w.chance(25) && w.where(func(m *machine) bool { return !m.dead && m.Node == former.Node }) == nil {
		node = former.Node
	}
	if former != nil && w.chance(75) {
		m.Member, former.inherited = w.rig.Inherit(node, former.Member), true
		w.log("%s is made at the address of %s", m.Node, former.Node)
	} else {
		m.Member = w.rig.Prepare(node)
		w.log("%s is made", m.Node)
	}
	if w.chance(20) {
		m.Name = strings.ToUpper(m.Node)
	}
	w.machines = append(w.machines, m)

	route := slices.Clone(*w.route.Load())
	atItsAddress := func(e etcdpool.Endpoint) bool { return e.Address == m.Relay.Addr() }
	if i := slices.IndexFunc(route, atItsAddress); i >= 0 && route[i].Node != m.Node && w.chance(75) {
		w.noteFault(staleRoute, staleRoute+": it still says "+route[i].Node)
		return m
	}
	route = slices.DeleteFunc(route, func(e etcdpool.Endpoint) bool { return atItsAddress(e) || e.Node == m.Node })
	w.setRoute(append(route, etcdpool.Endpoint{Node: m.Node, Address: m.Relay.Addr()}))
	return m
}

// start starts a machine that has been added, and waits for a moment for it to serve.
func (w *world) start(m *machine) {
	id := w.idOf(m)
	report, err := w.admin.Inspect(w.ctx, key)
	initialCluster, unlisted := report.InitialCluster(id, m.Name)
	if err != nil || unlisted != nil || m.Running() {
		return
	}
	w.log("%s starts", m.Node)
	m.Install(w.newest.path)
	m.Join(initialCluster)
	m.started = true
	for began := time.Now(); m.Running() && time.Since(began) < 2*time.Second; {
		if m.Identify() == nil {
			return
		}
	}
}

// destroy leaves etcd's list and the route as they are.
func (w *world) destroy(m *machine) {
	w.log("%s is gone for good", m.Node)
	w.rig.Discard(m.Member)
	m.dead = true
}

// clearAway destroys the machines whose members have been removed.
func (w *world) clearAway() {
	for _, m := range w.living() {
		if m.started && w.idOf(m) == 0 {
			w.destroy(m)
		}
	}
}

func (w *world) chance(percent int) bool { return w.rand.IntN(100) < percent }

// pick returns the zero value if there is no choice.
func pick[T any](w *world, choices []T) (choice T) {
	if len(choices) > 0 {
		choice = choices[w.rand.IntN(len(choices))]
	}
	return choice
}

func (w *world) log(format string, args ...any) {
	if line := fmt.Sprintf(format, args...); len(w.history) == 0 || !strings.HasSuffix(w.history[len(w.history)-1], line) { // A recipe repeats itself.
		w.history = append(w.history, fmt.Sprintf("%6.2f %s", time.Since(w.began).Seconds(), line))
	}
}
