package events

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Hub passes events to subscribers. Only Next blocks.
type Hub struct {
	mu          sync.Mutex
	present     map[types.NamespacedName]*presence
	subscribers map[*Subscriber]struct{}
}

// presence is what a new subscriber must be told of one cluster.
type presence struct {
	since  time.Time // of the cluster's state
	latest map[topic]Event
}

// NewHub returns a hub with no clusters and no subscribers.
func NewHub() *Hub {
	return &Hub{present: map[types.NamespacedName]*presence{}, subscribers: map[*Subscriber]struct{}{}}
}

// Subscribe returns a subscriber that begins with the present state of each
// cluster, and gets a StillDown for each of downFor.
func (h *Hub) Subscribe(downFor []time.Duration) *Subscriber {
	s := newSubscriber(slices.Clone(downFor))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.subscribers[s] = struct{}{}
	for _, p := range h.present {
		for _, event := range p.latest {
			h.deliver(s, p, event)
		}
	}
	return s
}

// Unsubscribe ends a subscription.
func (h *Hub) Unsubscribe(s *Subscriber) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.subscribers, s)
	for key := range s.timers {
		s.stopTimers(key)
	}
}

// Next waits for a subscriber's next event. It reports false once ctx has ended.
func (h *Hub) Next(ctx context.Context, s *Subscriber) (Event, bool) {
	for ctx.Err() == nil {
		h.mu.Lock()
		event, ok := s.pop()
		h.mu.Unlock()
		if ok {
			return event, true
		}
		select {
		case <-s.wake:
		case <-ctx.Done():
		}
	}
	return Event{}, false
}

// Publish passes on the events of a cluster.
func (h *Hub) Publish(key types.NamespacedName, events []Event) {
	if len(events) == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.present[key]
	if p == nil {
		p = &presence{latest: map[topic]Event{}}
		h.present[key] = p
	}
	for _, event := range events {
		event.Cluster = key
		switch {
		case event.Type == CredentialsChanged: // It is not a state.
		case reasonOf(event.Err) == remoteerr.Closed:
			delete(p.latest, event.topic())
		default:
			p.latest[event.topic()] = event
		}
		if event.topic() == wholeCluster {
			p.since = time.Now()
		}
		for s := range h.subscribers {
			h.deliver(s, p, event)
		}
	}
}

// Withdraw forgets a cluster that has ended. Unless cause is nil, subscribers
// that have heard of it get one Disconnected in place of all that they have not read.
func (h *Hub) Withdraw(key types.NamespacedName, cause *rules.Error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.present[key] == nil {
		return
	}
	delete(h.present, key)
	for s := range h.subscribers {
		s.stopTimers(key)
		if cause != nil {
			s.replaceAll(Event{Cluster: key, Type: Disconnected, Err: cause})
		}
	}
}

// deliver queues an event, and keeps the subscriber's timers in step with it.
// h.mu must be held.
func (h *Hub) deliver(s *Subscriber, p *presence, event Event) {
	s.push(event)
	if event.topic() != wholeCluster {
		return
	}
	s.stopTimers(event.Cluster)
	if event.Type != Disconnected {
		return
	}
	since := p.since
	for _, threshold := range s.downFor {
		s.timers[event.Cluster] = append(s.timers[event.Cluster], time.AfterFunc(time.Until(since.Add(threshold)), func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			if h.present[event.Cluster] == p && p.since.Equal(since) {
				s.push(Event{Cluster: event.Cluster, Type: StillDown, Err: event.Err, DownFor: threshold})
			}
		}))
	}
}
