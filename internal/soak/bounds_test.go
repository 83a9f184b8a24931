//go:build soak

package soak

import (
	"context"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// The pool's options that bound a call, and the age of a cached read.
const (
	probeInterval = 2 * time.Second
	probeTimeout  = time.Second
	dialTimeout   = 2 * time.Second
	apiTimeout    = 4 * time.Second
	etcdTimeout   = 4 * time.Second
	maxQueueWait  = 500 * time.Millisecond
)

const (
	// callBound is the formula in contributing/waits.md for one call with no deadline. A
	// getter is one call, and a call on the client that it returns is another.
	callBound = max(maxQueueWait, 2*dialTimeout+2*time.Second) + max(apiTimeout, etcdTimeout)

	// inspectBound is for Inspect, which makes many calls. Its longest chain has
	// seven: EtcdNodes, and then EtcdMember, Status and, for a member that is
	// lagging, MemberList, which are repeated after a change of membership. The
	// others run beside those. It would go on to list alarms, but no fault raises one.
	inspectBound = 7 * callBound

	// staleBound is the default of MaxStaleness, which is 25 s with the default probes.
	staleBound = 2*probeInterval + probeTimeout

	// wakeUp is how long a call whose time is up may take to be scheduled and
	// return, on a busy machine and under the race detector.
	wakeUp = 500 * time.Millisecond
)

// stopwatch fails the test if a call outlasts its bound. Like the pool, it leaves out lost time.
type stopwatch struct {
	t   *testing.T
	own task.Clock

	mu      sync.Mutex
	longest map[time.Duration]time.Duration // by bound
}

// start begins to time a call. One that hangs is reported while it does.
func (s *stopwatch) start(what string, bound time.Duration) (stop func()) {
	since := s.own.Start()
	overdue := s.own.AfterFunc(bound+wakeUp, func() { s.t.Errorf("%s has taken more than its bound of %v", what, bound) })
	return func() {
		overdue.Stop()
		took := since.Elapsed()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.longest[bound] = max(s.longest[bound], took)
	}
}

func (s *stopwatch) longestUnder(bound time.Duration) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.longest[bound].Round(time.Millisecond)
}

// timedPool holds each getter to callBound, also when Inspect calls it.
type timedPool struct {
	*etcdpool.Pool
	clock *stopwatch
}

func (p timedPool) Client(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	defer p.clock.start("Client", callBound)()
	return p.Pool.Client(ctx, key)
}

func (p timedPool) LiveClient(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	defer p.clock.start("LiveClient", callBound)()
	return p.Pool.LiveClient(ctx, key)
}

func (p timedPool) Etcd(ctx context.Context, key types.NamespacedName) (*etcdpool.EtcdClient, error) {
	defer p.clock.start("Etcd", callBound)()
	return p.Pool.Etcd(ctx, key)
}

func (p timedPool) EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*etcdpool.EtcdClient, error) {
	defer p.clock.start("EtcdMember", callBound)()
	return p.Pool.EtcdMember(ctx, key, node)
}

func (p timedPool) EtcdNodes(ctx context.Context, key types.NamespacedName) ([]string, error) {
	defer p.clock.start("EtcdNodes", callBound)()
	return p.Pool.EtcdNodes(ctx, key)
}
