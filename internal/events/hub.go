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
	since  time.Time // when the cluster entered its present state
	latest map[topic]Event
}

// NewHub returns a hub with no clusters and no subscribers.
func NewHub() *Hub {
	return &Hub{present: map[types.NamespacedName]*presence{}, subscribers: map[*Subscriber]struct{}{}}
}

// Subscribe returns a subscriber whose first events give the present state of each cluster. For each duration in
// downFor, the subscriber also gets a StillDown once a cluster has been disconnected for that long.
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
		case event.Type == CredentialsChanged: // This is not a lasting state, so later subscribers are not told of it.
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

// Withdraw forgets a cluster that has ended. If cause is not nil and the cluster has published any event, each
// subscriber's unread events for that cluster are replaced by one Disconnected.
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

// backlog is the most events on one topic that wait for a slow subscriber.
const backlog = 8

// topic is what an event is about. A later event on the same topic supersedes an earlier event.
type topic struct {
	node        string
	credentials bool
}

var wholeCluster topic

func (e Event) topic() topic { return topic{node: e.Node, credentials: e.Type == CredentialsChanged} }

// Subscriber holds the events that one reader has not read yet. The hub's mutex guards it.
type Subscriber struct {
	downFor []time.Duration
	wake    chan struct{}
	order   []types.NamespacedName // the clusters with events, in the order of service
	waiting map[types.NamespacedName][]Event
	timers  map[types.NamespacedName][]*time.Timer
}

func newSubscriber(downFor []time.Duration) *Subscriber {
	return &Subscriber{
		downFor: downFor, wake: make(chan struct{}, 1),
		waiting: map[types.NamespacedName][]Event{}, timers: map[types.NamespacedName][]*time.Timer{},
	}
}

func (s *Subscriber) stopTimers(key types.NamespacedName) {
	for _, timer := range s.timers[key] {
		timer.Stop()
	}
	delete(s.timers, key)
}

// push adds an event, and drops the oldest on its topic if the backlog is full.
func (s *Subscriber) push(event Event) {
	waiting := s.waiting[event.Cluster]
	if len(waiting) == 0 {
		s.order = append(s.order, event.Cluster)
	}
	var onTopic []int
	for i, other := range waiting {
		if other.topic() == event.topic() {
			onTopic = append(onTopic, i)
		}
	}
	if len(onTopic) == backlog {
		waiting = slices.Delete(waiting, onTopic[0], onTopic[0]+1)
	}
	s.waiting[event.Cluster] = append(waiting, event)
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// replaceAll replaces all unread events of event.Cluster with event.
func (s *Subscriber) replaceAll(event Event) {
	s.push(event)
	s.waiting[event.Cluster] = []Event{event}
}

// pop takes the next event. It serves the clusters round-robin, one event each.
func (s *Subscriber) pop() (Event, bool) {
	if len(s.order) == 0 {
		return Event{}, false
	}
	key := s.order[0]
	s.order = s.order[1:]
	waiting := s.waiting[key]
	if len(waiting) > 1 {
		s.order, s.waiting[key] = append(s.order, key), waiting[1:]
	} else {
		delete(s.waiting, key)
	}
	return waiting[0], true
}
