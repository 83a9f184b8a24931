package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The targets hold at these sizes and over these windows.
const (
	fleetRTT        = 50 * time.Millisecond
	quickFleet      = 1000
	fullFleet       = 3500
	fullIdle        = 10 * time.Minute
	fullWindow      = 5 * time.Minute
	calibrationSize = 100
	// calibrationWindow is how long the calibration's fleets idle, and are inspected.
	calibrationWindow = time.Minute
)

var (
	// fleetRows are measured on the largest fleet, in this order.
	fleetRows = []string{"connect", "reconnect", "restart", "idle", "detect", "p99", "capi"}
	// everySizeRows are measured on the smaller ones too.
	everySizeRows = []string{"connect", "p99"}
)

const calibrationRow = "calibrate"

// fleetOptions are set by flags.
type fleetOptions struct {
	rows         []string
	idle, window time.Duration
	profiler     profiler
}

func (o fleetOptions) chosen(row string) bool { return slices.Contains(o.rows, row) }

// fleets is the command.
func fleets(ctx context.Context, args []string) error {
	var options fleetOptions
	sizes := []int{quickFleet, fullFleet}
	flags := flag.NewFlagSet("fleet", flag.ExitOnError)
	flags.Func("keys", "the fleets' `sizes` (default 1000,3500, which the targets are for)", func(value string) (err error) {
		sizes, err = parseSizes(value)
		return err
	})
	flags.DurationVar(&options.idle, "idle", fullIdle, "how long to watch the idle fleet; less gives no verdict")
	flags.DurationVar(&options.window, "window", fullWindow, "how long to sample each p99; less gives no verdict")
	calibrated := flags.Int("calibrate-keys", calibrationSize, "how many clusters the row calibrate has; fewer give no verdict")
	rowNames := append(slices.Clone(fleetRows), calibrationRow)
	for _, kind := range outageKinds {
		rowNames = append(rowNames, kind.name)
	}
	chosenRows := choice(flags, "rows", rowNames)
	var silence outageOptions
	flags.IntVar(&silence.clusters, "silent", 2500, "how many clusters are silent in the rows cut, tcp and tls")
	// The re-reads of 2,500 silent clusters queue behind their dials, and begin after about 40 s.
	flags.DurationVar(&silence.lasts, "cut-for", 60*time.Second, "how long the row cut goes on cutting the healthy clusters' connections")
	flags.BoolVar(&silence.awaited, "awaited", false, "in the rows tcp and tls, have a caller wait for each silent cluster")
	options.profiler.register(flags)
	if err := flags.Parse(args); err != nil {
		return err
	}
	if silence.clusters < 1 || *calibrated < 1 || options.idle <= 0 || options.window <= 0 {
		return errors.New("-silent, -calibrate-keys, -idle and -window must be positive")
	}
	options.rows, silence.profiler = *chosenRows, options.profiler

	defer fmt.Println(hardware())
	// The smallest fleets come first: what a large one leaves in the heap would distort their costs.
	if options.chosen(calibrationRow) {
		if err := calibrate(ctx, options, *calibrated); err != nil {
			return fmt.Errorf("the calibration: %w", err)
		}
	}
	if slices.ContainsFunc(fleetRows, options.chosen) {
		if err := runSizes(ctx, options, sizes); err != nil {
			return err
		}
	}
	outages, err := runOutages(ctx, silence, options.chosen)
	if len(outages) > 0 {
		printTables(outageTable(outages))
	}
	return err
}

// parseSizes returns them smallest first.
func parseSizes(list string) (sizes []int, _ error) {
	for field := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(field)
		if err != nil || n < 10 {
			return nil, fmt.Errorf("%q is not a number of at least 10", field)
		}
		sizes = append(sizes, n)
	}
	slices.Sort(sizes)
	return sizes, nil
}
