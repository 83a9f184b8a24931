package etcdpool

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// EventType says what has happened. More types may be added.
type EventType string

// The event types.
const (
	// EventConnected means that the cluster's state has become Connected.
	EventConnected EventType = "Connected"
	// EventDegraded means that it has become Degraded.
	EventDegraded EventType = "Degraded"
	// EventDisconnected means that it has become Down, or that a cluster that
	// was up is no longer ready or was forgotten. Err says which.
	EventDisconnected EventType = "Disconnected"
	// EventStillDown means that the cluster has been disconnected for DownFor.
	EventStillDown EventType = "StillDown"
	// EventCredentialsChanged means that other credentials are now in use.
	EventCredentialsChanged EventType = "CredentialsChanged"
	// EventMemberUp means that the etcd member on Node has become reachable.
	EventMemberUp EventType = "MemberUp"
	// EventMemberDown means that it has become unreachable, or has left the route.
	EventMemberDown EventType = "MemberDown"
)

// Event is a change in a cluster's [Status].
type Event struct {
	Cluster types.NamespacedName
	Type    EventType
	// Node is set for a member's events.
	Node string
	// Err is the connection error that lies behind a change for the worse.
	Err error
	// DownFor is the subscriber's own threshold that EventStillDown reports.
	DownFor time.Duration
}

// Subscribe returns the events of all clusters, beginning with the present
// state of each. It adds an EventStillDown when a cluster has been disconnected
// for each of downFor. The channel is closed when ctx ends or the pool is closed.
//
// A slow reader holds up no one. It may miss changes, but never the latest.
func (p *Pool) Subscribe(ctx context.Context, downFor ...time.Duration) <-chan Event {
	events := make(chan Event)
	s := p.hub.subscribe(downFor)
	go func() {
		ctx, cancel := task.Until(ctx, p.ctx)
		defer cancel()
		defer close(events)
		defer p.hub.unsubscribe(s)
		for ctx.Err() == nil {
			event, ok := p.hub.next(s)
			if !ok {
				task.Pause(ctx, task.Never, s.wake)
				continue
			}
			select {
			case events <- event:
			case <-ctx.Done():
			}
		}
	}()
	return events
}

// changes returns the events that lead from one status to the next.
func changes(before, now Status) []Event {
	var events []Event
	switch {
	case now.State == before.State:
	case now.State == StateConnected:
		events = append(events, Event{Type: EventConnected})
	case now.State == StateDegraded:
		events = append(events, Event{Type: EventDegraded, Err: now.Err})
	case now.State == StateDown, now.State == StateNotReady && before.State.Up():
		events = append(events, Event{Type: EventDisconnected, Err: now.Err})
	}
	for _, member := range now.Members {
		switch was := before.member(member.Node).State; {
		case member.State.Up() && !was.Up():
			events = append(events, Event{Type: EventMemberUp, Node: member.Node})
		case member.State == StateDown && was != StateDown, member.State == StateNotReady && was.Up():
			events = append(events, Event{Type: EventMemberDown, Node: member.Node, Err: member.Err})
		}
	}
	return events
}

// departures returns the events of the members that have left the route.
func departures(key types.NamespacedName, before, now Status) []Event {
	var events []Event
	for _, member := range before.Members {
		if now.member(member.Node).Node == "" {
			about := subject(key, remoteerr.Etcd)
			about.Node = member.Node
			events = append(events, Event{Type: EventMemberDown, Node: member.Node, Err: about.Errorf(remoteerr.Closed, "the route no longer names it")})
		}
	}
	return events
}
