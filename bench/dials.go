package main

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// dials watches the sockets that a pool opens. A dial counts as under way until
// the server has answered its TLS greeting and, for a tunnel, the upgrade too.
// The pool's slot covers more: the first call, and etcd's own handshake.
type dials struct {
	mu           sync.Mutex
	active, peak int
	starts       []time.Time
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

func (d *dials) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return d.watch(new(net.Dialer).DialContext)(ctx, network, address)
}

// watch counts the dials of another dialer.
func (d *dials) watch(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		d.mu.Lock()
		d.active++
		d.peak, d.starts = max(d.peak, d.active), append(d.starts, time.Now())
		d.mu.Unlock()

		c := &dialled{dials: d}
		context.AfterFunc(ctx, c.step)
		var err error
		if c.Conn, err = dial(ctx, network, address); err != nil {
			c.answer()
			return nil, err
		}
		return c, nil
	}
}

// take returns, since it was last called: how many dials began, the most under
// way at once, and the most that began within any 100 ms.
func (d *dials) take() (total, peak, burst float64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	total, peak, burst = float64(len(d.starts)), float64(d.peak), mostWithin(d.starts, 100*time.Millisecond)
	d.starts, d.peak = nil, d.active
	return total, peak, burst
}

// dialled is under way until two steps: its context's end, and its first answer.
type dialled struct {
	net.Conn
	dials    *dials
	steps    atomic.Int32
	answered atomic.Bool
}

func (c *dialled) step() {
	if c.steps.Add(1) == 2 {
		c.dials.mu.Lock()
		defer c.dials.mu.Unlock()
		c.dials.active--
	}
}

func (c *dialled) answer() {
	if !c.answered.Swap(true) {
		c.step()
	}
}

func (c *dialled) Read(p []byte) (int, error) {
	defer c.answer()
	return c.Conn.Read(p)
}

func (c *dialled) Close() error {
	c.answer()
	return c.Conn.Close()
}
