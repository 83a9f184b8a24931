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
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// minorityGraces is how many grace periods a pass lasts after its first answer if only a
// minority of the members answer.
const minorityGraces = 3

// readSlack sets when a linearizable list is overdue: after twice the latency of the member's
// status, plus readSlack. The member is then asked for its local copy of the list too.
const readSlack = 20 * time.Millisecond

var errLate = fmt.Errorf("the member did not answer in time for the inspection: %w", context.DeadlineExceeded)

// cutoff is a context whose deadline is decided while calls are under way. When it is
// cancelled with errLate, Err returns DeadlineExceeded. That matters because the pool
// probes a member that outlasts a deadline, but takes no notice of a cancellation.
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
	readCall
	anyVoterCall
)

// finished says that a call has returned. From then on, the fields of the
// findings that the call has written belong to the goroutine that runs the pass.
type finished struct {
	kind callKind
	node int
}

// pass asks every node for its status and its member list, all in parallel. An inspection may make several.
type pass struct {
	pool  Pool
	key   types.NamespacedName
	grace time.Duration
	clock *task.Clock
	// readsFirst is set if some member is known to answer MemberList from its local copy (see
	// listsLocally). A list is then linearizable only if it follows a linearizable read.
	readsFirst bool
	findings
	calls sync.WaitGroup
	done  chan finished // has room for every call

	// Only the goroutine that runs the pass uses the rest.
	progress                []progress // by node
	answered                []uint64   // the members that have given their status
	surplus                 int        // nodes whose member is unlisted, or has answered through another node
	refusals                int
	listed, anyVoterIsEnded bool
}

type progress struct {
	// missed is when the node first failed to give its status in time for an earlier pass. It is zero if the
	// node has not failed, or has been heard from since. A node for which it is set is called "lagging".
	missed                                  time.Time
	statusIsEnded, listIsEnded, readIsEnded bool
}

// dialPatience is how long an inspection repeats its pass for the sake of a member that the pool is still dialling.
const dialPatience = 10 * time.Second

// gather makes a pass over the nodes. In a busy pool one member's dial may wait for a slot while the other members
// answer. That is no fault of the member's, so gather then repeats the pass. began is when the inspection began.
func (a *Admin) gather(ctx context.Context, key types.NamespacedName, nodes, listed []string, began time.Time) *findings {
	for {
		f := a.gatherOnce(ctx, key, nodes, listed)
		if f.stillDialling == nil || ctx.Err() != nil || time.Since(began) > dialPatience {
			return f
		}
	}
}

// gatherOnce makes one pass over the nodes, and returns once all the calls that it started have returned. The
// nodes in listed are asked for their status even if the pool believes that their members have been removed.
func (a *Admin) gatherOnce(ctx context.Context, key types.NamespacedName, nodes, listed []string) *findings {
	defer a.clock.Run()()
	known := a.memory.of(key)
	p := &pass{
		pool: a.pool, key: key, grace: a.grace, clock: &a.clock, readsFirst: known.listsLocally,
		done: make(chan finished, 3*len(nodes)+1), progress: make([]progress, len(nodes)),
	}
	p.nodes = make([]nodeFindings, len(nodes))
	p.recall(nodes, known.missed)

	inner, end := context.WithCancelCause(ctx)
	p.calls.Go(func() {
		_, p.anyVoterErr = p.pool.Etcd(cutoff{inner}, key) // This only gets a client, and sends no request.
		p.done <- finished{kind: anyVoterCall}
	})
	for i, node := range nodes {
		p.nodes[i].name = node
		lagging := !p.progress[i].missed.IsZero()
		p.calls.Go(func() { p.ask(inner, i, lagging, slices.Contains(listed, node)) })
	}
	timedOut := p.wait()
	ended := time.Now()
	end(errLate)
	p.calls.Wait()

	missed, local := p.markLate(ended, timedOut), p.sortOutLists()
	a.memory.update(key, func(r *recollection) {
		r.listsLocally = local
		if ctx.Err() == nil { // If the caller gave up early, the members were not to blame.
			r.missed = missed
		}
	})
	p.identify()
	return &p.findings
}

// recall marks as lagging the nodes that were too late for an earlier pass and have not been
// heard from since, so that this pass need not wait for them. A node that the pool knows to be
// down is not marked: its calls fail at once, and their error says more than a timeout would.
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

// ask gets a node's status and its member list. A lagging node is asked for the list only after the
// status call ends. Its member may be defragmenting, and such a member gives no status but still
// serves lists. An answer to the list would make the pool think that the member has recovered.
func (p *pass) ask(inner context.Context, i int, lagging, listed bool) {
	var ctx context.Context = cutoff{inner}
	n := &p.nodes[i]
	client, err := p.pool.EtcdMember(ctx, p.key, n.name)
	if err != nil {
		n.statusErr, n.listErr, n.readErr = err, err, err
		p.done <- finished{statusCall, i}
		p.done <- finished{listCall, i}
		p.done <- finished{readCall, i}
		return
	}
	n.connected = new(p.clock.Start())
	overdue := time.NewTimer(p.grace / 2)
	if !lagging {
		p.calls.Go(func() { p.list(inner, client, i, overdue.C) })
	}
	if !listed {
		ctx = hint.SkipUnlisted.On(ctx)
	}
	since := p.clock.Start()
	n.status, n.statusErr = client.Status(ctx, n.name)
	n.latency = since.Elapsed()
	overdue.Reset(min(n.latency+readSlack, p.grace/2))
	p.done <- finished{statusCall, i}
	if lagging {
		p.list(inner, client, i, overdue.C)
	}
}

// list asks a member for a linearizable member list. If that call fails or is
// overdue, list also asks for the member's local copy.
func (p *pass) list(inner context.Context, client *etcdpool.EtcdClient, i int, overdue <-chan time.Time) {
	n, served := &p.nodes[i], make(chan bool, 1)
	p.calls.Go(func() {
		// These calls use inner and not cutoff{inner}, so the pool does not probe the member if the
		// pass cuts them off. They wait for a quorum, and so can be late although the connection works.
		if p.readsFirst {
			n.readErr = catchUp(inner, client)
		}
		if n.readErr == nil {
			n.read, n.readErr = client.MemberList(inner)
		}
		ok := n.read != nil
		p.done <- finished{readCall, i}
		served <- ok
	})
	var hasList bool
	select {
	case hasList = <-served:
	case <-overdue:
	}
	if !hasList {
		n.list, n.listErr = client.MemberList(cutoff{inner}, clientv3.WithSerializable())
	}
	p.done <- finished{listCall, i}
}

// sortOutLists settles each node's list, and whether the node has shown that it is current.
// It reports whether any member runs a release that cannot serve a linearizable list.
func (p *pass) sortOutLists() (local bool) {
	known := false
	for i := range p.nodes {
		if status := p.nodes[i].status; status != nil {
			known, local = true, local || listsLocally.include(status.Version)
		}
	}
	p.mustReadFirst = local && !p.readsFirst
	for i := range p.nodes {
		if n := &p.nodes[i]; n.read != nil {
			n.list, n.listErr, n.current = n.read, nil, p.readsFirst || known && !local
		}
	}
	return local || !known && p.readsFirst
}

// wait returns when nothing more is worth waiting for, and reports whether that is because a limit has passed. It sets
// no limit before the first answer, and until then relies on the pool's own timeouts.
func (p *pass) wait() (timedOut bool) {
	// There are two time limits, of one grace period and of minorityGraces. Each starts the first time
	// that the loop below asks for it, and is never restarted. Whichever expires first ends the wait.
	waiting, end := context.WithCancel(context.Background())
	defer end()
	limits := map[int]*task.Timer{}
	defer func() {
		for _, timer := range limits {
			timer.Stop()
		}
	}()
	within := func(graces int) {
		if limits[graces] == nil {
			limits[graces] = p.clock.AfterFunc(time.Duration(graces)*p.grace, end)
		}
	}
	for {
		select {
		case call := <-p.done:
			p.note(call)
		case <-waiting.Done():
			return true
		}
		awaited := p.awaitsNodes()
		switch {
		case !awaited && !p.awaitsQuorum():
			return false
		case len(p.answered) > p.size()/2, !awaited && p.listed:
			within(1)
		case len(p.answered) > 0 || p.listed:
			within(minorityGraces)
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
		case refused(n.statusErr):
			p.refusals++
		}
	case listCall:
		p.progress[call.node].listIsEnded = true
		p.listed = p.listed || p.nodes[call.node].list != nil
	case readCall:
		p.progress[call.node].readIsEnded = true
		p.listed = p.listed || p.nodes[call.node].read != nil
	case anyVoterCall:
		p.anyVoterIsEnded = true
	}
}

// size is how many members the nodes may lead to.
func (p *pass) size() int { return len(p.nodes) - p.surplus }

// awaitsNodes reports whether some node's status or list is still worth waiting for. A lagging
// node that has given no status is waited for only if no report could be made without it.
func (p *pass) awaitsNodes() bool {
	for i, n := range p.progress {
		lags := !n.missed.IsZero() && (!n.statusIsEnded || p.nodes[i].status == nil)
		if (!n.statusIsEnded || !n.listIsEnded) && (!lags || !p.listed || len(p.answered) == 0) {
			return true
		}
	}
	return false
}

// awaitsQuorum reports whether a call that needs a quorum is worth waiting for. If a quorum is
// unlikely the call is not waited for, since etcd takes seconds to report that there is none.
func (p *pass) awaitsQuorum() bool {
	for i, progress := range p.progress {
		if progress.statusIsEnded && progress.listIsEnded && !progress.readIsEnded && p.mayHaveQuorum(&p.nodes[i]) {
			return true
		}
	}
	return !p.anyVoterIsEnded && !p.listed // With no list, wait for anyVoterErr, which will say why.
}

// mayHaveQuorum reports whether a voter has a leader, and most of the voters that it lists may be running. A
// member that was not asked for its status is assumed to have a leader: it may be on the other side of a split.
func (p *pass) mayHaveQuorum(n *nodeFindings) bool {
	if n.list == nil || !n.leftOut() && (n.status == nil || n.status.Leader == 0) {
		return false
	}
	voters := 0
	for _, m := range n.list.Members {
		if !m.GetIsLearner() {
			voters++
		}
	}
	// Each refusal counts as a voter that is down. But a route may have nodes with no member, which refuse
	// connections too. So if there are more nodes than voters, subtract the refusals from the number of nodes.
	return min(voters, max(voters, p.size())-p.refusals) > voters/2
}

// markLate sets a Timeout error on each node whose status was cut off, and returns the new
// value of recollection.missed: for each of those nodes, the time at which it was first late.
// A node is not late if the pool has kept it from having its grace period.
func (p *pass) markLate(ended time.Time, timedOut bool) map[string]time.Time {
	var missed map[string]time.Time
	for i, progress := range p.progress {
		n := &p.nodes[i]
		connectedLate := timedOut && n.connected != nil && n.connected.Elapsed() < p.grace
		if errors.Is(n.statusErr, hint.ErrStillDialling) || connectedLate && (!progress.statusIsEnded || !progress.readIsEnded) {
			p.stillDialling = p.timeout(n, hint.ErrStillDialling)
			continue
		}
		if progress.statusIsEnded || !errors.Is(n.statusErr, context.DeadlineExceeded) {
			continue
		}
		n.statusErr = p.timeout(n, errLate)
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

func (p *pass) timeout(n *nodeFindings, cause error) error {
	err := remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, cause)
	err.Name, err.Node = p.key.String(), n.name
	return err
}

// identify sets each node's member ID, the etcd cluster ID that the pool expects, and the
// one that the report will have.
func (p *pass) identify() {
	status := p.pool.Status(p.key)
	for i := range p.nodes {
		n := &p.nodes[i]
		known := memberStatus(status, n.name)
		n.id, n.byTunnel, n.issuer, n.expiry = known.ID, known.ByTunnel, known.CertificateIssuer, known.CertificateExpiry
		if n.status != nil {
			n.id = n.status.Header.GetMemberId()
		}
	}
	p.expectedID, p.accepted = status.EtcdClusterID, status.EtcdAccepted
	p.clusterID = p.commonClusterID()
}

func memberStatus(status etcdpool.Status, node string) etcdpool.MemberStatus {
	for _, m := range status.Members {
		if m.Node == node {
			return m
		}
	}
	return etcdpool.MemberStatus{}
}
