// Package standin plays thousands of distant kubeadm clusters in one process,
// for benchmarks.
//
// A cluster has its own loopback address, identity and RSA-2048 CAs. It speaks
// the real protocols: TLS with verified client certificates, HTTP/2 to the API
// server, WebSocket port-forwards, and TLS and gRPC to etcd inside those. It
// stores nothing: three Nodes and their etcd members are always healthy, and
// every write is refused.
package standin

import (
	"fmt"
	"maps"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// Members is how many Nodes a cluster has, each with an etcd member.
	Members = 3
	// RevisionInterval is how often a cluster's revision grows, as a real one's does
	// while its components renew their leases.
	RevisionInterval = 500 * time.Millisecond
)

// Options describe a fleet.
type Options struct {
	// The clusters are numbered from First. Fleets in several processes differ in
	// all addresses and keys if they share Primes and their numbers do not overlap.
	First, Count int
	// Primes must be enough for First+Count clusters.
	Primes Primes
	// Documents are served as they are, by path: discovery, the version and the like.
	Documents map[string]Document
}

// Document is a response that never changes.
type Document struct {
	ContentType string
	Body        []byte
}

// Fleet is some clusters that share a delay. It is safe for concurrent use.
type Fleet struct {
	Clusters []*Cluster

	documents map[string]Document
	objects   objects
	began     time.Time
	rtt       atomic.Int64

	mu       sync.Mutex
	requests map[string]int
}

// Start returns once all the clusters listen. They have no delay yet.
func Start(options Options) (*Fleet, error) {
	objects, err := newObjects()
	if err != nil {
		return nil, err
	}
	f := &Fleet{
		Clusters:  make([]*Cluster, options.Count),
		documents: options.Documents, objects: objects, began: time.Now(), requests: map[string]int{},
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range f.Clusters {
		group.Go(func() (err error) {
			if f.Clusters[i], err = startCluster(f, options.First+i, options.Primes); err != nil {
				return fmt.Errorf("starting stand-in %d: %w", options.First+i, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// SetRTT sets the time of a round trip. A new connection pays one more, for TCP.
func (f *Fleet) SetRTT(rtt time.Duration) { f.rtt.Store(int64(rtt)) }

func (f *Fleet) delay() time.Duration { return time.Duration(f.rtt.Load()) }

// Requests counts all requests so far, by kind. Those to the API server are named
// as in its audit log, such as "list nodes", and those to etcd like "etcd Range".
func (f *Fleet) Requests() map[string]int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.requests)
}

func (f *Fleet) count(kind string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.requests[kind]++
}

func (f *Fleet) revision() int64 { return 100_000 + int64(time.Since(f.began)/RevisionInterval) }

// Close closes all listeners and connections.
func (f *Fleet) Close() {
	for _, c := range f.Clusters {
		if c != nil {
			c.close()
		}
	}
}
