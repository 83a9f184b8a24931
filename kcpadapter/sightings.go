package kcpadapter

import (
	"maps"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// clockSkew is how far the clock of a Lease's holder may be behind this process's.
	clockSkew = 5 * time.Minute
	// sightingMemory is how long a Lease that nobody asks about is remembered.
	sightingMemory = time.Hour
)

// sightings tells when Leases run out. A Lease's own times come from its holder's
// clock, so each version is timed from when this process first saw it. The zero
// value is ready.
type sightings struct {
	mu   sync.Mutex
	seen map[types.NamespacedName]sighting
}

type sighting struct {
	uid     types.UID
	version string
	at      time.Time
}

// timeLeft notes a Lease that has just been read or written, and returns for how
// much longer its holder may count on it. It is free if that is not positive.
func (s *sightings) timeLeft(lease *coordinationv1.Lease) time.Duration {
	if holderOf(lease) == "" || lease.Spec.LeaseDurationSeconds == nil {
		return 0
	}
	duration := time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
	left := duration - time.Since(s.first(lease))
	if renewed := lease.Spec.RenewTime; renewed != nil {
		// This serves a process that never lives to see a Lease twice.
		left = min(left, time.Until(renewed.Add(duration+clockSkew)))
	}
	return left
}

// first returns when this version of a Lease was first seen.
func (s *sightings) first(lease *coordinationv1.Lease) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := client.ObjectKeyFromObject(lease)
	if known, ok := s.seen[name]; ok && known.uid == lease.UID && known.version == lease.ResourceVersion {
		return known.at
	}
	if s.seen == nil {
		s.seen = map[types.NamespacedName]sighting{}
	}
	maps.DeleteFunc(s.seen, func(_ types.NamespacedName, old sighting) bool { return time.Since(old.at) > sightingMemory })
	s.seen[name] = sighting{uid: lease.UID, version: lease.ResourceVersion, at: time.Now()}
	return s.seen[name].at
}

func (s *sightings) forget(name types.NamespacedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.seen, name)
}

func holderOf(lease *coordinationv1.Lease) string {
	if lease.Spec.HolderIdentity == nil {
		return ""
	}
	return *lease.Spec.HolderIdentity
}
