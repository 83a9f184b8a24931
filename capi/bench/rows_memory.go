package main

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
)

// footprintClusters is how many clusters a footprint is averaged over.
const footprintClusters = 40

// growth records what calling grow on each key adds, for each of its parts.
func (t *trial) growth(ctx context.Context, name string, keys []types.NamespacedName, parts int, grow func(types.NamespacedName) error) error {
	return t.profiler.around(name, func() error {
		before := held(ctx)
		for _, key := range keys {
			if err := grow(key); err != nil {
				return err
			}
		}
		cost := held(ctx).per(before, parts*len(keys))
		t.figures[name+" bytes"], t.figures[name+" goroutines"] = cost.bytes, cost.goroutines
		return nil
	})
}

// memberFootprint measures what the first pass adds to clusters that are
// connected and know their members.
func (t *trial) memberFootprint(ctx context.Context) error {
	if _, holdsNone := t.subject.(*clusterAPI); holdsNone {
		return nil
	}
	keys, err := t.newKeys(ctx, t.samples(footprintClusters))
	if err != nil {
		return err
	}
	if p, ok := t.subject.(*pooled); ok {
		if err := each(keys, 1, func(key types.NamespacedName) error {
			_, err := p.pool.EtcdNodes(ctx, key)
			return err
		}); err != nil {
			return err
		}
	}
	before, err := t.rig.sockets()
	if err != nil {
		return err
	}
	err = t.growth(ctx, "member", keys, members, func(key types.NamespacedName) error {
		if err := t.hold(ctx, key); err != nil {
			return err
		}
		return t.pass(ctx, key)
	})
	after, err2 := t.rig.sockets()
	if err := errors.Join(err, err2); err != nil {
		return err
	}
	if opened := after.Accepted - before.Accepted; opened != members*len(keys) {
		return fmt.Errorf("the passes opened %d connections, not the %d that the cost is divided by", opened, members*len(keys))
	}
	return nil
}

// clusterFootprint measures clusters with a Node informer and, in the pool, the
// members too.
func (t *trial) clusterFootprint(ctx context.Context) error {
	s, ok := t.subject.(apiSubject)
	if !ok {
		return nil
	}
	keys, err := t.newKeys(ctx, t.samples(footprintClusters))
	// The first informer also pays for what all of them share.
	if err := errors.Join(err, listNodes(ctx, s, t.key)); err != nil {
		return err
	}
	return t.growth(ctx, "cluster", keys, 1, func(key types.NamespacedName) error {
		if err := t.hold(ctx, key); err != nil {
			return err
		}
		if p, ok := s.(*pooled); ok {
			if err := p.pass(ctx, key); err != nil {
				return err
			}
		}
		return listNodes(ctx, s, key)
	})
}
