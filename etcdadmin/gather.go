package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/unlisted"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// minorityGraces is how many grace periods a pass lasts after its first answer
// if no majority follows.
const minorityGraces = 3

var errLate = fmt.Errorf("the member did not answer in time for the inspection: %w", context.DeadlineExceeded)

// cutoff is a context whose deadline is decided while calls are under way.
// Cancelled with errLate, it reads as expired: the pool probes a member that
// outlasts a deadline, and takes no notice of a cancellation.
type cutoff struct{ context.Context }

func (c cutoff) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), errLate) {
		return context.DeadlineExceeded
	}
	return err
}

type callKind int

const (
	statusCall callKind = iota
	listCall
	confirmCall
)

// finished says that a call has returned, and hands its fields of the findings
// over to the goroutine that runs the pass.
type finished struct {
	kind callKind
	node int
}

// pass is one round of calls, which all start at once.
type pass struct {
	pool Pool
	key  types.NamespacedName
	findings
	calls sync.WaitGroup
	done  chan finished // has room for every call

	// Only the goroutine that runs the pass uses the rest.
	progress                    []progress // by node
	answered                    []uint64   // the members that have given their status
	surplus                     int        // nodes that lead to one of those a second time, or to an unlisted member
	refusals                    int
	listed, led, confirmIsEnded bool
}

type progress struct {
	// missed is when the node missed a wait, if it has not been heard from since.
	missed                     time.Time
	statusIsEnded, listIsEnded bool
}

// gather returns once all the calls that it started have.
func (a *Admin) gather(ctx context.Context, key types.NamespacedName, nodes []string) *findings {
	p := &pass{pool: a.pool, key: key, done: make(chan finished, 2*len(nodes)+1), progress: make([]progress, len(nodes))}
	p.nodes = make([]nodeFindings, len(nodes))
	p.recall(nodes, a.laggards.get(key))

	inner, end := context.WithCancelCause(ctx)
	var calls context.Context = cutoff{inner}
	p.calls.Go(func() { p.confirm(calls) })
	for i, node := range nodes {
		p.nodes[i].name = node
		lagging := !p.progress[i].missed.IsZero()
		p.calls.Go(func() { p.ask(calls, i, lagging) })
	}
	p.wait(a.grace)
	ended := time.Now()
	end(errLate)
	p.calls.Wait()

	missed := p.markLate(ended)
	if ctx.Err() == nil { // If the caller gave up early, the members were not to blame.
		a.laggards.set(key, missed)
	}
	p.identify()
	return &p.findings
}

// recall marks the nodes that are still lagging. One that is down needs no
// mark: its calls fail at once, with a better cause.
func (p *pass) recall(nodes []string, missed map[string]time.Time) {
	if len(missed) == 0 {
		return
	}
	status := p.pool.Status(p.key)
	for i, node := range nodes {
		if m := memberStatus(status, node); m.Node != "" && m.State != etcdpool.StateDown && !m.LastSuccess.After(missed[node]) {
			p.progress[i].missed = missed[node]
		}
	}
}

// confirm gets the linearizable list, which proves a quorum even if most
// members are out of our reach.
func (p *pass) confirm(ctx context.Context) {
	client, err := p.pool.Etcd(ctx, p.key)
	if err == nil {
		p.confirmed, err = client.MemberList(clientv3.WithRequireLeader(ctx))
	}
	p.confirmedErr = err
	p.done <- finished{kind: confirmCall}
}

// ask gets a node's status and its own copy of the list.
func (p *pass) ask(ctx context.Context, i int, lagging bool) {
	n := &p.nodes[i]
	client, err := p.pool.EtcdMember(ctx, p.key, n.name)
	if err != nil {
		n.statusErr, n.listErr = err, err
		p.done <- finished{statusCall, i}
		p.done <- finished{listCall, i}
		return
	}
	list := func() {
		n.list, n.listErr = client.MemberList(ctx, clientv3.WithSerializable())
		p.done <- finished{listCall, i}
	}
	if !lagging {
		p.calls.Go(list)
	}
	began := time.Now()
	n.status, n.statusErr = client.Status(unlisted.Skip(ctx), n.name)
	n.latency = time.Since(began)
	p.done <- finished{statusCall, i}
	if lagging {
		// A member that defragments gives its list and not its status. Asked
		// for the list first, it would seem to the pool to have recovered.
		list()
	}
}

// wait returns when nothing more is worth waiting for. Until the first answer
// it relies on the pool's bounds.
func (p *pass) wait(grace time.Duration) {
	var deadline time.Time
	timer := time.NewTimer(grace)
	timer.Stop()
	defer timer.Stop()
	within := func(limit time.Duration) {
		if at := time.Now().Add(limit); deadline.IsZero() || at.Before(deadline) {
			deadline = at
			timer.Reset(limit)
		}
	}
	for {
		select {
		case call := <-p.done:
			p.note(call)
		case <-timer.C:
			return
		}
		awaited := p.awaitsNodes()
		switch {
		case !awaited && !p.awaitsConfirmation():
			return
		case len(p.answered) > p.size()/2, !awaited && p.listed:
			within(grace)
		case len(p.answered) > 0 || p.listed:
			within(minorityGraces * grace)
		}
	}
}

func (p *pass) note(call finished) {
	switch call.kind {
	case statusCall:
		p.progress[call.node].statusIsEnded = true
		switch n := &p.nodes[call.node]; {
		case n.leftOut(), n.status != nil && slices.Contains(p.answered, n.status.Header.GetMemberId()):
			p.surplus++
		case n.status != nil:
			p.answered = append(p.answered, n.status.Header.GetMemberId())
			p.led = p.led || n.status.Leader != 0
		case refused(n.statusErr):
			p.refusals++
		}
	case listCall:
		p.progress[call.node].listIsEnded = true
		p.listed = p.listed || p.nodes[call.node].list != nil
	case confirmCall:
		p.confirmIsEnded = true
		p.listed = p.listed || p.confirmed != nil
	}
}

// size is how many members the nodes may lead to.
func (p *pass) size() int { return len(p.nodes) - p.surplus }

// awaitsNodes leaves out the laggards, unless there is no report without them.
func (p *pass) awaitsNodes() bool {
	return slices.ContainsFunc(p.progress, func(n progress) bool {
		return (!n.statusIsEnded || !n.listIsEnded) && (n.missed.IsZero() || !p.listed || len(p.answered) == 0)
	})
}

// awaitsConfirmation gives up on the linearizable list if no quorum is likely,
// since etcd takes seconds to say so.
func (p *pass) awaitsConfirmation() bool {
	return !p.confirmIsEnded && (!p.listed || p.led && 2*p.refusals < p.size())
}

// markLate gives the nodes that were cut off their cause, and returns them.
func (p *pass) markLate(ended time.Time) map[string]time.Time {
	var missed map[string]time.Time
	for i, progress := range p.progress {
		n := &p.nodes[i]
		if progress.statusIsEnded || !errors.Is(n.statusErr, context.DeadlineExceeded) {
			continue
		}
		late := remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, errLate)
		late.Name, late.Node = p.key.String(), n.name
		n.statusErr = late
		if missed == nil {
			missed = map[string]time.Time{}
		}
		missed[n.name] = progress.missed
		if progress.missed.IsZero() {
			missed[n.name] = ended
		}
	}
	return missed
}

// identify finds each node's member ID, asking the pool only if one was silent.
func (p *pass) identify() {
	var status etcdpool.Status
	for i := range p.nodes {
		n := &p.nodes[i]
		if n.status != nil {
			n.id = n.status.Header.GetMemberId()
			continue
		}
		if status.Members == nil {
			status = p.pool.Status(p.key)
		}
		n.id = memberStatus(status, n.name).ID
	}
}
