package state_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

func TestAnAPIOutageEndsTheWaitForMembersOnlyWithoutAFallback(t *testing.T) {
	for _, fallback := range []state.DirectRoute{nil, addresses("a")} {
		s := newStory(t)
		s.profile.Route, s.profile.Fallback = podRoute, fallback
		s.tell("a caller wants etcd")
		s.tell("c1 fails with Refused")
		if known, refusal := s.view.MembersKnown(s.now); known != (fallback != nil) || (refusal != nil) != (fallback == nil) {
			t.Errorf("with the fallback %v: got %t and %v", fallback, known, refusal)
		}
	}
}
