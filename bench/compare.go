package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// figures are one subject's results by name, in seconds, bytes or counts.
type figures map[string]float64

// trial is one subject on one cluster that has had a pass, at an endpoint of its own.
type trial struct {
	subject
	rig      *rig
	endpoint Endpoint
	key      types.NamespacedName
	scale    float64
	profiler profiler
	figures  figures
	added    []types.NamespacedName
}

// rows are the measurements. Each leaves out the subjects that it does not suit.
var rows = []struct {
	name    string
	measure func(*trial, context.Context) error
}{
	{"cluster", (*trial).clusterFootprint}, // first, since what other rows leave is freed bit by bit
	{"loopback", (*trial).loopback},
	{"rtt50", (*trial).rtt50},
	{"rtt100", (*trial).rtt100},
	{"first", (*trial).first},
	{"trips", (*trial).trips},
	{"silent", (*trial).silent},
	{"getter", (*trial).getter},
	{"member", (*trial).memberFootprint},
	{"move", (*trial).move},
	{"overload", (*trial).overload},
}

var subjectNames = []string{"capi", "pool", "limit"}

// choice defines a flag that picks from names, and picks all by default.
func choice(flags *flag.FlagSet, name string, names []string) *[]string {
	chosen := names
	flags.Func(name, "run only these, of "+strings.Join(names, ","), func(value string) error {
		chosen = strings.Split(value, ",")
		for _, c := range chosen {
			if !slices.Contains(names, c) {
				return fmt.Errorf("%q is none of %s", c, strings.Join(names, ","))
			}
		}
		return nil
	})
	return &chosen
}

func compare(ctx context.Context, args []string) error {
	var base trial
	var rowNames []string
	for _, row := range rows {
		rowNames = append(rowNames, row.name)
	}
	flags := flag.NewFlagSet("compare", flag.ExitOnError)
	chosenRows, chosenSubjects := choice(flags, "rows", rowNames), choice(flags, "subjects", subjectNames)
	flags.Float64Var(&base.scale, "scale", 1, "multiply the numbers of samples by this")
	base.profiler.register(flags)
	err := flags.Parse(args)
	if err != nil {
		return err
	}

	progress("starting the servers")
	if base.rig, err = startRig(ctx); err != nil {
		return err
	}
	defer base.rig.close()
	results := map[string]figures{}
	for _, name := range *chosenSubjects {
		if results[name], err = base.runSubject(ctx, name, *chosenRows); err != nil {
			err = fmt.Errorf("%s: %w", name, err)
			break
		}
	}
	printTables(comparisonTable(results["capi"], results["pool"], results["limit"]), overloadTable(results["pool"]))
	fmt.Println(hardware())
	return err
}

func (t *trial) runSubject(ctx context.Context, name string, chosen []string) (_ figures, err error) {
	base := trial{rig: t.rig, scale: t.scale, figures: figures{}}
	switch name {
	case "capi":
		base.subject, err = newClusterAPI(ctx, t.rig)
	case "pool":
		base.subject, err = newPooled(ctx, t.rig, etcdpool.Options{})
		base.profiler = t.profiler
	default:
		base.subject, err = newLimit(t.rig)
	}
	if err != nil {
		return nil, err
	}
	defer base.close()
	for _, row := range rows {
		if !slices.Contains(chosen, row.name) {
			continue
		}
		progress(name + ": " + row.name)
		fresh := base
		if err := fresh.run(ctx, row.measure); err != nil {
			return base.figures, fmt.Errorf("%s: %w", row.name, err)
		}
	}
	return base.figures, nil
}

// run releases the trial's clusters afterwards, so that they cost the next nothing.
func (t *trial) run(ctx context.Context, measure func(*trial, context.Context) error) (err error) {
	if t.endpoint, err = t.rig.newEndpoint(); err != nil {
		return err
	}
	keys, err := t.newKeys(ctx, 1)
	if err != nil {
		return err
	}
	t.key = keys[0]
	if err := t.hold(ctx, t.key); err != nil {
		return err
	}
	if err := t.pass(ctx, t.key); err != nil {
		return err
	}
	if err := measure(t, ctx); err != nil {
		return err
	}
	for _, key := range t.added {
		err = errors.Join(err, t.remove(ctx, key))
	}
	// Cluster API's disconnect leaves its sockets open.
	return errors.Join(err, t.rig.set(Fault{Index: t.endpoint.Index, Cut: true}))
}

func (t *trial) newKeys(ctx context.Context, n int) ([]types.NamespacedName, error) {
	return t.rig.newKeys(ctx, n, t.rig, t.endpoint)
}

// hold adds a cluster until the trial ends.
func (t *trial) hold(ctx context.Context, key types.NamespacedName) error {
	t.added = append(t.added, key)
	return t.add(ctx, key)
}

// samples scales n.
func (t *trial) samples(n int) int { return max(int(float64(n)*t.scale), 1) }
