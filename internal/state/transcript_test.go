package state_test

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file puts what the machine does into a story's words.

func (s *story) noteAction(action state.Action) {
	switch a := action.(type) {
	case state.AwaitAdmission:
		if s.holdingAdmission {
			s.note("queue for a re-read%s", when(!a.Urgent, ", routine"))
		}
	case state.ReadProfile:
		s.note("refresh: %s%s", a.Trigger, when(!a.Urgent, ", routine"))
	case state.LoadKubeconfig:
		s.note("load the kubeconfig%s", when(a.Live, ", live"))
	case state.LoadEtcd:
		s.note("load the etcd Secret%s", when(a.Live, ", live"))
	case state.WatchPods:
		s.note("watch the pods")
	case state.Dial:
		s.dials = append(s.dials, a)
		s.note("dial %s: %s with %s%s", s.connectionName(a.ID), destination(a.Credentials), s.name(a.Credentials), when(!a.Urgent, ", routine"))
	case state.Probe:
		s.probes[a.Connection] = a
		if !s.passingProbes {
			s.note("probe %s", s.connectionName(a.Connection))
		}
	case state.Cancel:
		s.noteCancel(a)
	case state.Serve:
		s.note("serve on %s", s.connectionName(a.Connection))
	case state.SwapToken:
		s.note("give %s the token of %s", s.connectionName(a.Connection), s.connectionName(a.From))
	case state.Drain:
		s.note("drain %s", s.connectionName(a.ID))
	case state.Trip:
		s.note("trip the breaker of %s", s.linkName(a.Link))
	case state.ResetBreaker:
		if s.breakers[a.Link] != nil {
			s.note("reset the breaker of %s", s.linkName(a.Link))
		}
	case state.Answer:
		verdicts := map[rules.Verdict]string{rules.Passed: "Passed", rules.Slow: "Slow", rules.Failed: "Failed", rules.Superseded: "Superseded"}
		s.note("tell caller %d: %s", a.Waiter, verdicts[a.Verdict])
	case state.CloseTunnels:
		s.note("close callers' tunnels")
	case state.EndAPIHistory:
		s.note("end the API server's history")
	case state.EndEtcdHistory:
		s.note("end etcd's history")
	case state.End:
		s.note("end the cluster: %v", a.Cause.Err)
	}
}

func (s *story) noteCancel(a state.Cancel) {
	switch job := s.jobs[a.ID].(type) {
	case nil:
		if a.Cause == nil {
			s.note("close %s", s.connectionName(a.ID))
		} else {
			s.note("close %s, and fail its calls with %s", s.connectionName(a.ID), a.Cause.Reason)
		}
	case state.Dial:
		s.note("cancel the dial of %s", s.connectionName(a.ID))
	case state.Probe:
		s.note("cancel the probe of %s", s.connectionName(job.Connection))
	case state.AwaitAdmission:
		if s.holdingAdmission {
			s.note("leave the queue")
		}
	case state.WatchPods:
		s.note("stop watching the pods")
	case state.LoadEtcd:
		s.note("cancel the load of the etcd Secret")
	}
}

// noteStatuses notes what has changed in the view.
func (s *story) noteStatuses() {
	for _, l := range s.links() {
		status := string(l.State)
		if l.Err != nil {
			status += fmt.Sprintf(" (%s)", l.Err.Reason)
		}
		if l.Responsiveness == state.Overdue {
			status += ", with a probe overdue"
		}
		s.noteStatus(s.linkName(l.ID), status, string(state.Connecting))
	}
	update := "in order"
	if s.view.RefreshErr != nil {
		update = fmt.Sprintf("reported as unusable (%s)", s.view.RefreshErr.Reason)
	}
	s.noteStatus("the latest update", update, "in order")
}

func (s *story) noteStatus(subject, status, atFirst string) {
	if status != cmp.Or(s.statuses[subject], atFirst) {
		s.note("%s is %s", subject, status)
	}
	s.statuses[subject] = status
}

// noteCall notes what becomes of a caller who gets a link, a refusal or neither.
func (s *story) noteCall(l *state.LinkView, refusal *rules.Error) {
	switch {
	case l != nil && l.Serving():
		s.note("it goes to %s on %s", s.linkName(l.ID), s.connectionName(l.Use.Connection))
	case refusal != nil:
		s.note("it is refused%s: %s, %s: %v", when(refusal.BreakerOpen, " by the breaker"), refusal.Target, refusal.Reason, refusal.Err)
	default:
		s.note("it waits")
	}
}

// noteHeadStart notes which dial has one, and what the members are waiting for.
func (s *story) noteHeadStart() {
	i := slices.IndexFunc(s.dials, func(dial state.Dial) bool { return dial.HeadStart && s.jobs[dial.ID] != nil })
	h := s.view.HeadStart
	if h.IsEmpty() || i < 0 {
		s.note("none")
		return
	}
	if h.Pods != nil {
		s.note("beside c%d: list the pods, and open %d sockets", i+1, h.Sockets)
	}
	for _, to := range h.Tunnels {
		s.note("beside c%d: open a tunnel to the pod on %s", i+1, to.Node)
	}
}

func (s *story) connectionName(id state.ID) string {
	return fmt.Sprintf("c%d", 1+slices.IndexFunc(s.dials, func(dial state.Dial) bool { return dial.ID == id }))
}

func (s *story) linkName(id state.ID) string {
	links := s.links()
	return cmp.Or(links[slices.IndexFunc(links, func(l state.LinkView) bool { return l.ID == id })].Scope.Node, "api")
}

func destination(credentials state.Credentials) string {
	if api, ok := credentials.(state.APICredentials); ok {
		return "api" + when(api.Server != "", " at "+api.Server)
	}
	to := credentials.(state.EtcdCredentials).Endpoint
	return cmp.Or(to.Address, "the pod on "+to.Node) + when(to.Fallback.Address != "", " or "+to.Fallback.Address)
}

// when returns value if the condition holds, and otherwise nothing.
func when[T string | int](condition bool, value T) (nothing T) {
	if condition {
		return value
	}
	return nothing
}
