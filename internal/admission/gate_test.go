package admission_test

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
)

var (
	routine = admission.Rank{}
	urgent  = admission.Rank{Urgent: true}
)

func admitted(t *admission.Ticket) bool {
	synctest.Wait()
	select {
	case <-t.Admitted():
		return true
	default:
		return false
	}
}

// waitOf returns how long a ticket waits from now.
func waitOf(t *admission.Ticket) time.Duration {
	began := time.Now()
	<-t.Admitted()
	return time.Since(began)
}

func TestTheOrderOfAdmission(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := admission.NewRate(1, 1)
		gate.Join(routine)
		tickets := map[string]*admission.Ticket{}
		for _, name := range []string{"urgent, awaited later", "urgent 1", "urgent 2"} {
			tickets[name] = gate.Join(urgent)
		}
		for _, name := range []string{"routine 1", "leaves", "routine 2"} {
			tickets[name] = gate.Join(routine)
		}
		tickets["routine, awaited"] = gate.Join(admission.Rank{Awaited: true})
		tickets["urgent, awaited later"].Await()
		tickets["leaves"].Leave()

		var got []string
		for gate.Len() > 0 {
			time.Sleep(time.Second)
			for name, ticket := range tickets {
				if admitted(ticket) {
					got = append(got, name)
					delete(tickets, name)
				}
			}
		}
		want := []string{"urgent, awaited later", "urgent 2", "urgent 1", "routine, awaited", "routine 1", "routine 2"}
		if !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestARateKnowsItsWaitAndForgetsThoseWhoLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := admission.NewRate(4, 2)
		var tickets []*admission.Ticket
		for _, want := range []time.Duration{0, 0, 250 * time.Millisecond, 500 * time.Millisecond} {
			ticket, wait := gate.JoinWithin(500 * time.Millisecond)
			if ticket == nil || wait != want {
				t.Fatalf("got %v and a wait of %v, want %v", ticket, wait, want)
			}
			tickets = append(tickets, ticket)
		}
		if ticket, wait := gate.JoinWithin(500 * time.Millisecond); ticket != nil || wait != 750*time.Millisecond {
			t.Fatalf("got %v and a wait of %v, want a refusal", ticket, wait)
		}
		tickets[2].Leave()
		if got := waitOf(tickets[3]); got != 250*time.Millisecond {
			t.Errorf("the last has waited %v", got)
		}
	})
}

func TestOnlyUrgentWorkIsHurriedAndOthersWaitForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slots := admission.NewSlots(1, func() bool { return false })
		slots.Join(urgent, time.Second)
		hurried, unhurried, next := slots.Join(urgent, 3*time.Second), slots.Join(routine, time.Second), slots.Join(urgent, time.Second)
		for range 2 {
			slots.Hurry(hurried)
			slots.Hurry(unhurried)
		}
		if !admitted(hurried) || admitted(unhurried) {
			t.Errorf("admitted: urgent %t, routine %t", admitted(hurried), admitted(unhurried))
		}
		if got := waitOf(next); got != 3*time.Second {
			t.Errorf("the next has waited %v", got)
		}
	})
}

func TestWhenASlotComesFree(t *testing.T) {
	const hold = time.Second
	for name, tc := range map[string]struct {
		holder, next admission.Rank
		happen       func(*admission.Slots, *admission.Ticket)
		wait         time.Duration
	}{
		"its time is up":               {holder: urgent, next: urgent, wait: hold},
		"routine work waits for any":   {holder: urgent, next: routine, wait: hold},
		"urgent work is not held up":   {holder: routine, next: urgent},
		"its holder leaves":            {happen: func(_ *admission.Slots, t *admission.Ticket) { t.Leave() }},
		"it is renewed":                {happen: func(s *admission.Slots, t *admission.Ticket) { s.Renew(t, 3*hold) }, wait: 3 * hold},
		"it is renewed after its time": {happen: func(s *admission.Slots, t *admission.Ticket) { time.Sleep(2 * hold); s.Renew(t, hold) }, wait: hold},
		"it is renewed after its end":  {happen: func(s *admission.Slots, t *admission.Ticket) { t.Leave(); s.Renew(t, hold) }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				slots := admission.NewSlots(1, func() bool { return false })
				holder := slots.Join(tc.holder, hold)
				if tc.happen != nil {
					tc.happen(slots, holder)
				}
				if got := waitOf(slots.Join(tc.next, hold)); got != tc.wait {
					t.Errorf("the next has waited %v, want %v", got, tc.wait)
				}
			})
		})
	}
}

func TestRoutineWorkGivesWayWhileTheProcessIsLate(t *testing.T) {
	for name, tc := range map[string]struct {
		rank admission.Rank
		late bool
		want int
	}{
		"routine work on time": {routine, false, 16},
		"routine work":         {routine, true, 2},
		"awaited work":         {admission.Rank{Awaited: true}, true, 16},
		"urgent work":          {urgent, true, 16},
	} {
		synctest.Test(t, func(t *testing.T) {
			slots, got := admission.NewSlots(16, func() bool { return tc.late }), 0
			for range 20 {
				if admitted(slots.Join(tc.rank, time.Second)) {
					got++
				}
			}
			if got != tc.want {
				t.Errorf("%s: %d were admitted", name, got)
			}
		})
	}
}
