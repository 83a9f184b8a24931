package etcdpool

import (
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// hub passes events to subscribers. None of its methods blocks.
type hub struct {
	mu          sync.Mutex
	present     map[types.NamespacedName]*presence
	subscribers map[*subscriber]struct{}
}

// presence is what a new subscriber must be told of one cluster.
type presence struct {
	run    *run
	since  time.Time // of the cluster's state
	latest map[topic]Event
}

// topic is what an event is about. A later event on it outdates an earlier one.
type topic struct {
	node        string
	credentials bool
}

func (e Event) topic() topic { return topic{e.Node, e.Type == EventCredentialsChanged} }

// backlog is how many events on one topic wait for a slow subscriber.
const backlog = 8

type subscriber struct {
	downFor []time.Duration
	wake    chan struct{}

	// Under the hub's lock.
	turns   []types.NamespacedName // the clusters with events, in the order of service
	waiting map[types.NamespacedName][]Event
	timers  map[types.NamespacedName][]*time.Timer
}

func (h *hub) subscribe(downFor []time.Duration) *subscriber {
	s := &subscriber{
		downFor: slices.Clone(downFor), wake: make(chan struct{}, 1),
		waiting: map[types.NamespacedName][]Event{}, timers: map[types.NamespacedName][]*time.Timer{},
	}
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

func (h *hub) unsubscribe(s *subscriber) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.subscribers, s)
	for key := range s.timers {
		s.stopTimers(key)
	}
}

// publish drops the events of a run that has ended.
func (h *hub) publish(r *run, events []Event) {
	if len(events) == 0 {
		return
	}
	key := r.cluster.key
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.ctx.Err() != nil {
		return
	}
	p := h.present[key]
	if p == nil || p.run != r {
		p = &presence{run: r, latest: map[topic]Event{}}
		h.present[key] = p
	}
	for _, event := range events {
		switch event.Cluster = key; {
		case event.Type == EventCredentialsChanged: // not a state
		case reason(event.Err) == remoteerr.Closed:
			delete(p.latest, event.topic())
		default:
			p.latest[event.topic()] = event
		}
		if event.topic() == (topic{}) {
			p.since = time.Now()
		}
		for s := range h.subscribers {
			h.deliver(s, p, event)
		}
	}
}

// withdraw forgets a run that has ended. Unless farewell is nil, subscribers
// that have heard of the run get it in place of all that they have not read.
func (h *hub) withdraw(r *run, farewell error) {
	key := r.cluster.key
	h.mu.Lock()
	defer h.mu.Unlock()
	if p := h.present[key]; p == nil || p.run != r {
		return
	}
	delete(h.present, key)
	for s := range h.subscribers {
		s.stopTimers(key)
		if farewell != nil {
			s.push(Event{Cluster: key, Type: EventDisconnected, Err: farewell})
			s.waiting[key] = slices.Clone(s.waiting[key][len(s.waiting[key])-1:])
		}
	}
}

// deliver queues an event, and keeps the subscriber's timers in step with it.
// h.mu must be held.
func (h *hub) deliver(s *subscriber, p *presence, event Event) {
	s.push(event)
	if event.topic() != (topic{}) {
		return
	}
	s.stopTimers(event.Cluster)
	if event.Type != EventDisconnected {
		return
	}
	since := p.since
	for _, threshold := range s.downFor {
		s.timers[event.Cluster] = append(s.timers[event.Cluster], time.AfterFunc(time.Until(since.Add(threshold)), func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			if h.present[event.Cluster] == p && p.since.Equal(since) {
				s.push(Event{Cluster: event.Cluster, Type: EventStillDown, Err: event.Err, DownFor: threshold})
			}
		}))
	}
}

func (s *subscriber) stopTimers(key types.NamespacedName) {
	for _, timer := range s.timers[key] {
		timer.Stop()
	}
	delete(s.timers, key)
}

func (s *subscriber) push(event Event) {
	waiting := s.waiting[event.Cluster]
	if len(waiting) == 0 {
		s.turns = append(s.turns, event.Cluster)
	}
	sameTopic := func(other Event) bool { return other.topic() == event.topic() }
	rivals := 0
	for _, other := range waiting {
		if sameTopic(other) {
			rivals++
		}
	}
	if rivals == backlog {
		oldest := slices.IndexFunc(waiting, sameTopic)
		waiting = slices.Delete(waiting, oldest, oldest+1)
	}
	s.waiting[event.Cluster] = append(waiting, event)
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// next takes one event. Clusters take turns.
func (h *hub) next(s *subscriber) (Event, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(s.turns) == 0 {
		return Event{}, false
	}
	key := s.turns[0]
	waiting := s.waiting[key]
	if s.turns = s.turns[1:]; len(waiting) > 1 {
		s.turns, s.waiting[key] = append(s.turns, key), waiting[1:]
	} else {
		delete(s.waiting, key)
	}
	return waiting[0], true
}
