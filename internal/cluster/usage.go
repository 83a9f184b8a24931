package cluster

import (
	"sync"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The values of Cluster.usage. A caller and an eviction both change it from
// unused, so exactly one of them wins.
const (
	usedLately int32 = iota // since the last tick
	unused
	ended
)

// Use has a target connected from now on, and keeps the cluster from being
// evicted as idle for a while. It reports false if the cluster has ended.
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

// Hold keeps the cluster from being evicted as idle until release is called,
// which may be done more than once.
func (c *Cluster) Hold() (release func()) {
	c.holds.Add(1)
	return sync.OnceFunc(func() { c.holds.Add(-1) })
}

// Alive reports whether the cluster has not ended.
func (c *Cluster) Alive() bool { return c.life.ctx.Err() == nil }
