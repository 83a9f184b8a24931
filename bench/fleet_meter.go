package main

import (
	"context"
	"time"
)

// meter measures a span of a fleet's run, here and on the servers.
type meter struct {
	fleet  *fleet
	name   string
	began  time.Time
	cpu    float64
	before Tally
}

func (f *fleet) startMeter(name string) (*meter, error) {
	before, err := f.servers.tally()
	return &meter{fleet: f, name: name, began: time.Now(), cpu: cpuSeconds(), before: before}, err
}

// requestPrefix begins the names of the figures that count a span's requests.
func requestPrefix(span string) string { return span + " request " }

// stopClock records the time so far.
func (m *meter) stopClock() { m.fleet.figures[m.name] = time.Since(m.began).Seconds() }

// record stores the CPU, requests and sockets so far, each divided by per.
func (m *meter) record(per float64) error {
	f := m.fleet.figures
	f[m.name+" cpu"] = (cpuSeconds() - m.cpu) / per
	after, err := m.fleet.servers.tally()
	if err != nil {
		return err
	}
	f[m.name+" server cpu"] = (after.CPU - m.before.CPU) / per
	for kind, n := range after.Requests {
		if n > m.before.Requests[kind] {
			f[requestPrefix(m.name)+kind] = float64(n-m.before.Requests[kind]) / per
		}
	}
	var total int64
	for i, use := range after.Clusters {
		total += use.Sockets - m.before.Clusters[i].Sockets
	}
	f[m.name+" sockets"] = float64(total) / per
	return nil
}

// weigh records the memory and goroutines that grow adds, for each cluster.
func (f *fleet) weigh(ctx context.Context, name string, grow func() error) error {
	pause(ctx, settle) // The manager's caches fill.
	before := held(ctx)
	if err := grow(); err != nil {
		return err
	}
	cost := held(ctx).per(before, len(f.keys))
	f.figures[name+" bytes"], f.figures[name+" goroutines"] = cost.bytes, cost.goroutines
	return ctx.Err()
}
