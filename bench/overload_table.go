package main

import (
	"fmt"
	"math"
)

func percent(v float64) string { return count(100*v) + "%" }

// overloadTable has rows for each kind of crowd that was measured.
func overloadTable(pool figures) string {
	t := newTable(fmt.Sprintf("At %d× the rate limit, 50 ms RTT", overloadFactor), "Under load", "No load", "Target", "Met")
	seconds := unit(duration).format
	for _, kind := range overloads {
		get := func(name string) float64 { return pool.get(kind.name + " " + name) }
		if math.IsNaN(get("offered")) {
			continue
		}
		// A machine that could not keep up the load has shown nothing.
		loaded := get("offered") >= 0.95*overloadFactor
		t.row("With "+kind.callers+": calls served, as a share of the limit", unit(percent).format(get("served")), absent,
			"≥ 90%", provided(loaded, atMost(0.9, get("served"))))
		t.row("… calls made ÷ the limit", factor(get("offered")), absent, absent, absent)
		t.row("… calls shed, and calls that timed out", unit(count).format(get("shed"))+" and "+unit(count).format(get("late")), absent, absent, absent)
		t.row("… an etcd read: median", seconds(get("etcd")), seconds(get("calm etcd")),
			"≤ "+factor(latencyNoise)+" no load", provided(loaded, atMost(get("etcd"), latencyNoise*get("calm etcd"))))
		t.row("… … p99", seconds(get("etcd p99")), seconds(get("calm etcd p99")), absent, absent)
		t.row("… the first API call once the callers have left", seconds(get("after")), seconds(get("calm api")),
			"≤ "+factor(latencyNoise)+" no load + "+seconds(get("token")),
			provided(loaded, atMost(get("after"), latencyNoise*get("calm api")+get("token"))))
	}
	return t.String()
}
