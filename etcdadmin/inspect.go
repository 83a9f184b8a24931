package etcdadmin

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Inspect asks all members for their status, and has each voter serve a linearizable read of the member
// list. If the connections are already open that takes one round trip, and it writes nothing to etcd's log,
// unless the pool has to log in again.
//
// Inspect makes further calls only where the answers settle too little. If a voter is slow with the linearizable
// list, it asks for that voter's local copy. If a learner is behind, it waits up to one grace period for the
// learner to catch up. If a member has refused connections, it waits for a new dial to that member. Before it
// reports a split, it asks all the members a second time. On etcd 3.4 a linearizable list takes two round trips.
//
// A member is not asked for its status if it is missing from the newest list that the pool
// knows. The request would make a member panic if it has been removed and is still running. If
// the list that this inspection reads has the member after all, the members are asked once more.
//
// Once a majority has answered, Inspect waits for the others for the grace
// period (see [WithGrace]), and with only a minority for three times that. A
// member that misses the wait is Unknown. If it gave no status, it is not waited
// for again until the pool has heard from it.
//
// A member does not miss the wait while its dial is queued in a busy pool, or has taken less than twice as long as other
// dials take at the time. Inspect waits about 10 s for such a dial, and then returns a connection error and an empty report.
//
// Sick members and a lost quorum are findings, not errors. The error is non-nil if
// there is no member list, and is a connection error if that is because nodes were
// out of reach. The report's Members is then not etcd's member list. It has one
// entry for each known node, which says what became of the attempt to ask that node.
func (a *Admin) Inspect(ctx context.Context, key types.NamespacedName) (Report, error) {
	began := time.Now()
	report, err := a.inspect(ctx, key)
	a.metrics.record(a.pool, key, began, report, err)
	return report, err
}

func (a *Admin) inspect(ctx context.Context, key types.NamespacedName) (Report, error) {
	nodes, err := a.pool.EtcdNodes(ctx, key)
	if err != nil {
		return Report{}, err
	}
	defer a.clock.Run()()
	began, since := time.Now(), a.clock.Start()
	f := a.gather(ctx, key, nodes, nil, began)
	started, listed := a.redial(ctx, key, f), f.wronglyLeftOut()
	if (started || len(listed) > 0 || f.mustReadFirst) && ctx.Err() == nil {
		f = a.gather(ctx, key, nodes, listed, began)
	}
	a.awaitLearners(ctx, key, f)
	if errors.Is(ctx.Err(), context.Canceled) {
		return Report{}, ctx.Err()
	}
	report, hasList := judge(f, a.named)
	if !hasList {
		return report, f.whyNoList(key)
	}
	if f.stillDialling != nil {
		return Report{}, f.stillDialling
	}
	// A new stall is dated from the start of this inspection, plus the time that this process has lost since.
	// Otherwise a pause of this process before it read the status would count as time in which the member stood still.
	known := a.memory.update(key, func(m *recollection) { m.stalls = m.stalls.after(report, began.Add(since.Lost())) })
	report.Restarting = known.restarting
	known.stalls.condemn(&report, began, stallGraces*a.grace)
	return report, nil
}

// withTimeout limits a wait for a member, and does not count time that this process loses.
func (a *Admin) withTimeout(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	stop := sync.OnceFunc(a.clock.Run())
	ctx, cancel := a.clock.WithTimeout(ctx, limit)
	return ctx, func() { cancel(); stop() }
}

// patience returns the time limit for a request that a working member answers at once, given the member's latency.
func (a *Admin) patience(latency time.Duration) time.Duration {
	return latency + minorityGraces*a.grace
}

// redial has the pool dial again each member whose "connection refused" may be out of date:
// the pool was backing off, so it returned the error of an earlier dial and tried nothing.
// It reports whether any of those members has started since.
//
// redial sets no time limit of its own on the dials. An API server may have died together with the member, and a
// tunnel then needs time to find another API server. If a node does not answer at all, only one inspection waits
// for the whole dial: the pool's last error is then a timeout and not a refusal, so the next redial skips the node.
func (a *Admin) redial(ctx context.Context, key types.NamespacedName, f *findings) (started bool) {
	var dials sync.WaitGroup
	for i := range f.nodes {
		n := &f.nodes[i]
		if failure, _ := remoteerr.Find(n.statusErr); !refused(n.statusErr) || !failure.BreakerOpen {
			continue
		}
		dials.Go(func() { _, n.statusErr = a.pool.EtcdMember(hint.Redial.On(ctx), key, n.name) })
	}
	dials.Wait()
	for i := range f.nodes {
		if n := &f.nodes[i]; n.status == nil && n.statusErr == nil {
			n.statusErr, started = errJustStarted, true
		}
	}
	return started
}

// awaitLearners does for learners what the linearizable read does for voters: it
// waits until each has applied what the voters had committed during the pass.
func (a *Admin) awaitLearners(ctx context.Context, key types.NamespacedName, f *findings) {
	committed := f.committed()
	var waits sync.WaitGroup
	for i := range f.nodes {
		n := &f.nodes[i]
		if !n.in(f.clusterID) || !n.status.IsLearner || n.status.RaftAppliedIndex >= committed {
			continue
		}
		waits.Go(func() {
			ctx, cancel := a.clock.WithTimeout(hint.SkipUnlisted.On(ctx), n.latency+a.grace)
			defer cancel()
			client, err := a.pool.EtcdMember(ctx, key, n.name)
			for pause := time.Millisecond; err == nil && n.status.RaftAppliedIndex < committed && pauseFor(ctx, pause); pause = min(2*pause, firstPause) {
				if status, err := client.Status(ctx, n.name); err == nil && status.Header.GetMemberId() == n.id {
					n.status = status
				}
			}
		})
	}
	waits.Wait()
}
