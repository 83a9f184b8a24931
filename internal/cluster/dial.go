package cluster

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// dial opens a connection that lasts until life ends. previous is the one that
// last served the link, or nil. The dial calls progress when a server has answered.
func (c *Cluster) dial(life context.Context, job state.Dial, previous *Connection, progress func()) {
	ctx, cancel := context.WithTimeout(life, c.DialTimeout)
	began, target := time.Now(), remoteerr.APIServer
	var revision int64
	var answered atomic.Bool
	search := searcher[opened]{slots: c.Slots, discard: func(o opened) { o.conn.wire.Close() }, answered: answered.Load}
	switch credentials := job.Credentials.(type) {
	case state.APICredentials:
		search.try = func(ctx context.Context, _ int) (opened, error) {
			return c.dialAPI(ctx, credentials, func() {
				answered.Store(true)
				progress()
			})
		}
	case state.EtcdCredentials:
		target = remoteerr.Etcd
		var before *etcdconn.Conn
		if previous != nil {
			before, revision = previous.Etcd, previous.Etcd.Revision()
		}
		search.try = func(ctx context.Context, attempt int) (opened, error) {
			return c.dialMember(ctx, credentials, before, attempt > 0, progress)
		}
	}
	o, err := search.run(ctx, job.Search)
	conn, result := o.conn, o.result
	result.ID, result.Err, result.RevisionBefore = job.ID, err, revision
	cancel()

	if life.Err() == nil {
		c.meter.Dialled(target, time.Since(began), result.Err)
	}
	if result.Err != nil {
		c.finish(job.ID, result)
		return
	}
	c.dials.note(time.Since(began))
	wanted := c.adopt(conn, result)
	if !wanted {
		conn.wire.Close()
	}
}

// opened is what an attempt that works has opened and found.
type opened struct {
	conn   *Connection
	result state.Dialled
}

func (c *Cluster) dialMember(ctx context.Context, credentials state.EtcdCredentials, previous *etcdconn.Conn, byFallback bool, progress func()) (opened, error) {
	if to := credentials.Endpoint; byFallback {
		credentials.Endpoint = state.Endpoint{Node: to.Node, Address: to.Fallback.Address, ServerName: to.Fallback.ServerName}
	}
	conn, status, err := c.openMember(ctx, credentials, previous, progress)
	return opened{conn: &Connection{Etcd: conn, wire: conn}, result: state.Dialled{Member: status, ByFallback: byFallback}}, err
}

func (c *Cluster) openMember(ctx context.Context, credentials state.EtcdCredentials, previous *etcdconn.Conn, progress func()) (*etcdconn.Conn, *state.MemberStatus, error) {
	var socket net.Conn
	var err error
	switch to, dial := credentials.Endpoint, c.latestProfile().DirectDial; {
	case to.Tunnelled():
		socket, err = c.tunnel(ctx, to.Pod, to.Port, progress)
	case dial != nil:
		socket, err = dial(ctx, "tcp", to.Address)
	default:
		socket, err = new(net.Dialer).DialContext(ctx, "tcp", to.Address)
	}
	if err != nil {
		return nil, nil, etcdconn.AttributeToMember(err, credentials.Endpoint)
	}
	return etcdconn.Open(ctx, socket, credentials, c.EtcdDialOptions, previous, progress)
}

func (c *Cluster) probe(ctx context.Context, job state.Probe, conn *Connection) {
	began, result := time.Now(), state.Probed{ID: job.ID}
	ctx, cancel := context.WithTimeout(ctx, c.ProbeTimeout)
	defer cancel()
	if conn.API != nil {
		result.Evidence = conn.API.Examine(ctx, job.First, c.OverdueAfter())
		result.Err = result.Evidence.Err
	} else {
		result.Member, result.Err = conn.Etcd.Probe(ctx, c.OverdueAfter())
	}
	result.TimedOut = result.Err != nil && expired(ctx)
	result.Receiving = conn.wire.LastRead().After(began)
	c.finish(job.ID, result)
}
