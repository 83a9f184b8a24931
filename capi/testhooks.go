package capi

import "time"

// Cluster API's own cache has these two methods outside its interface. Its test
// suites, and those that providers have copied from them, assert that they exist.

// Shutdown closes the pool without waiting for the manager to stop, as
// [etcdpool.Pool.Close] does. Watches end, and from then on the getters and the
// clients that they gave out fail with the reason Closed. It may be called again.
func (c *ClusterCache) Shutdown() { c.pool.Close() }

// SetConnectionCreationRetryInterval has the pool wait no longer than interval
// before it dials again after a failure: see [etcdpool.Pool.LimitBackoff]. Unlike
// Cluster API's cache, the pool may try sooner. The interval also takes the place
// of the 30 s in [ClusterCache.GetHealthCheckingState]. One that is not positive
// restores the defaults.
func (c *ClusterCache) SetConnectionCreationRetryInterval(interval time.Duration) {
	c.attemptInterval.Store(int64(max(interval, 0)))
	c.pool.LimitBackoff(interval)
}
