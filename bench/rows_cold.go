package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// farRTT is so long that a time divided by it counts round trips, whatever the CPU adds.
const farRTT = 250 * time.Millisecond

// trips counts the round trips to a good pass: on a cluster that the pool has never
// seen, and from a cut of all its connections.
func (t *trial) trips(ctx context.Context) error {
	if _, ok := t.subject.(*pooled); !ok {
		return nil
	}
	link := Fault{RTT: farRTT, Index: t.endpoint.Index}
	keys, err := t.newKeys(ctx, t.samples(5))
	if err := errors.Join(err, t.remove(ctx, t.key), t.rig.set(link)); err != nil {
		return err
	}
	link.Cut = true
	var first, afterCut []float64
	err = each(keys, 1, func(key types.NamespacedName) error {
		pass := func() error { return t.pass(ctx, key) }
		cold, err1 := timed(1, pass)
		pause(ctx, time.Second) // The pool is slower to redial a connection that died young.
		cut, err2 := timed(1, func() error { return errors.Join(t.rig.set(link), await(ctx, "a good pass", pass)) })
		first, afterCut = append(first, cold...), append(afterCut, cut...)
		return errors.Join(err1, err2, t.remove(ctx, key))
	})
	t.figures["first trips"], t.figures["cut trips"] = median(first)/farRTT.Seconds(), median(afterCut)/farRTT.Seconds()
	return err
}
