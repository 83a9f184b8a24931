package main

import (
	"math"
	"slices"
	"strings"
)

const (
	// p99RoundTrips bounds the p99 of a pass in the quick fleet, and mostP99, in seconds, in the full one.
	p99RoundTrips = 2
	mostP99       = 1
	// mostIdleCPU is in seconds, for each cluster and minute.
	mostIdleCPU = 0.008
	// mostMemory is for each cluster.
	mostMemory = 545 * kib
)

// only withholds the verdict of a run that was smaller or shorter than its target's.
func only(full bool, verdict string) string {
	if verdict != absent && !full {
		return notShown
	}
	return verdict
}

// requestKinds returns the kinds of request that any of the fleets made in a span.
func requestKinds(span string, fleets ...figures) (kinds []string) {
	for _, f := range fleets {
		for name := range f {
			if kind, ok := strings.CutPrefix(name, requestPrefix(span)); ok {
				kinds = append(kinds, kind)
			}
		}
	}
	slices.Sort(kinds)
	return slices.Compact(kinds)
}

// fleetSheet has a column for each fleet, smallest first. Its verdicts need the last to be a full one.
type fleetSheet struct {
	*table
	fleets []figures
	last   figures
}

// figure takes one from a fleet's, or works it out.
type figure func(figures) float64

func named(name string) figure { return func(f figures) float64 { return f.get(name) } }

// line is left out if no fleet has the figure.
func (s fleetSheet) line(what string, u unit, get figure, target, verdict string) {
	if !slices.ContainsFunc(s.fleets, func(f figures) bool { return !math.IsNaN(get(f)) }) {
		return
	}
	cells := []string{what}
	for _, f := range s.fleets {
		cells = append(cells, u.format(get(f)))
	}
	s.row(append(cells, target, verdict)...)
}

func (s fleetSheet) plain(what, name string, u unit) { s.line(what, u, named(name), absent, absent) }

// bounded judges the worst figure of any fleet, if the last fleet is a full one, and its run was long enough.
func (s fleetSheet) bounded(what string, u unit, get figure, bound float64, longEnough bool) {
	worst := get(s.last)
	for _, f := range s.fleets {
		if get(f) > worst {
			worst = get(f)
		}
	}
	s.line(what, u, get, "≤ "+u(bound), only(s.isFull() && longEnough, atMost(worst, bound)))
}

func (s fleetSheet) isFull() bool { return s.last["clusters"] >= fullFleet }

func fleetTable(fleets []figures) string {
	headings := []string{"Stand-in clusters at " + duration(fleetRTT.Seconds()) + " RTT"}
	for _, f := range fleets {
		headings = append(headings, count(f["clusters"]))
	}
	s := fleetSheet{newTable(append(headings, "Target", "Met")...), fleets, fleets[len(fleets)-1]}
	s.connecting("Connecting all, until each has a synced informer and a linearizable pass", "connect")
	s.connecting("The same after every connection is cut", "reconnect")
	s.connecting("The same after the servers have restarted", "restart")
	s.latency("A pass on healthy clusters, with none silent", "calm", true)
	s.latency("The same with a tenth silent", "silent", s.last["silent noticed"] == 1)
	s.idle()
	s.plain("From a silence to `Down`, with no call: median", "detect median", duration)
	s.plain("… the worst", "detect worst", duration)
	s.footprint()
	return s.String()
}

func (s fleetSheet) cpu(span, per string) {
	s.plain("… the client's CPU for each "+per, span+" cpu", duration)
	s.plain("… the stand-ins'", span+" server cpu", duration)
}

func (s fleetSheet) connecting(what, span string) {
	s.plain(what, span, duration)
	s.bounded("… clusters that went `Down`", count, named(span+" down"), 0, true)
	s.bounded("… clusters with a member that did", count, named(span+" member down"), 0, true)
	s.plain("… calls that failed and were repeated", span+" failures", count)
	s.bounded("… … other than with a connection error", count, named(span+" wrong"), 0, true)
	s.cpu(span, "cluster")
}

// passTime formats the time of a pass, which is infinite if it failed.
func passTime(seconds float64) string {
	if math.IsInf(seconds, 1) {
		return "failed"
	}
	return duration(seconds)
}

func (s fleetSheet) latency(what, span string, broughtAbout bool) {
	s.plain(what+": median", span+" p50", passTime)
	p99, failures := named(span+" p99"), named(span+" failures")
	sampledFully := func(f figures) bool { return f[span+" passes"] >= float64(fullWindow/passInterval) }
	// The last fleet is judged as a full one, and the first as a quick one.
	full, first := s.isFull() && sampledFully(s.last), s.fleets[0]
	s.line("… p99", passTime, p99, "≤ "+duration(mostP99), only(full, provided(broughtAbout, atMost(p99(s.last), mostP99))))
	if first["clusters"] == quickFleet {
		s.line("… … in round trips", count, func(f figures) float64 { return p99(f) / fleetRTT.Seconds() }, "≤ "+count(p99RoundTrips)+" among "+count(quickFleet),
			only(sampledFully(first), provided(span == "calm" || first["silent noticed"] == 1, atMost(p99(first), p99RoundTrips*fleetRTT.Seconds()))))
	}
	s.plain("… passes", span+" passes", count)
	s.line("… that failed", count, failures, "0", only(full, provided(broughtAbout, atMost(failures(s.last), 0))))
}

func idledFully(f figures) bool { return f["idle"] >= fullIdle.Seconds() }

func (s fleetSheet) idle() {
	s.bounded("An idle cluster, each minute: CPU", duration, named("idle cpu"), mostIdleCPU, idledFully(s.last))
	s.plain("… measured over", "idle", duration)
	s.plain("… the stand-ins' CPU", "idle server cpu", duration)
	s.plain("… new sockets, for trials", "idle sockets", count)

	// A kind of request that a measured fleet never made has no figure, and counts as 0.
	requests := func(kind string) figure {
		return func(f figures) float64 {
			if _, measured := f["idle cpu"]; !measured {
				return math.NaN()
			}
			return f[requestPrefix("idle")+kind]
		}
	}
	for _, kind := range requestKinds("idle", s.fleets...) {
		s.line("… `"+kind+"`", count, requests(kind), absent, absent)
	}
}

func (s fleetSheet) footprint() {
	s.bounded("A cluster with a Node informer and 3 members: heap and stacks", size, named("pool bytes"), mostMemory, true)
	s.plain("… goroutines", "pool goroutines", count) // The fraction is the probes that were under way.
	s.plain("Cluster API's clustercache, with a Node informer and no etcd: heap and stacks", "capi bytes", size)
	s.plain("… goroutines", "capi goroutines", count)
	s.plain("… creating and connecting all", "capi", duration)
	s.plain("… idle CPU for each cluster and minute", "capi idle cpu", duration)
}
