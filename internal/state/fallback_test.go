package state_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// justOpened is breakers that have opened, of which the machine has yet to hear.
type justOpened struct{}

func (justOpened) BreakerErr(state.ID) *state.Error {
	return state.Scope{}.Errorf(remoteerr.Refused, "the breaker is open")
}

func TestAnAPIOutageEndsTheWaitForMembersOnlyWithoutAFallback(t *testing.T) {
	for _, fallback := range []state.DirectRoute{nil, addresses("a")} {
		s := newStory(t)
		s.profile.Route, s.profile.Fallback = podRoute, fallback
		s.tell("a caller wants etcd")
		if known, refusal := s.view.MembersKnown(justOpened{}); known || (refusal != nil) != (fallback == nil) {
			t.Errorf("with the fallback %v: got %t and %v", fallback, known, refusal)
		}
	}
}
