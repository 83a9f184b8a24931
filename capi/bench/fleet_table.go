package main

import (
	"maps"
	"slices"
)

// growthNoise is how much more a cluster may cost in the largest fleet than in
// the smallest, and still count as the same.
const growthNoise = 1.1

// saturatedP99 is a p99, in seconds, at which passes on loopback mostly wait for
// a CPU. A ratio to it says nothing about the pool.
const saturatedP99 = 0.05

// fleetTable has a column for each fleet.
func fleetTable(fleets []*fleet) string {
	headings := []string{"Clusters"}
	kinds := figures{}
	for _, f := range fleets {
		headings = append(headings, count(f.figures["clusters"]))
		maps.Copy(kinds, f.idleRequests)
	}
	t := newTable(append(headings, "Target", "Met")...)
	row := func(what string, u unit, get func(*fleet) float64, target, verdict string) {
		cells := []string{what}
		for _, f := range fleets {
			cells = append(cells, u.format(get(f)))
		}
		t.row(append(cells, target, verdict)...)
	}
	named := func(name string) func(*fleet) float64 {
		return func(f *fleet) float64 { return f.figures.get(name) }
	}
	plain := func(what, name string, u unit) { row(what, u, named(name), absent, absent) }
	flat := func(what, name string, u unit) {
		verdict := absent
		if last := len(fleets) - 1; last > 0 {
			verdict = atMost(fleets[last].figures.get(name), growthNoise*fleets[0].figures.get(name))
		}
		row(what, u, named(name), "does not grow (≤ "+factor(growthNoise)+")", verdict)
	}
	dials := func(phase string) {
		plain("… dials", phase+" dials", count)
		plain("… most under way at once", phase+" peak", count)
		plain("… most begun in 100 ms", phase+" burst", count)
	}
	latency := func(what, name string) {
		plain(what+": median", name+" p50", duration)
		plain("… p99", name+" p99", duration)
	}
	slowdown := func(name string) {
		ratio := func(f *fleet) float64 { return f.figures.get(name+" p99") / f.figures.get("calm p99") }
		var worst, calm float64
		for _, f := range fleets {
			worst, calm = max(worst, ratio(f)), max(calm, f.figures.get("calm p99"))
		}
		row("… p99 ÷ that with none silent", factor, ratio, "≤ 2×", provided(calm < saturatedP99, atMost(worst, 2)))
	}

	plain("Connecting all at once, to a healthy pass on each", "connect", duration)
	plain("… attempts that failed and were repeated", "connect failures", count)
	dials("connect")
	flat("Per cluster: heap and stacks", "bytes", size)
	flat("… goroutines", "goroutines", count)
	flat("… sockets", "sockets", count)
	flat("… idle CPU per minute", "idle cpu", duration)
	plain("… idle API requests per minute", "idle requests", count)
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		row("… … `"+kind+"`", count, func(f *fleet) float64 { return f.idleRequests[kind] }, absent, absent)
	}
	latency("Inspect of healthy clusters, none silent", "calm")
	plain("… connecting one more", "calm newcomer", duration)
	latency("While a tenth go silent", "frozen")
	slowdown("frozen")
	latency("While the silent tenth is dialled afresh", "dialled")
	slowdown("dialled")
	plain("… connecting one more, which is healthy", "dialled newcomer", duration)
	dials("dialled")
	plain("Every connection cut: until all sockets are back, with no call", "reconnect sockets", duration)
	plain("… until a healthy pass on each", "reconnect", duration)
	plain("… attempts that failed and were repeated", "reconnect failures", count)
	dials("reconnect")
	return t.String()
}
