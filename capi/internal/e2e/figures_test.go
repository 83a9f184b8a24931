//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/wait"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
)

// cost is what the programs have spent since they started.
type cost struct {
	at                          time.Time
	tunnels, reconciles, errors int
	seconds                     float64 // in reconciles
	unavailable                 time.Duration
}

// timeUnavailability adds up, until the life ends, how long KubeadmControlPlane does not call itself Available. Call it
// once the cluster works. The figure cuts both ways: a program that never learns of an outage scores 0.
func (l *life) timeUnavailability() {
	const interval = 250 * time.Millisecond
	go wait.NonSlidingUntilWithContext(l.ctx, func(ctx context.Context) {
		kcp := &controlplanev1.KubeadmControlPlane{}
		if l.management.Get(ctx, key, kcp) == nil && kcp.DeletionTimestamp.IsZero() &&
			!meta.IsStatusConditionTrue(kcp.Status.Conditions, controlplanev1.KubeadmControlPlaneAvailableCondition) {
			l.unavailable.Add(int64(interval))
		}
	}, interval)
}

func (l *life) cost(t *testing.T) cost {
	c := cost{at: time.Now(), tunnels: tunnelsOpened(), unavailable: time.Duration(l.unavailable.Load())}
	for _, p := range l.management.programs {
		metrics := p.scrape(t)
		// The stock cache dials and probes in a controller, and the pool does not. Counting it would flatter the pool.
		for _, series := range metrics["controller_runtime_reconcile_time_seconds"].GetMetric() {
			if !hasLabel(series, "controller", "clustercache") {
				c.reconciles += int(series.GetHistogram().GetSampleCount())
				c.seconds += series.GetHistogram().GetSampleSum()
			}
		}
		for _, series := range metrics["controller_runtime_reconcile_errors_total"].GetMetric() {
			if !hasLabel(series, "controller", "clustercache") {
				c.errors += int(series.GetCounter().GetValue())
			}
		}
	}
	return c
}

// figures are the table that the test prints, with a row for each stage that it has finished.
type figures struct{ rows, notes []string }

func (f *figures) add(stage string, from, to cost, longestPause time.Duration) {
	pause := "-" // No writer ran.
	if longestPause > 0 {
		pause = fmt.Sprintf("%.1f", longestPause.Seconds())
	}
	f.rows = append(f.rows, fmt.Sprintf("%s\t%.0f\t%d\t%d\t%d\t%.1f\t%.1f\t%s", stage, to.at.Sub(from.at).Seconds(),
		to.tunnels-from.tunnels, to.reconciles-from.reconciles, to.errors-from.errors, to.seconds-from.seconds,
		(to.unavailable-from.unavailable).Seconds(), pause))
}

func (f *figures) note(format string, args ...any) {
	f.notes = append(f.notes, fmt.Sprintf(format, args...))
}

func (f *figures) String() string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "stage\tseconds\ttunnels\treconciles\terrors\tseconds in reconciles\tnot Available\twriter's longest pause")
	fmt.Fprintln(table, strings.Join(f.rows, "\n"))
	_ = table.Flush() // A strings.Builder does not fail.
	return out.String() + strings.Join(f.notes, "\n")
}
