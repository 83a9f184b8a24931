package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// clusterAPIIdle takes in two of the collections that Go forces. Cluster API has
// no refresh to wait for.
const clusterAPIIdle = 4 * time.Minute

// runClusterAPI measures Cluster API's clustercache with a Node informer for each
// cluster. It holds nothing for etcd.
func (f *fleet) runClusterAPI(ctx context.Context) error {
	if err := f.servers.apply(Recover, len(f.keys)); err != nil {
		return err
	}
	c, err := newClusterAPI(ctx, f.home)
	if err != nil {
		return err
	}
	defer c.close()
	if err := c.add(ctx, f.spare); err != nil {
		return err
	}
	if err := errors.Join(listNodes(ctx, c, f.spare), c.remove(ctx, f.spare)); err != nil {
		return err
	}
	connect := phase{name: "capi", run: func(ctx context.Context) error { return f.connectClusterAPI(ctx, c) }}
	if err := f.weigh(ctx, "capi", func() error { return f.runPhase(ctx, connect) }); err != nil || !f.chosen("idle") {
		return err
	}
	return f.runPhase(ctx, phase{name: "capi-idle", run: func(ctx context.Context) error {
		return f.rest(ctx, "capi idle", min(f.idle, clusterAPIIdle))
	}})
}

// connectClusterAPI counts the creation of the Cluster objects too, since that is
// what makes Cluster API connect.
func (f *fleet) connectClusterAPI(ctx context.Context, c *clusterAPI) error {
	m, err := f.startMeter("capi")
	if err != nil {
		return err
	}
	if err := each(f.keys, 32, func(key types.NamespacedName) error { return f.home.management.Create(ctx, clusterObject(key)) }); err != nil {
		return err
	}
	if _, err := untilAllWork(ctx, f.keys, func(ctx context.Context, key types.NamespacedName) error { return listNodes(ctx, c, key) }); err != nil {
		return err
	}
	m.stopClock()
	pause(ctx, settle)
	return m.record(float64(len(f.keys)))
}
