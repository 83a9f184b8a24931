package main

import "strconv"

// healthyLimit is the longest that silent clusters may keep a healthy one waiting, in seconds.
const healthyLimit = 2

// setFlag stores a yes or no among the figures.
func (f figures) setFlag(name string, set bool) {
	f[name] = 0
	if set {
		f[name] = 1
	}
}

// outageTable has a column for each outage, and so its verdicts have a row.
func outageTable(outages []*outage) string {
	headings := []string{strconv.Itoa(outages[0].clusters) + " silent clusters"}
	if outages[0].awaited {
		headings[0] += ", awaited on their first dial"
	}
	for _, o := range outages {
		headings = append(headings, o.heading)
	}
	t := newTable(headings...)
	row := func(what string, cell func(figures) string) {
		cells := []string{what}
		for _, o := range outages {
			cells = append(cells, cell(o.figures))
		}
		t.row(cells...)
	}
	plain := func(what, name string, u unit) {
		row(what, func(f figures) string { return u.format(f.get(name)) })
	}
	judged := func(what, name string) {
		plain(what+": the worst", name+" worst", duration)
		row("… met (< "+duration(healthyLimit)+")", func(f figures) string {
			return provided(f["covered"] == 1, atMost(f.get(name+" worst"), healthyLimit))
		})
		plain("… median", name+" median", duration)
	}

	judged("A healthy cluster, from a cut or from nothing, to a good API call", "api")
	judged("The same to a good etcd call, through a tunnel", "etcd")
	plain("Cuts, or newcomers", "samples", count)
	plain("… that came while first dials were queued", "contended", count)
	plain("… over", "lasted", duration)
	plain("Silent clusters that were dialled in that time", "dialled", count)
	plain("… more than once", "retried", count)
	plain("… whose Secret was read", "read", count)
	plain("Dials", "dials", count)
	plain("… most under way at once, with those that have ceased to count", "dials peak", count)
	plain("… most begun in 100 ms", "dials burst", count)
	plain("Secret reads", "reads", count)
	plain("… most under way at once", "reads peak", count)
	plain("… a second, on average", "reads rate", count)
	plain("… most begun in a second", "reads burst", count)
	return t.String()
}
