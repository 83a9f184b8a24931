package etcdconn

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// credentials are all that a connection to a member is made from.
type credentials struct {
	etcd     *kubeconfig.Etcd
	endpoint Endpoint
	moves    int // of the API server, for a tunnel
}

func (c credentials) Origin() string { return c.etcd.Origin() }

type call = keeper.Call[credentials, *link]

// member keeps the connection to one node's etcd, and what it last said of itself.
type member struct {
	*keeper.Keeper[credentials, *link]
	keeper.Subject
	conn     *Conn
	node     string
	end      context.CancelCauseFunc
	endpoint atomic.Pointer[Endpoint]
	facts    atomic.Pointer[facts]
	// revision is the highest that it has reported in the current history.
	revision      atomic.Int64
	overdue       atomic.Bool // a probe's Status has not come back
	defragmenting atomic.Int32
	stubs         atomic.Pointer[Stubs]
}

// facts come from a Status response. The zero value means that none has come.
type facts struct {
	id, cluster, leader uint64
	learner             bool
}

func (c *Conn) newMember(node string) *member {
	ctx, end := context.WithCancelCause(c.ctx)
	m := &member{conn: c, node: node, end: end, Subject: c.Subject}
	m.Node = node
	m.facts.Store(&facts{})
	m.Keeper = keeper.New(ctx, keeper.Config[credentials, *link]{
		Settings: c.cfg.Settings,
		Subject:  m.Subject,
		Hooks:    keeper.Hooks{Reread: c.cfg.Reread, OnChange: c.Notify, Meter: c.cfg.Meter},
		Open:     m.open,
		OnLink:   m.onLink,
		Gate:     m.gate,
		Prepare: func(ctx context.Context) {
			if m.endpoint.Load().Tunnelled() {
				c.cfg.AwaitAPI(ctx)
			}
		},
	})
	c.leaving.Add(1)
	context.AfterFunc(ctx, func() {
		defer c.leaving.Done()
		m.Wait()
	})
	return m
}

func (m *member) offer(etcd *kubeconfig.Etcd, moves int) {
	offered := credentials{etcd: etcd, endpoint: *m.endpoint.Load()}
	if offered.endpoint.Tunnelled() {
		offered.moves = moves
	}
	m.Offer(offered)
}

func (m *member) gate() *keeper.Error {
	if m.endpoint.Load().Tunnelled() {
		return m.conn.cfg.Gate()
	}
	return nil
}

// unknown is the error for a member that the route no longer names.
func (m *member) unknown() *keeper.Error {
	return unknownNode(m.Subject, m.endpoint.Load().Tunnelled())
}

func unknownNode(subject keeper.Subject, tunnelled bool) *keeper.Error {
	if tunnelled {
		return subject.Errorf(remoteerr.TunnelFailed, "no etcd pod is found on node %q", subject.Node)
	}
	return subject.Errorf(remoteerr.Unreachable, "the route has no endpoint for node %q", subject.Node)
}

// blame returns a failure on the way to the member as a connection error. What
// goes wrong behind a working API server is the member's fault alone.
func (m *member) blame(cause error) *keeper.Error {
	failure := m.Blame(cause)
	switch {
	case errors.Is(cause, portforward.ErrRefused):
		failure.Target, failure.Reason = remoteerr.Etcd, remoteerr.Refused
	case failure.Reason == remoteerr.TunnelFailed:
		failure.Target = remoteerr.Etcd
	}
	return failure
}

// onLink takes in the Status that proved a link.
func (m *member) onLink(l *link) {
	status, before := l.proof, m.facts.Load()
	l.proof = nil
	m.conn.proven.Store(l.credentials)
	if status == nil {
		return
	}
	if header := status.GetHeader(); header.GetMemberId() != before.id {
		m.revision.Store(0)
	} else if header.GetRevision() < l.floor && m.revision.Load() != 0 {
		m.conn.history.reset(m.conn, header.GetClusterId()) // restored from a snapshot
	}
	m.learn(status)
}

// learn records what the member says of itself.
func (m *member) learn(status *pb.StatusResponse) {
	header := status.GetHeader()
	next := facts{id: header.GetMemberId(), cluster: header.GetClusterId(), leader: status.GetLeader(), learner: status.GetIsLearner()}
	m.overdue.Store(false)
	if next != *m.facts.Load() {
		m.facts.Store(new(next))
		m.conn.history.review(m.conn, next.cluster)
		m.conn.changed.Broadcast()
	}
	m.saw(header)
}

// amend records what a refusal has shown, until the next Status.
func (m *member) amend(edit func(*facts)) {
	next := *m.facts.Load()
	edit(&next)
	m.facts.Store(&next)
	m.Suspect()
}

func (m *member) saw(header *pb.ResponseHeader) {
	for seen := m.revision.Load(); header.GetRevision() > seen; seen = m.revision.Load() {
		m.revision.CompareAndSwap(seen, header.GetRevision())
	}
}
