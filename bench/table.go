package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
)

const (
	kib      = 1024
	absent   = "–"
	met      = "yes"
	notShown = "not shown"
)

// get returns NaN for what was not measured, and so does any ratio with it.
func (f figures) get(name string) float64 {
	if value, ok := f[name]; ok {
		return value
	}
	return math.NaN()
}

// unit formats a figure.
type unit func(float64) string

func (u unit) format(v float64) string {
	if math.IsNaN(v) {
		return absent
	}
	return u(v)
}

// count keeps three significant digits, and all before the point.
func count(v float64) string {
	if math.Abs(v) >= 100 {
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

func size(v float64) string { return count(v/kib) + " KiB" }

func factor(v float64) string {
	if math.IsInf(v, 0) {
		return absent
	}
	return count(v) + "×"
}

func duration(v float64) string {
	switch {
	case math.IsInf(v, 1):
		return "not in " + duration(moveLimit.Seconds())
	case v >= 1:
		return count(v) + " s"
	case v >= 1e-3:
		return count(v*1e3) + " ms"
	case v >= 1e-6:
		return count(v*1e6) + " µs"
	default:
		return count(v*1e9) + " ns"
	}
}

// atMost judges a figure. A bound or figure that was not measured gives no verdict.
func atMost(value, bound float64) string {
	switch {
	case math.IsNaN(value) || math.IsNaN(bound):
		return absent
	case value <= bound:
		return met
	default:
		return "**no**"
	}
}

// provided withholds a "yes" from a run that did not bring about what the target
// is for. A miss stands, since the full conditions are only harder.
func provided(conditionsHeld bool, verdict string) string {
	if verdict == met && !conditionsHeld {
		return notShown
	}
	return verdict
}

// printTables leaves out those that have no more than their two lines of headings.
func printTables(tables ...string) {
	for _, t := range tables {
		if strings.Count(t, "\n") > 2 {
			fmt.Println(t)
		}
	}
}

// table is a Markdown table.
type table struct{ strings.Builder }

func newTable(headings ...string) *table {
	t := &table{}
	t.row(headings...)
	t.WriteString(strings.Repeat("|---", len(headings)) + "|\n")
	return t
}

func (t *table) row(cells ...string) { t.WriteString("| " + strings.Join(cells, " | ") + " |\n") }

func comparisonTable(capi, pool, limit figures) string {
	t := newTable("Work", "Cluster API", "Pool", "Limit", "Cluster API ÷ pool", "Pool ÷ limit", "Target", "Met")
	none := math.NaN()
	for _, line := range []struct {
		work, name string
		unit       unit
		target     string
		bound      float64
	}{
		{"Warm pass, 50 ms RTT", "rtt50", duration, "≤ 1.15× the limit", 1.15 * limit.get("rtt50")},
		{"Warm pass, 100 ms RTT, 1 s set-up", "rtt100", duration, "≤ 1.15× the limit", 1.15 * limit.get("rtt100")},
		{"Warm pass, loopback", "loopback", duration, "10× faster", capi.get("loopback") / 10},
		{"… CPU", "cpu", duration, "12× less", capi.get("cpu") / 12},
		{"… allocation", "allocation", size, "30× less", capi.get("allocation") / 30},
		{"… new connections", "connections", count, "0", 0},
		{"… API requests", "requests", count, "0", 0},
		{"First pass, 50 ms RTT (Cluster API: every pass)", "first", duration, "≤ Cluster API", capi.get("first")},
		{"… in round trips, TCP's included", "first trips", count, "8, to the nearest", 8.5},
		{"From a cut of every connection to a good pass, in round trips", "cut trips", count, "7, to the nearest", 7.5},
		{"One member silent (the worst): first pass", "silent first", duration, "< 2 s", 2},
		{
			"… later passes", "silent later", duration,
			"≤ 2× a healthy pass (" + unit(duration).format(pool.get("silent healthy")) + ")", 2 * pool.get("silent healthy"),
		},
		{"… the slowest later pass", "silent slowest", duration, absent, none},
		{"Getting a warm client", "getter", duration, "≤ Cluster API", capi.get("getter")},
		{"… from 64 goroutines", "getter 64", duration, "≤ Cluster API", capi.get("getter 64")},
		{"An open breaker's refusal", "refusal", duration, "< 5 µs", 5e-6},
		{"A held member: heap and stacks", "member bytes", size, "≤ 100 KiB", 100 * kib},
		{"… goroutines", "member goroutines", count, "5, to the nearest", 5.5},
		{"A cluster with a Node informer and 3 members (Cluster API: no etcd)", "cluster bytes", size, absent, none},
		{"… goroutines", "cluster goroutines", count, absent, none},
		{"Secret update to a good call at the new address", "move", duration, "< 250 ms", 0.25},
	} {
		c, p, l := capi.get(line.name), pool.get(line.name), limit.get(line.name)
		if math.IsNaN(c) && math.IsNaN(p) && math.IsNaN(l) {
			continue
		}
		t.row(line.work, line.unit.format(c), line.unit.format(p), line.unit.format(l),
			unit(factor).format(c/p), unit(factor).format(p/l), line.target, atMost(p, line.bound))
	}
	return t.String()
}

// hardware describes the machine, in more detail on Linux.
func hardware() string {
	text := fmt.Sprintf("%s, %s/%s, %d CPUs", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); m != nil {
		text += " (" + string(m[1]) + ")"
	}
	memory, _ := os.ReadFile("/proc/meminfo")
	var total float64
	if _, err := fmt.Sscanf(string(memory), "MemTotal: %f", &total); err == nil {
		text += fmt.Sprintf(", %.0f GiB", total/kib/kib)
	}
	return text + ". The servers share these CPUs, in other processes."
}
