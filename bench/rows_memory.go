package main

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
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

// memberFootprint measures clusters that have had a pass. From the pool's it
// takes away what they hold besides the members.
func (t *trial) memberFootprint(ctx context.Context) error {
	if _, holdsNone := t.subject.(*clusterAPI); holdsNone {
		return nil
	}
	keys, err := t.newKeys(ctx, t.samples(footprintClusters))
	if err != nil {
		return err
	}
	if err := t.growth(ctx, "member", keys, members, func(key types.NamespacedName) error {
		if err := t.hold(ctx, key); err != nil {
			return err
		}
		return t.pass(ctx, key)
	}); err != nil {
		return err
	}
	if _, ok := t.subject.(*pooled); !ok {
		return nil
	}
	err = t.memberless(ctx, keys)
	t.figures["member bytes"] -= t.figures.get("memberless bytes")
	t.figures["member goroutines"] -= t.figures.get("memberless goroutines")
	return err
}

// memberless measures the same clusters in a pool that looks for etcd's pods and
// finds none. The pool dials members as soon as it finds them, so there is no
// moment between the two to measure at.
func (t *trial) memberless(ctx context.Context, keys []types.NamespacedName) error {
	p, err := newPooled(ctx, t.rig, etcdpool.Options{Profile: etcdpool.Profile{Route: etcdpool.PortForward{Selector: "component=none"}}})
	if err != nil {
		return err
	}
	defer p.close()
	look := func(key types.NamespacedName) error {
		nodes, err := p.pool.EtcdNodes(ctx, key)
		if len(nodes) > 0 || !p.pool.Status(key).State.Up() {
			return errors.Join(fmt.Errorf("cluster %s should be connected and have no members, and has %d", key, len(nodes)), err)
		}
		return nil
	}
	if err := look(t.key); err != nil {
		return err
	}
	return t.growth(ctx, "memberless", keys, members, look)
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
