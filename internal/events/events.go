// Package events tells users what has changed in a cluster: subscribers through
// a [Hub], and the log through a [Log].
package events

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Type says what has happened. Package etcdpool says what each means.
type Type string

// The types.
const (
	Connected          Type = "Connected"
	Degraded           Type = "Degraded"
	Disconnected       Type = "Disconnected"
	StillDown          Type = "StillDown"
	CredentialsChanged Type = "CredentialsChanged"
	MemberUp           Type = "MemberUp"
	MemberDown         Type = "MemberDown"
)

// Event is etcdpool.Event. Its Err is shared, and must not be changed.
type Event struct {
	Cluster types.NamespacedName
	Type    Type
	Node    string
	Err     *rules.Error
	DownFor time.Duration
}

// Between returns the events that lead from one view to the next.
func Between(before, now *state.View) []Event {
	var events []Event
	switch was, is := before.Overall(), now.Overall(); {
	case is.State == was.State:
	case is.State == state.Connected:
		events = append(events, Event{Type: Connected})
	case is.State == state.Degraded:
		events = append(events, Event{Type: Degraded, Err: is.Err})
	case wentDown(was.State, is.State):
		events = append(events, Event{Type: Disconnected, Err: is.Err})
	}
	for i := range now.Members {
		member := &now.Members[i]
		switch was := memberOf(before, member.Scope.Node).State; {
		case member.State.Up() && !was.Up():
			events = append(events, Event{Type: MemberUp, Node: member.Scope.Node})
		case wentDown(was, member.State):
			events = append(events, Event{Type: MemberDown, Node: member.Scope.Node, Err: member.Err})
		}
	}
	for i := range before.Members {
		if scope := before.Members[i].Scope; now.Member(scope.Node) == nil {
			events = append(events, Event{Type: MemberDown, Node: scope.Node, Err: scope.Errorf(remoteerr.Closed, "the route no longer names it")})
		}
	}
	if now.Rotations != before.Rotations {
		events = append(events, Event{Type: CredentialsChanged})
	}
	return events
}

func wentDown(was, is state.State) bool {
	return is == state.Down && was != state.Down || is == state.NotReady && was.Up()
}

var noMember state.LinkView

// memberOf returns a link with no state for a node that has no member.
func memberOf(v *state.View, node string) *state.LinkView {
	if l := v.Member(node); l != nil {
		return l
	}
	return &noMember
}

func reasonOf(err *rules.Error) remoteerr.Reason {
	if err == nil {
		return ""
	}
	return err.Reason
}
