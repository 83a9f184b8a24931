package main

import "math"

const (
	// costTolerance is how far the pool's CPU and memory on stand-ins may be from
	// those on real servers.
	costTolerance = 0.2
	// Requests match if they are within requestTolerance of those on real
	// servers, or within fewRequests of them. Probes have jitter, so counts vary.
	requestTolerance = 0.05
	fewRequests      = 0.05
)

// calibrationTable compares the pool's figures on stand-ins with those on real servers.
func calibrationTable(light, heavy figures) string {
	t := newTable("Calibration at "+count(light["clusters"])+" clusters", "Stand-ins", "Real servers", "Ratio", "Target", "Met")
	isFull := func(f figures) bool {
		return f["clusters"] >= calibrationSize && f["idle"] >= calibrationWindow.Seconds() && f["calm passes"] >= float64(calibrationWindow/passInterval)
	}
	row := func(what string, u unit, l, h float64, target string, tolerance float64) {
		t.row(what, u.format(l), u.format(h), unit(factor).format(l/h), target, only(isFull(light) && isFull(heavy), atMost(math.Abs(l-h), tolerance)))
	}
	cost := func(what, name string, u unit) {
		row(what, u, light.get(name), heavy.get(name), "within 20%", costTolerance*heavy.get(name))
	}
	span := func(what, name string) {
		cost(what+": CPU", name+" cpu", duration)
		for _, kind := range requestKinds(name, light, heavy) {
			l, h := light[requestPrefix(name)+kind], heavy[requestPrefix(name)+kind]
			row("… `"+kind+"`", count, l, h, "within 5%, or 0.05", max(requestTolerance*h, fewRequests))
		}
	}
	cost("A cluster: heap and stacks", "pool bytes", size)
	cost("… goroutines", "pool goroutines", count)
	span("Connecting a cluster", "connect")
	span("Reconnecting it after a cut", "reconnect")
	span("An idle cluster, each minute", "idle")
	span("A pass, with the probes beside it", "calm")
	return t.String()
}
