package etcdconn

import (
	"context"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// AnyVoter stands in place of a node, and lets the Conn choose the member.
const AnyVoter = ""

// Nodes returns the sorted nodes of the members, once the route has named them.
func (c *Conn) Nodes(ctx context.Context) ([]string, error) {
	v, err := c.known(ctx)
	if err != nil {
		return nil, err
	}
	if v.withdrawn != nil && len(v.members) == 0 {
		return nil, c.Blame(v.withdrawn)
	}
	nodes := make([]string, len(v.members))
	for i, m := range v.members {
		nodes[i] = m.node
	}
	return nodes, nil
}

// known waits for both the route and the credentials, so that the error of a
// cluster that lacks both does not depend on which was quicker.
func (c *Conn) known(ctx context.Context) (*view, error) {
	v := c.view.Load()
	if v.known && v.settled && c.ctx.Err() == nil {
		return v, nil
	}
	try := func() (bool, error) {
		v = c.view.Load()
		switch shut := c.cfg.Gate(); {
		case v.known:
			return v.settled, nil
		case shut != nil && (v.withdrawn == nil || shut.Reason != remoteerr.NotManaged && shut.Reason != remoteerr.NotReady):
			return false, c.Blame(shut)
		case v.withdrawn != nil:
			return false, c.Blame(v.withdrawn)
		case v.routeErr != nil:
			return false, c.Blame(v.routeErr)
		}
		return false, nil
	}
	err := c.Await(ctx, c.ctx, c.cfg.Patience(), "the list of members", c.changed.Next, try)
	return v, err
}

// choose returns a node's member, or the best voter that is not among those
// tried. It waits until that member is connected.
func (c *Conn) choose(ctx context.Context, node string, tried []*member) (*member, error) {
	v, err := c.known(ctx)
	if err != nil {
		if failure, ok := remoteerr.Find(err); ok {
			failure.Node = node
		}
		return nil, err
	}
	if node == AnyVoter {
		return c.chooseVoter(ctx, tried)
	}
	m := v.find(node)
	if m == nil {
		subject := c.Subject
		if subject.Node = node; v.withdrawn != nil {
			return nil, subject.Blame(v.withdrawn)
		}
		return nil, unknownNode(subject, len(v.members) == 0 || v.members[0].endpoint.Load().Tunnelled())
	}
	_, err = m.Ready(ctx)
	return m, err
}

func (c *Conn) chooseVoter(ctx context.Context, tried []*member) (*member, error) {
	if m := c.bestVoter(tried); m != nil {
		return m, nil
	}
	if refusal := c.refusal(tried); refusal != nil {
		return nil, refusal
	}
	var m *member
	err := c.Await(ctx, c.ctx, c.cfg.Patience(), "a connection to any voter", c.changed.Next, func() (bool, error) {
		if m = c.bestVoter(tried); m != nil {
			return true, nil
		}
		if refusal := c.refusal(tried); refusal != nil {
			refusal.BreakerOpen = false // this caller shared the attempts
			return false, refusal
		}
		return false, nil
	})
	return m, err
}

// bestVoter prefers a member that is known to be responsive, then one that has
// a leader, then the leader itself, which saves a hop.
func (c *Conn) bestVoter(tried []*member) *member {
	var best *member
	bestScore := -1
	for _, m := range c.view.Load().members {
		f := m.facts.Load()
		if m.Held() == nil || f.learner || c.stray(f) || slices.Contains(tried, m) {
			continue
		}
		score := 0
		for _, merit := range [...]bool{
			!m.overdue.Load() && m.defragmenting.Load() == 0, f.leader != 0, !m.Suspected(), f.leader == f.id,
		} {
			if score *= 2; merit {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = m, score
		}
	}
	return best
}

func (c *Conn) stray(f *facts) bool { return f.cluster != 0 && f.cluster != c.history.cluster.Load() }

// refusal returns why no voter can be had, or nil if one is worth waiting for.
func (c *Conn) refusal(tried []*member) *keeper.Error {
	v := c.view.Load()
	switch {
	case c.ctx.Err() != nil:
		return c.Ended(c.ctx)
	case v.withdrawn != nil:
		return c.Blame(v.withdrawn)
	}
	var all refusals
	for _, m := range v.members {
		if slices.Contains(tried, m) {
			continue
		}
		switch refusal, f := m.Refusal(), m.facts.Load(); {
		case refusal != nil:
			all = append(all, refusal)
		case m.Held() == nil:
			m.Demand()
			return nil
		case f.learner:
			m.Suspect() // it may have been promoted
			all = append(all, m.Errorf(remoteerr.Unreachable, "it is a learner"))
		case c.stray(f):
			all = append(all, m.Errorf(remoteerr.Unreachable, "it belongs to etcd cluster %x, not to %x", f.cluster, c.history.cluster.Load()))
		default:
			return nil
		}
	}
	if len(all) == 0 {
		return c.Errorf(remoteerr.Unreachable, "no member is known: the route finds no etcd pod or endpoint")
	}
	return all.merge()
}

// refusals are the failures of several members.
type refusals []*keeper.Error

// merge returns one error with the first member's reason and every cause.
func (r refusals) merge() *keeper.Error {
	merged := *r[0]
	merged.Node = ""
	shared := merged.Target == remoteerr.APIServer
	for _, refusal := range r {
		merged.RetryAfter = min(merged.RetryAfter, refusal.RetryAfter)
		shared = shared && refusal.Target == remoteerr.APIServer
	}
	if !shared {
		merged.Err = r
	}
	return &merged
}

func (r refusals) Error() string {
	causes := make([]string, len(r))
	for i, refusal := range r {
		causes[i] = refusal.Node + " (" + string(refusal.Reason) + "): " + refusal.Err.Error()
	}
	return strings.Join(causes, "; ")
}

func (r refusals) Unwrap() []error {
	causes := make([]error, len(r))
	for i, refusal := range r {
		causes[i] = refusal.Err
	}
	return causes
}
