package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// settle is long enough for what a phase has set off to end.
const settle = 2 * time.Second

// fleetServers are a fleet's workload clusters, stand-ins or real.
type fleetServers interface {
	// apply acts on the first n clusters.
	apply(action Action, n int) error
	tally() (Tally, error)
}

// fleet is many clusters, and the figures that have been measured on them.
type fleet struct {
	fleetOptions
	*pooled
	// name is for profiles and progress.
	name    string
	home    *rig // the management cluster
	servers fleetServers
	keys    []types.NamespacedName
	// spare is one more cluster, which pays beforehand for what all share.
	spare   types.NamespacedName
	figures figures
}

// phase is a part of a run, and its row is the flag's name for it.
type phase struct {
	row, name string
	run       func(context.Context) error
}

// runSizes measures a fleet of each size, and prints their table also after an error.
func runSizes(ctx context.Context, options fleetOptions, sizes []int) error {
	var results []figures
	defer func() { printTables(fleetTable(results)) }()
	for _, n := range sizes {
		f := &fleet{fleetOptions: options, name: fmt.Sprintf("fleet%d", n), figures: figures{"clusters": float64(n)}}
		if n < slices.Max(sizes) {
			f.rows = slices.DeleteFunc(slices.Clone(f.rows), func(row string) bool { return !slices.Contains(everySizeRows, row) })
		}
		results = append(results, f.figures)
		if err := f.onStandIns(ctx, n, f.measure); err != nil {
			return fmt.Errorf("%d clusters: %w", n, err)
		}
	}
	return nil
}

// onStandIns measures n new stand-ins, under a new management cluster.
func (f *fleet) onStandIns(ctx context.Context, n int, measure func(context.Context) error) (err error) {
	progress(f.name + ": starting the servers")
	if f.home, err = startRig(ctx); err != nil {
		return err
	}
	defer f.home.close()
	servers, credentials, err := startStandIns(ctx, n+1, f.home)
	if err != nil {
		return err
	}
	defer servers.close()
	f.servers = servers

	progress(f.name + ": storing the Secrets")
	keys, err := f.home.store(ctx, credentials)
	if err != nil {
		return err
	}
	f.keys, f.spare = keys[:n], keys[n]
	if err := servers.setRTT(fleetRTT); err != nil {
		return err
	}
	return measure(ctx)
}

// measure gives the pool and Cluster API their turns.
func (f *fleet) measure(ctx context.Context) error {
	phases := slices.DeleteFunc([]phase{
		{"reconnect", "reconnect", f.reconnectAfter("reconnect", Cut)},
		{"restart", "restart", f.reconnectAfter("restart", Restart)},
		{"idle", "idle", func(ctx context.Context) error { return f.rest(ctx, "idle", f.idle) }},
		{"detect", "detect", f.detect},
		{"p99", "calm", f.sampleCalm},
		{"p99", "silent", f.sampleSilent},
	}, func(p phase) bool { return !f.chosen(p.row) })
	if f.chosen("connect") || len(phases) > 0 {
		if err := f.runPool(ctx, etcdpool.Options{}, phases); err != nil {
			return err
		}
	}
	if !f.chosen("capi") {
		return nil
	}
	if err := f.runClusterAPI(ctx); err != nil {
		return fmt.Errorf("with Cluster API: %w", err)
	}
	return nil
}

// runPool connects a new pool to all clusters, and takes it through the phases.
func (f *fleet) runPool(ctx context.Context, options etcdpool.Options, phases []phase) (err error) {
	if f.pooled, err = newPooled(ctx, f.home, options); err != nil {
		return err
	}
	defer func() {
		f.close()
		f.pooled = nil // Its memory must not count in the next turn.
	}()
	if err := f.use(ctx, f.spare); err != nil {
		return err
	}
	f.pool.Forget(f.spare)
	if err := f.weigh(ctx, "pool", func() error { return f.runPhase(ctx, phase{name: "connect", run: f.connect}) }); err != nil {
		return err
	}
	for _, p := range phases {
		if err := f.runPhase(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

func (f *fleet) runPhase(ctx context.Context, p phase) error {
	progress(f.name + ": " + p.name)
	if err := f.profiler.around(f.name+"-"+p.name, func() error { return p.run(ctx) }); err != nil {
		return fmt.Errorf("%s: %w", p.name, err)
	}
	return nil
}

// use does what a reconciler would: it reads the Nodes, and inspects etcd.
func (f *fleet) use(ctx context.Context, key types.NamespacedName) error {
	if err := listNodes(ctx, f, key); err != nil {
		return err
	}
	return f.pass(ctx, key)
}

// tenth is the clusters that some phases silence. They are the servers' first.
func (f *fleet) tenth() []types.NamespacedName { return f.keys[:len(f.keys)/10] }
