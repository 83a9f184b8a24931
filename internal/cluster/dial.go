package cluster

import (
	"context"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// dial opens a connection that lasts until life ends. previous is the one that
// last served the link, or nil. The dial calls progress when a server has answered.
func (c *Cluster) dial(life context.Context, job state.Dial, previous *Connection, progress func()) {
	var before *etcdconn.Conn
	var revision int64
	if previous != nil && previous.Etcd != nil {
		before, revision = previous.Etcd, previous.Etcd.Revision()
	}
	var began time.Time
	run := func(search searcher[opened]) (opened, error) {
		ctx, cancel := context.WithTimeout(life, c.DialTimeout)
		defer cancel()
		began = time.Now()
		return search.run(ctx, job.Search)
	}

	var o opened
	var err error
	target := remoteerr.APIServer
	if credentials, isMember := job.Credentials.(state.EtcdCredentials); isMember {
		target = remoteerr.Etcd
		o, err = memberDial{cluster: c, credentials: credentials, previous: before, progress: progress}.open(life, run)
	} else {
		o, err = run(c.apiSearch(life, job, progress))
	}
	conn, result := o.conn, o.result
	result.ID, result.Err, result.RevisionBefore = job.ID, err, revision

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

func (o opened) close() { o.conn.wire.Close() }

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
