package events

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// backlog is how many events on one topic wait for a slow subscriber.
const backlog = 8

// topic is what an event is about. A later event on it outdates an earlier one.
type topic struct {
	node        string
	credentials bool
}

var wholeCluster topic

func (e Event) topic() topic { return topic{node: e.Node, credentials: e.Type == CredentialsChanged} }

// Subscriber is the events that one reader has not read yet. It is under its
// hub's mutex.
type Subscriber struct {
	downFor []time.Duration
	wake    chan struct{}
	turns   []types.NamespacedName // the clusters with events, in the order of service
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
		s.turns = append(s.turns, event.Cluster)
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

// replaceAll makes an event the only one that waits for its cluster.
func (s *Subscriber) replaceAll(event Event) {
	s.push(event)
	s.waiting[event.Cluster] = []Event{event}
}

// pop takes one event. Clusters take turns.
func (s *Subscriber) pop() (Event, bool) {
	if len(s.turns) == 0 {
		return Event{}, false
	}
	key := s.turns[0]
	s.turns = s.turns[1:]
	waiting := s.waiting[key]
	if len(waiting) > 1 {
		s.turns, s.waiting[key] = append(s.turns, key), waiting[1:]
	} else {
		delete(s.waiting, key)
	}
	return waiting[0], true
}
