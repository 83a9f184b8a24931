package main

import (
	"context"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// reads is a Source that watches a pool's reads of Secrets.
type reads struct {
	source kubeconfig.Source

	mu           sync.Mutex
	active, peak int
	starts       []time.Time
}

func (r *reads) Read(ctx context.Context, req kubeconfig.Request) (map[string][]byte, error) {
	r.mu.Lock()
	r.active++
	r.peak, r.starts = max(r.peak, r.active), append(r.starts, time.Now())
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.active--
	}()
	return r.source.Read(ctx, req)
}

// take returns, since it was last called: how many reads began, the most under
// way at once, and the most that began within any second.
func (r *reads) take() (total, peak, burst float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	total, peak, burst = float64(len(r.starts)), float64(r.peak), mostWithin(r.starts, time.Second)
	r.starts, r.peak = nil, r.active
	return total, peak, burst
}
