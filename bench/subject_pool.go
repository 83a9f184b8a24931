package main

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// pooled is the pool under a manager. It has no Owner, so that a cluster's first
// pass pays for everything: the Secrets, the API connection and the tunnels.
type pooled struct {
	pool  *etcdpool.Pool
	admin *etcdadmin.Admin
	stop  func()
}

func newPooled(ctx context.Context, r *rig, options etcdpool.Options) (*pooled, error) {
	mgr, err := r.newManager()
	if err != nil {
		return nil, err
	}
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Pool: options})
	if err != nil {
		return nil, err
	}
	return &pooled{pool: pool, admin: etcdadmin.New(pool), stop: runManager(ctx, mgr)}, nil
}

func (*pooled) add(context.Context, types.NamespacedName) error { return nil }

func (p *pooled) pass(ctx context.Context, key types.NamespacedName) error {
	return p.passWithout(ctx, key, "")
}

// passWithout expects all members to be healthy but the one on the silent node.
func (p *pooled) passWithout(ctx context.Context, key types.NamespacedName, silent string) error {
	report, err := p.admin.Inspect(ctx, key)
	if err != nil {
		return err
	}
	if !report.Quorum || len(report.Members) != members || silent == "" && !report.Linearizable {
		return fmt.Errorf("cluster %s: %d members, quorum %t, linearizable %t", key, len(report.Members), report.Quorum, report.Linearizable)
	}
	for _, m := range report.Members {
		if (m.Health == etcdadmin.Healthy) == (m.Name == silent) {
			return fmt.Errorf("cluster %s: member %s is unexpectedly %s (cause: %s)", key, m.Name, m.Health, fmt.Sprint(m.Cause))
		}
	}
	return nil
}

func (p *pooled) remove(_ context.Context, key types.NamespacedName) error {
	p.pool.Forget(key)
	return nil
}

func (p *pooled) close() { p.stop() }

func (p *pooled) client(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	return p.pool.Client(ctx, key)
}

func (p *pooled) liveClient(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	return p.pool.LiveClient(ctx, key)
}

func (p *pooled) restConfig(ctx context.Context, key types.NamespacedName) (*rest.Config, error) {
	return p.pool.RESTConfig(ctx, key)
}
