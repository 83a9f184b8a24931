package testutil

import (
	"context"
	"slices"
	"sync"
	"time"
)

// A Balancer is a TCP load balancer that gives new connections to its ready
// backends in turn, and leaves old ones where they are. With none ready, it
// accepts a connection and closes it at once.
type Balancer struct {
	*Relay
	closed context.Context
	stop   context.CancelFunc
	checks sync.WaitGroup

	// Under the relay's mutex.
	backends []string
	unready  map[string]bool
	forced   []string
	turn     int
}

// NewBalancer starts a balancer that checks nothing.
func NewBalancer(backends ...string) (*Balancer, error) {
	relay, err := NewRelay("")
	if err != nil {
		return nil, err
	}
	b := &Balancer{Relay: relay, backends: backends, unready: map[string]bool{}}
	b.closed, b.stop = context.WithCancel(context.Background())
	b.set(func() { relay.target = b.choose })
	return b, nil
}

func (b *Balancer) choose() string {
	ready := b.forced
	if len(ready) == 0 {
		ready = slices.DeleteFunc(slices.Clone(b.backends), func(backend string) bool { return b.unready[backend] })
	}
	if len(ready) == 0 {
		return ""
	}
	b.turn++
	return ready[(b.turn-1)%len(ready)]
}

// Force gives new connections to these backends in turn, beginning with the
// first, ready or not. With no arguments the checks decide again.
func (b *Balancer) Force(backends ...string) { b.set(func() { b.forced, b.turn = backends, 0 }) }

// Ready returns how many backends passed their latest check.
func (b *Balancer) Ready() (n int) {
	b.set(func() {
		for _, backend := range b.backends {
			if !b.unready[backend] {
				n++
			}
		}
	})
	return n
}

// add makes a ready server a backend, and asks its /readyz until the balancer is closed.
func (b *Balancer) add(s *APIServer) {
	b.set(func() { b.backends = append(b.backends, s.Addr()) })
	b.checks.Go(func() {
		for sleep(b.closed, 500*time.Millisecond) {
			err := s.Client.RESTClient().Get().AbsPath("/readyz").Timeout(5 * time.Second).MaxRetries(0).Do(b.closed).Error()
			b.set(func() { b.unready[s.Addr()] = err != nil })
		}
	})
}

// Close stops the checks and cuts all connections. It may be called again.
func (b *Balancer) Close() {
	b.stop()
	b.checks.Wait()
	b.Relay.Close()
}
