package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

const (
	// socketsPerCluster is the API connection and the tunnels.
	socketsPerCluster = 1 + members
	// serverFilesPerCluster is what those cost a process of Servers, which holds
	// both ends of most hops. It is measured, and rounded up.
	serverFilesPerCluster = 34
)

// shard is a process of Servers with two endpoints, one of which will go silent.
type shard struct {
	*rig
	steady, flaky Endpoint
}

// fleet is one pool with many clusters, spread over the shards. The first shard
// is also the management cluster.
type fleet struct {
	*pooled
	shards       []shard
	idle, window time.Duration
	profiler     profiler

	all, healthy, silent []types.NamespacedName
	newcomer             types.NamespacedName // not in all
	dials                *dials
	figures              figures
	idleRequests         figures // per cluster and minute, by kind
}

func fleets(ctx context.Context, args []string) error {
	var base fleet
	sizes := []int{100, 1000}
	flags := flag.NewFlagSet("fleet", flag.ExitOnError)
	flags.Func("keys", "the fleets' sizes, smallest first (default 100,1000)", func(value string) error {
		sizes = nil
		for field := range strings.SplitSeq(value, ",") {
			n, err := strconv.Atoi(field)
			if err != nil || n < 10 {
				return fmt.Errorf("%q is not a number of at least 10", field)
			}
			sizes = append(sizes, n)
		}
		return nil
	})
	flags.DurationVar(&base.idle, "idle", 30*time.Second, "how long to watch the idle fleet; over 5m takes in the periodic refresh")
	flags.DurationVar(&base.window, "window", 15*time.Second, "how long to sample each p99, at 100 passes a second")
	perRig := flags.Int("per-rig", 0, "the most clusters for one process of servers (default: what the limit on open files allows)")
	rowNames := []string{"sizes"}
	for _, kind := range outageKinds {
		rowNames = append(rowNames, kind.name)
	}
	chosenRows := choice(flags, "rows", rowNames)
	var silence outageOptions
	flags.IntVar(&silence.clusters, "silent", 2500, "how many clusters are silent in the rows cut, tcp and tls")
	// The re-reads of 2,500 silent clusters queue behind their dials, and begin after about 40 s.
	flags.DurationVar(&silence.lasts, "cut-for", 60*time.Second, "how long the row cut goes on cutting the healthy clusters' connections")
	flags.BoolVar(&silence.awaited, "awaited", false, "in the rows tcp and tls, have a caller wait for each silent cluster")
	base.profiler.register(flags)
	if err := flags.Parse(args); err != nil {
		return err
	}
	if silence.clusters < 1 {
		return fmt.Errorf("-silent is %d, and must be at least 1", silence.clusters)
	}
	chosen := func(name string) bool { return slices.Contains(*chosenRows, name) }
	defer fmt.Println(hardware())
	if chosen("sizes") {
		if err := runSizes(ctx, base, sizes, *perRig); err != nil {
			return err
		}
	}
	silence.profiler = base.profiler
	outages, err := runOutages(ctx, silence, chosen)
	if len(outages) > 0 {
		printTables(outageTable(outages))
	}
	return err
}

// runSizes measures a fleet of each size, and prints their table.
func runSizes(ctx context.Context, base fleet, sizes []int, perRig int) error {
	shards, err := shardsFor(slices.Max(sizes), perRig)
	if err != nil {
		return err
	}

	progress(fmt.Sprintf("starting %d set(s) of servers", shards))
	for range shards {
		r, err := startRig(ctx)
		if err != nil {
			return err
		}
		defer r.close()
		base.shards = append(base.shards, shard{rig: r})
	}
	var results []*fleet
	for _, n := range sizes {
		f := base
		f.dials, f.figures, f.idleRequests = &dials{}, figures{"clusters": float64(n)}, figures{}
		results = append(results, &f)
		if err = f.run(ctx, n); err != nil {
			err = fmt.Errorf("%d clusters: %w", n, err)
			break
		}
	}
	fmt.Printf("%s\nSets of servers: %d.\n\n", fleetTable(results), shards)
	return err
}

// usableFiles leaves each process a third of its files for reconnects. Go has
// already raised the soft limit to the hard one.
func usableFiles() (int, error) {
	var files syscall.Rlimit
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files)
	return int(min(files.Cur, 1<<20)) * 2 / 3, err
}

func shardsFor(clusters, perRig int) (int, error) {
	usable, err := usableFiles()
	if err != nil {
		return 0, err
	}
	if need := max(clusters*socketsPerCluster, clusters*serverFilesPerCluster/8); need > usable {
		return 0, fmt.Errorf("%d clusters need a limit of %d open files: raise it with ulimit -n, or lower -keys", clusters, need*3/2+2)
	}
	if perRig <= 0 {
		perRig = usable / serverFilesPerCluster
	}
	return (clusters + perRig - 1) / perRig, nil
}

func (f *fleet) run(ctx context.Context, n int) (err error) {
	progress(fmt.Sprintf("%d: storing the Secrets", n))
	if err := f.populate(ctx, n); err != nil {
		return err
	}
	// The options are the defaults: Dial only counts.
	if f.pooled, err = newPooled(ctx, f.shards[0].rig, etcdpool.Options{Profile: etcdpool.Profile{Dial: f.dials.dial}}); err != nil {
		return err
	}
	defer func() {
		f.close()
		f.pooled = nil // The results outlive the pool.
	}()
	// One cluster pays beforehand for what all share.
	if err := f.use(ctx, f.newcomer); err != nil {
		return err
	}
	f.pool.Forget(f.newcomer)
	for _, phase := range []struct {
		name string
		run  func(context.Context) error
	}{{"connect", f.connect}, {"idle", f.rest}, {"silence", f.silence}, {"reconnect", f.reconnect}} {
		progress(fmt.Sprintf("%d: %s", n, phase.name))
		if err := f.profiler.around(fmt.Sprintf("fleet%d-%s", n, phase.name), func() error { return phase.run(ctx) }); err != nil {
			return fmt.Errorf("%s: %w", phase.name, err)
		}
	}
	return nil
}

func (f *fleet) populate(ctx context.Context, n int) error {
	home := f.shards[0].rig
	share := func(total, i int) int { return (total + i) / len(f.shards) }
	for i := range f.shards {
		s := &f.shards[i]
		var err1, err2 error
		s.steady, err1 = s.newEndpoint()
		s.flaky, err2 = s.newEndpoint()
		healthy, err3 := home.newKeys(ctx, share(n-n/10, i), s.rig, s.steady)
		silent, err4 := home.newKeys(ctx, share(n/10, i), s.rig, s.flaky)
		if err := errors.Join(err1, err2, err3, err4); err != nil {
			return err
		}
		f.healthy, f.silent = append(f.healthy, healthy...), append(f.silent, silent...)
	}
	f.all = slices.Concat(f.healthy, f.silent)
	spare, err := home.newKeys(ctx, 1, home, f.shards[0].steady)
	f.newcomer = spare[0]
	return err
}

// use does what a reconciler would: it reads the Nodes, and inspects etcd.
func (f *fleet) use(ctx context.Context, key types.NamespacedName) error {
	if err := listNodes(ctx, f, key); err != nil {
		return err
	}
	return f.pass(ctx, key)
}

// setAll applies a fault to the flaky endpoints and, if asked, the steady ones.
func (f *fleet) setAll(fault Fault, steady bool) (err error) {
	for _, s := range f.shards {
		fault.Index = s.flaky.Index
		err = errors.Join(err, s.set(fault))
		if steady {
			fault.Index = s.steady.Index
			err = errors.Join(err, s.set(fault))
		}
	}
	return err
}

func (f *fleet) sockets() (total Sockets, _ error) {
	for _, s := range f.shards {
		sockets, err := s.sockets()
		if err != nil {
			return total, err
		}
		total.Accepted += sockets.Accepted
		total.Open += sockets.Open
	}
	return total, nil
}

func (f *fleet) requests() (map[string]int, error) {
	total := map[string]int{}
	for _, s := range f.shards {
		byKind, err := s.requests()
		if err != nil {
			return nil, err
		}
		for kind, n := range byKind {
			total[kind] += n
		}
	}
	return total, nil
}
