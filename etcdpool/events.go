package etcdpool

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/events"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// EventType says what has happened. More types may be added.
type EventType string

// The event types.
const (
	// EventConnected means that the cluster's state has become Connected.
	EventConnected = EventType(events.Connected)
	// EventDegraded means that it has become Degraded.
	EventDegraded = EventType(events.Degraded)
	// EventDisconnected means that it has become Down, or that a cluster that
	// was up is no longer ready or was forgotten. Err says which.
	EventDisconnected = EventType(events.Disconnected)
	// EventStillDown means that the cluster has been disconnected for DownFor.
	EventStillDown = EventType(events.StillDown)
	// EventCredentialsChanged means that other credentials are now in use.
	EventCredentialsChanged = EventType(events.CredentialsChanged)
	// EventMemberUp means that the etcd member on Node has become reachable.
	EventMemberUp = EventType(events.MemberUp)
	// EventMemberDown means that it has become unreachable, or has left the route.
	EventMemberDown = EventType(events.MemberDown)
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
	hub, out := p.settings.Hub, make(chan Event)
	s := hub.Subscribe(downFor)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		hub.Unsubscribe(s)
		close(out)
		return out
	}
	p.subscriptions.Go(func() {
		ctx, cancel := task.Until(ctx, p.ctx)
		defer cancel()
		defer close(out)
		defer hub.Unsubscribe(s)
		for e, ok := hub.Next(ctx, s); ok; e, ok = hub.Next(ctx, s) {
			select {
			case out <- Event{Cluster: e.Cluster, Type: EventType(e.Type), Node: e.Node, Err: asError(e.Err), DownFor: e.DownFor}:
			case <-ctx.Done():
			}
		}
	})
	return out
}
