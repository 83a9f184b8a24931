package main

import (
	"math"
	"slices"
	"strings"
)

const (
	baselineFactor = 2
	p99RoundTrips  = 2
	// mostIdleCPU is in seconds, for each cluster and minute.
	mostIdleCPU = 0.007
	// fewestProbes is for each connection and minute: one 10 s after the answer to
	// the last, less 1% for jitter.
	fewestProbes = 5.9
	// mostGrowth is how much more a cluster may cost in the full fleet than in the small one.
	mostGrowth = 1.1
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

// fleetSheet has a column for each fleet, smallest first. Its verdicts are on the last.
type fleetSheet struct {
	*table
	fleets []figures
	last   figures
}

// figure takes one from a fleet's, or works it out.
type figure func(figures) float64

func named(name string) figure { return func(f figures) float64 { return f.get(name) } }

func ratio(name, to string) figure { return func(f figures) float64 { return f.get(name) / f.get(to) } }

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

// bounded judges a figure if the last fleet is a full one, and its run was long enough.
func (s fleetSheet) bounded(what string, u unit, get figure, bound float64, longEnough bool) {
	s.line(what, u, get, "≤ "+u(bound), only(s.isFull() && longEnough, atMost(get(s.last), bound)))
}

func (s fleetSheet) isFull() bool { return s.last["clusters"] >= fullFleet }

func fleetTable(fleets []figures) string {
	headings := []string{"Stand-in clusters at " + duration(fleetRTT.Seconds()) + " RTT"}
	for _, f := range fleets {
		headings = append(headings, count(f["clusters"]))
	}
	s := fleetSheet{newTable(append(headings, "Target", "Met")...), fleets, fleets[len(fleets)-1]}
	s.plain("Baseline: seven bare TLS handshakes for each, with no delay", "baseline", duration)
	s.cpu("baseline", "cluster")
	s.connecting("Connecting all, until each has a synced informer and a linearizable pass", "connect")
	s.connecting("The same after every connection is cut", "reconnect")
	s.connecting("The same after the servers have restarted", "restart")
	s.latency("A pass on healthy clusters, with none silent", "calm", true)
	s.latency("The same with a tenth silent", "silent", s.last["silent noticed"] == 1)
	s.idle()
	s.plain("From a silence to `Down`, with no call: median", "detect median", duration)
	s.plain("… the worst", "detect worst", duration)
	s.footprint()
	s.growth()
	return s.String()
}

func (s fleetSheet) cpu(span, per string) {
	s.plain("… the client's CPU for each "+per, span+" cpu", duration)
	s.plain("… the stand-ins'", span+" server cpu", duration)
}

func (s fleetSheet) connecting(what, span string) {
	s.plain(what, span, duration)
	s.bounded("… ÷ the baseline", factor, ratio(span, "baseline"), baselineFactor, true)
	s.bounded("… clusters that went `Down`", count, named(span+" down"), 0, true)
	s.bounded("… clusters with a member that did", count, named(span+" member down"), 0, true)
	s.bounded("… clusters with a connection that was dialled twice", count, named(span+" redialled"), 0, true)
	s.plain("… calls that failed and were repeated", span+" failures", count)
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
	p99, bound := named(span+" p99"), p99RoundTrips*fleetRTT.Seconds()
	full := s.isFull() && s.last[span+" passes"] >= float64(fullWindow/passInterval)
	s.line("… p99", passTime, p99, "≤ "+duration(bound), only(full, provided(broughtAbout, atMost(p99(s.last), bound))))
	s.plain("… passes", span+" passes", count)
	s.plain("… that failed", span+" failures", count)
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
	probes := func(what, kind string, fewest float64) {
		get := requests(kind)
		s.line("… "+what+" (`"+kind+"`)", count, get, "≥ "+count(fewest), only(s.isFull() && idledFully(s.last), atMost(fewest, get(s.last))))
	}
	const apiProbe, memberProbe = "get namespaces", "etcd Range"
	probes("probes of the API server", apiProbe, fewestProbes)
	probes("probes of the members", memberProbe, members*fewestProbes)
	for _, kind := range requestKinds("idle", s.fleets...) {
		if kind != apiProbe && kind != memberProbe {
			s.line("… `"+kind+"`", count, requests(kind), absent, absent)
		}
	}
}

// footprint has a target that holds at any size.
func (s fleetSheet) footprint() {
	s.line("A cluster with a Node informer and 3 members: heap and stacks", size, named("pool bytes"),
		"≤ Cluster API", atMost(s.last.get("pool bytes"), s.last.get("capi bytes")))
	s.plain("… goroutines", "pool goroutines", count) // The fraction is the probes that were under way.
	s.plain("Cluster API's clustercache, with a Node informer and no etcd: heap and stacks", "capi bytes", size)
	s.plain("… goroutines", "capi goroutines", count)
	s.plain("… creating and connecting all", "capi", duration)
	s.plain("… idle CPU for each cluster and minute", "capi idle cpu", duration)
}

// growth compares each fleet with the first.
func (s fleetSheet) growth() {
	if len(s.fleets) < 2 {
		return
	}
	first := s.fleets[0]
	line := func(what, name string, longEnough bool) {
		grown := func(f figures) float64 { return f.get(name) / first.get(name) }
		s.bounded(what, factor, grown, mostGrowth, longEnough && first["clusters"] <= smallFleet)
	}
	line("The cost of a cluster ÷ that among "+count(first["clusters"])+": heap and stacks", "pool bytes", true)
	line("… goroutines", "pool goroutines", true)
	line("… CPU to connect", "connect cpu", true)
	line("… idle CPU", "idle cpu", idledFully(first) && idledFully(s.last))
}
