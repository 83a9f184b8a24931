// Package cluster is the driver of one cluster. It tells a [state.Machine] the
// time and what has happened, does what the machine says, and publishes a
// [Snapshot] after each step. It decides nothing.
//
// One mutex guards the machine. Nothing blocks under it and no code of the
// user's runs there: each read, dial and probe has a goroutine, and sends its
// result as an event. One timer brings the machine its ticks, so a cluster at
// rest has no goroutine here.
//
// A caller takes a [Link] from a snapshot and begins a [Call] on it. A call needs the mutex only if it has something to
// report to the machine, such as a failure.
package cluster

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/events"
	"github.com/goetcdpool/go-etcdpool/internal/execplugin"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/metrics"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Cluster is one cluster, from its first use until it is evicted or forgotten.
// It is safe for concurrent use.
type Cluster struct {
	settings *Settings
	key      types.NamespacedName
	name     string // the key, as errors give it
	owner    Owner
	mapper   *mapper.Mapper
	meter    *metrics.Meter
	// requests is the rate limit of all API requests.
	requests *admission.Rate

	life    span
	running sync.WaitGroup // the goroutines of jobs, connections and the log
	plugins execplugin.Cache[state.APICredentials]
	etcd    etcdconn.Shared
	files   []string // the credentials' files, under the mutex of settings.files

	// Callers use these fields without the mutex.
	snapshot atomic.Pointer[Snapshot]
	usage    atomic.Int32
	holds    atomic.Int32

	mu         sync.Mutex
	machine    *state.Machine
	timer      *time.Timer
	gaveWay    bool         // the last tick was put off: see givesWay
	ending     state.Ending // 0 while the cluster lives
	profile    *Profile     // the latest that was read
	jobs       map[state.ID]*job
	circuits   map[state.ID]*circuit
	waiters    map[state.Waiter]chan<- rules.Verdict
	lastWaiter state.Waiter // the last waiter number that was given out
	callers    int          // how many callers are waiting for the cluster
	log        events.Log
	// These spans limit the life of streams that callers hold open. The span tunnels ends when the kubeconfig is
	// withdrawn, which closes callers' tunnels and commands. The span etcdHistory ends when etcd turns out to have been
	// replaced or restored, which ends callers' etcd watches and keep-alives.
	tunnels, etcdHistory span
}

// span is a context and the function that cancels it.
type span struct {
	ctx context.Context
	end context.CancelCauseFunc
}

func newSpan(parent context.Context) span {
	ctx, end := context.WithCancelCause(parent)
	return span{ctx: ctx, end: end}
}

// New returns a cluster that reads and dials nothing before [Cluster.Use]. The cluster resets mapper whenever the REST
// mappings that it has discovered may be out of date.
func New(settings *Settings, key types.NamespacedName, owner Owner, mapper *mapper.Mapper) *Cluster {
	c := &Cluster{
		settings: settings, key: key, name: key.String(), owner: owner, mapper: mapper, requests: admission.NewRate(settings.QPS, settings.Burst),
		life: newSpan(context.Background()), log: events.NewLog(settings.Logger, key),
		etcd: etcdconn.Shared{Timings: &settings.Timings, Clock: settings.Clock, Options: settings.EtcdDialOptions, MaxReply: settings.MaxResponseBytes},
		jobs: map[state.ID]*job{}, circuits: map[state.ID]*circuit{}, waiters: map[state.Waiter]chan<- rules.Verdict{},
	}
	c.tunnels, c.etcdHistory = newSpan(c.life.ctx), newSpan(c.life.ctx)
	c.whenEnded(c.life.ctx, settings.Clock.Run())
	c.whenEnded(c.life.ctx, func() { settings.files.set(c, nil) })

	c.mu.Lock()
	defer c.mu.Unlock()
	c.machine = state.New(time.Now(), c.name, settings.Timings, settings.MaxMembers)
	c.snapshot.Store(c.takeSnapshot())
	c.timer = time.AfterFunc(time.Until(c.machine.Deadline()), c.tick)
	c.meter = c.settings.Metrics.Add(key, c)
	return c
}

// Context returns a context that ends with the cluster. The context's cause is a connection error that says why the
// cluster ended.
func (c *Cluster) Context() context.Context { return c.life.ctx }

// Clock returns the clock that measures the time limits for the cluster's servers. It leaves out lost time.
func (c *Cluster) Clock() *task.Clock { return c.settings.Clock }

// Log returns the user's logger, with the cluster's name. Call it under no lock.
func (c *Cluster) Log() logr.Logger {
	return c.settings.Logger.WithValues("Cluster", klog.KRef(c.key.Namespace, c.key.Name))
}

// Scope returns a [rules.Scope], which builds connection errors that name this cluster and the target.
func (c *Cluster) Scope(target remoteerr.Target) rules.Scope {
	return rules.Scope{Cluster: c.name, Target: target}
}

// Send steps the machine with an event. It does not block.
func (c *Cluster) Send(event state.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.step(event)
}

// step applies an event, then any events that result at once from the machine's actions, and publishes the outcome.
// c.mu must be held.
func (c *Cluster) step(event state.Event) {
	for queue := []state.Event{event}; len(queue) > 0; queue = queue[1:] {
		if c.ending != 0 {
			return
		}
		for _, action := range c.machine.Step(time.Now(), queue[0]) {
			if result := c.perform(action); result != nil {
				queue = append(queue, result)
			}
			if c.ending != 0 {
				return
			}
		}
	}
	c.publish()
	c.followHeadStart()
	c.timer.Reset(time.Until(c.machine.Deadline()))
}

// publish replaces the snapshot, wakes all who wait, and announces what has changed, unless nothing has.
func (c *Cluster) publish() {
	if c.machine.StillShows(&c.Snapshot().View) {
		return
	}
	now := c.takeSnapshot()
	before := c.snapshot.Swap(now)
	close(before.outdated)
	c.log.Write(&c.running, &before.View, &now.View)
	c.settings.Hub.Publish(c.key, events.Between(&before.View, &now.View))
}

func (c *Cluster) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.givesWay() {
		c.gaveWay = true
		c.timer.Reset(c.settings.Spread(c.settings.GiveWay()))
		return
	}
	c.gaveWay = false
	used := c.usage.CompareAndSwap(usedLately, unused)
	tick := state.Tick{Used: used || c.holds.Load() > 0, LastAnswer: make(map[state.ID]time.Time, len(c.circuits))}
	for id, circuit := range c.circuits {
		tick.LastAnswer[id] = circuit.lastAnswer.Time()
	}
	c.step(tick)
}

// givesWay reports whether a tick should be put off, so that callers get the CPU. That is so while the process is late,
// if the tick would start only routine work. No tick is put off twice. c.mu must be held.
func (c *Cluster) givesWay() bool {
	return !c.gaveWay && c.ending == 0 && c.Clock().Late() && c.machine.AtRest()
}

// Forget ends the cluster for good, unless it has already ended. It does not wait.
func (c *Cluster) Forget(cause *rules.Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ending == 0 {
		c.stop(state.End{Kind: state.Forgotten, Cause: cause})
	}
}

// stop ends the cluster and all its jobs. c.mu must be held.
func (c *Cluster) stop(end state.End) {
	if end.Kind == state.Idle {
		stillUnused := c.usage.CompareAndSwap(unused, ended)
		if !stillUnused {
			return
		}
	}
	c.usage.Store(ended)
	c.ending = end.Kind
	c.life.end(end.Cause)
	for id := range c.jobs {
		c.cancel(id, end.Cause)
	}
	task.Discard(c.timer)
	c.meter.Remove()
	c.mapper.Reset()
	if end.Kind == state.Forgotten {
		c.settings.Hub.Withdraw(c.key, end.Cause)
	} else {
		// Publish no event for an eviction. The event would wake a reconciler, which would reconnect the cluster.
		c.settings.Hub.Withdraw(c.key, nil)
	}
}

// Ending returns why the cluster has ended, or 0 while it lives. Once Ending has returned a reason, the cluster
// publishes no more events or metrics.
func (c *Cluster) Ending() state.Ending {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ending
}

// Wait blocks until the cluster has ended, and its goroutines and sockets are gone.
func (c *Cluster) Wait() {
	<-c.life.ctx.Done()
	c.Ending() // This waits for the last step to release the mutex. No goroutine is started after that.
	c.running.Wait()
}

// Ended returns the error for a caller whose cluster, or etcd history, has ended. ctx is the context of that cluster or
// history, and its cause says why it ended.
func Ended(ctx context.Context, scope rules.Scope) *rules.Error {
	return scope.Retarget(context.Cause(ctx))
}

// The values of Cluster.usage. A caller swaps unused for usedLately, and an idle eviction swaps unused for ended. If
// the two race, exactly one succeeds, so a cluster that a caller has just begun to use is not evicted as idle.
const (
	usedLately int32 = iota // since the last tick
	unused
	ended
)

// Use asks the machine to keep a target connected from now on, and keeps the cluster from being evicted as idle for a
// while. It reports false if the cluster has ended.
func (c *Cluster) Use(target remoteerr.Target) bool {
	if c.usage.Load() == unused {
		c.usage.CompareAndSwap(unused, usedLately)
	}
	if c.usage.Load() == ended {
		return false
	}
	if s := c.Snapshot(); target == remoteerr.Etcd && !s.WantsEtcd || target == remoteerr.APIServer && !s.WantsAPI {
		c.Send(state.Wanted{Target: target})
	}
	return true
}

// Hold keeps the cluster from being evicted as idle until release is called. It is safe to call release more than once.
func (c *Cluster) Hold() (release func()) {
	c.holds.Add(1)
	return sync.OnceFunc(func() { c.holds.Add(-1) })
}

// Alive reports whether the cluster has not ended.
func (c *Cluster) Alive() bool { return c.life.ctx.Err() == nil }

// Settings are what all clusters of a pool share. etcdpool.Options explains
// those that users set.
type Settings struct {
	rules.Timings
	// Budget bounds a whole call that has no deadline. QueueLimit bounds such a call's wait for the rate limit, and
	// QueueLimitWithDeadline bounds the same wait for a call that has a deadline.
	Budget                             Budget
	QueueLimit, QueueLimitWithDeadline time.Duration
	Breaker                            breaker.Options

	MaxMembers, MaxResponseBytes int

	UserAgent       string
	QPS             float32
	Burst           int
	WrapTransport   func(http.RoundTripper) http.RoundTripper
	EtcdDialOptions []grpc.DialOption

	Clock   *task.Clock
	Slots   *admission.Slots
	Rereads *admission.Rate
	Hub     *events.Hub
	Metrics *metrics.Collector // nil if there are none
	Logger  logr.Logger

	// dials tracks how long successful dials take, over all clusters.
	dials latency
	files fileWatches
}

// Owner does the two jobs that need code from packages which import this one. Each method runs on a goroutine of its
// own, under no lock, and must return when ctx ends.
type Owner interface {
	// ReadProfile returns the cluster's profile, or a connection error.
	ReadProfile(ctx context.Context) (*Profile, error)
	// WatchPods watches etcd's pods, and sends the results to the cluster as events.
	WatchPods(ctx context.Context, job state.WatchPods)
}

// Profile is how a cluster's credentials are read and its servers are reached.
type Profile struct {
	state.Profile
	Loader kubeconfig.Loader
	// Files are the paths of the files that Loader reads. A change to one of them sets off a refresh.
	Files []string
	// APIDial opens the sockets to the API server, and DirectDial those of a
	// DirectRoute or a fallback. Either may be nil.
	APIDial, DirectDial task.DialFunc
}
