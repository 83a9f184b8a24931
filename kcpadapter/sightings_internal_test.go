package kcpadapter

import (
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func heldLease(name string, renewed time.Time) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: "a", ResourceVersion: "1"},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("other"), LeaseDurationSeconds: new(int32(20)), RenewTime: new(metav1.NewMicroTime(renewed))},
	}
}

func TestLeaseIsTimedFromItsFirstSight(t *testing.T) {
	const s = time.Second
	type lease = coordinationv1.Lease
	for _, tc := range []struct {
		name string
		// age is what the Lease's own times say. edit changes it between two looks, 15 s apart.
		age           time.Duration
		edit          func(*lease)
		first, second time.Duration
	}{
		{"unchanged", 0, func(*lease) {}, 20 * s, 5 * s},
		{"extended", 0, func(l *lease) { l.ResourceVersion = "2" }, 20 * s, 20 * s},
		{"made anew", 0, func(l *lease) { l.UID = "b" }, 20 * s, 20 * s},
		{"given up", 0, func(l *lease) { l.Spec.HolderIdentity = nil }, 20 * s, 0},
		{"no duration", 0, func(l *lease) { l.Spec.LeaseDurationSeconds = nil }, 20 * s, 0},
		{"no time of renewal", 0, func(l *lease) { l.Spec.RenewTime = nil }, 20 * s, 5 * s},
		{"the holder's clock is ahead", -24 * time.Hour, func(*lease) {}, 20 * s, 5 * s},
		{"the holder's clock is behind", clockSkew, func(*lease) {}, 20 * s, 5 * s},
		{"it ran out long ago", clockSkew + 20*s, func(*lease) {}, 0, -15 * s},
	} {
		synctest.Test(t, func(t *testing.T) {
			var all sightings
			l := heldLease("c1", time.Now().Add(-tc.age))
			first := all.timeLeft(l)
			time.Sleep(15 * s)
			all.timeLeft(heldLease("c2", time.Now()))
			tc.edit(l)
			if second := all.timeLeft(l); first != tc.first || second != tc.second {
				t.Errorf("%s: it had %v and then %v, want %v and %v", tc.name, first, second, tc.first, tc.second)
			}
		})
	}
}

func TestLeasesThatNobodyAsksAboutAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all sightings
		all.timeLeft(heldLease("gone", time.Now()))
		time.Sleep(sightingMemory + time.Second)
		all.timeLeft(heldLease("c1", time.Now()))
		if len(all.seen) != 1 {
			t.Errorf("it holds %v", all.seen)
		}
	})
}
