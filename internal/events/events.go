// Package events tells users what has changed in a cluster: subscribers through
// a [Hub], and the log through a [Log].
package events

import (
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Type says what has happened. Package etcdpool documents each type.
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

// Event is the internal form of etcdpool.Event. Its Err is shared, and must not be changed.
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

// memberOf returns the view of a node's member, or an empty view if the node has no member.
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

// Log writes one line for each change of state in one cluster. It is not safe
// for concurrent use.
type Log struct {
	logger  logr.Logger
	cluster types.NamespacedName
	written chan struct{} // closed when all lines so far are written; nil at first
}

type line struct {
	message string
	node    string
	err     *rules.Error
	detail  bool // log the line at verbosity V(1)
}

// NewLog returns the log of a cluster.
func NewLog(logger logr.Logger, cluster types.NamespacedName) Log {
	return Log{logger: logger, cluster: cluster}
}

// Write logs what has changed between two views. The user's logger may block, so Write calls it on a goroutine in
// group. That goroutine first waits until all earlier lines have been written.
func (l *Log) Write(group *sync.WaitGroup, before, now *state.View) {
	if l.logger.IsZero() {
		return
	}
	lines := append(clusterLines(before, now), memberLines(before, now)...)
	if len(lines) == 0 {
		return
	}
	earlier, written := l.written, make(chan struct{})
	l.written = written
	group.Go(func() {
		defer close(written)
		if earlier != nil {
			<-earlier
		}
		logger := l.logger.WithValues("Cluster", klog.KRef(l.cluster.Namespace, l.cluster.Name))
		for _, line := range lines {
			line.writeTo(logger)
		}
	})
}

func (l line) writeTo(logger logr.Logger) {
	if l.node != "" {
		logger = logger.WithValues("Node", klog.KRef("", l.node))
	}
	if l.detail {
		logger = logger.V(1)
	}
	if l.err == nil {
		logger.Info(l.message)
	} else {
		logger.Info(l.message, "reason", l.err.Reason, "err", new(*l.err))
	}
}

func clusterLines(before, now *state.View) (lines []line) {
	is := now.Overall()
	switch was := before.Overall(); is.State {
	case was.State, state.Connecting:
	case state.Connected:
		lines = append(lines, line{message: "Connected to the cluster"})
	case state.Degraded:
		lines = append(lines, line{message: "New connections to the cluster fail, though the held one works", err: is.Err})
	case state.Down:
		lines = append(lines, line{message: "Cannot reach the cluster", err: is.Err})
	case state.NotReady:
		lines = append(lines, line{message: "Not connecting to the cluster", err: is.Err, detail: true})
	}
	if err := now.RefreshErr; err != nil && err.Reason != reasonOf(before.RefreshErr) {
		lines = append(lines, line{message: "Keeping the credentials in use, since the newest cannot be used", err: err})
	}
	if err := now.EtcdErr(); err != nil && err.Reason != reasonOf(before.EtcdErr()) && err.Reason != remoteerr.NotManaged && is.State.Up() {
		lines = append(lines, line{message: "Cannot reach etcd", err: err})
	}
	return lines
}

func memberLines(before, now *state.View) (lines []line) {
	for i := range now.Members {
		is := &now.Members[i]
		was := memberOf(before, is.Scope.Node)
		l := line{node: is.Scope.Node, err: is.Err}
		switch is.State {
		case was.State, state.Connecting:
			continue
		case state.Connected:
			l.message = "Connected to the etcd member"
		case state.Degraded:
			l.message = "New connections to the etcd member fail, though the held one works"
		default:
			l.message = "Cannot reach the etcd member"
		}
		// A change is logged only at V(1) if it is not news about this member alone: either the member had no error
		// from etcd before or after it, or no member at all can be dialled.
		l.detail = !isMembersFault(is.Err) && !isMembersFault(was.Err) || now.EtcdErr() != nil
		lines = append(lines, l)
	}
	return lines
}

func isMembersFault(err *rules.Error) bool { return err != nil && err.Target == remoteerr.Etcd }
