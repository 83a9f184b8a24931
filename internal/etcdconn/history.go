package etcdconn

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// history knows which etcd cluster the members should belong to. Revisions and
// leases mean something within one history only, so streams end with it.
type history struct {
	cluster atomic.Uint64 // 0 until a member has answered

	mu  sync.Mutex
	ctx context.Context
	end context.CancelCauseFunc
}

func (h *history) begin(c *Conn) { h.ctx, h.end = context.WithCancelCause(c.ctx) }

// current returns a context that ends with this history, or with the Conn.
func (h *history) current() context.Context {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ctx
}

// review adopts the first cluster ID that is reported. It changes to another
// only for a majority of the members, so that one stray member misleads no one.
func (h *history) review(c *Conn, reported uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.cluster.CompareAndSwap(0, reported) || h.cluster.Load() == reported {
		return
	}
	members, votes := c.view.Load().members, 0
	for _, m := range members {
		if m.facts.Load().cluster == reported {
			votes++
		}
	}
	if votes > len(members)/2 {
		h.restart(c, reported)
	}
}

func (h *history) reset(c *Conn, cluster uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.restart(c, cluster)
}

func (h *history) restart(c *Conn, cluster uint64) {
	h.end(c.Errorf(remoteerr.Closed, "etcd was replaced or restored from a snapshot: its revisions and leases no longer hold"))
	h.begin(c)
	h.cluster.Store(cluster)
	for _, m := range c.view.Load().members {
		m.revision.Store(0)
	}
}
