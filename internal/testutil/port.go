package testutil

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"time"
)

const (
	loopback = "127.0.0.1"

	// The range lies below those from which kernels pick ephemeral ports, so no
	// outgoing connection takes a port while its server is stopped.
	firstPort, portCount = 12000, 18000

	// patience bounds every wait. It is reached only when something is broken.
	patience = 60 * time.Second
)

// A port is a loopback TCP port that stays ours while nothing listens on it. The
// UDP port of the same number is the lock that rigs in other processes respect.
type port struct {
	number int
	lock   net.PacketConn
}

func reservePort() (*port, error) {
	var err error
	for range 200 {
		p := &port{number: firstPort + rand.IntN(portCount)}
		if p.lock, err = net.ListenPacket("udp4", p.addr()); err != nil {
			continue
		}
		var l net.Listener
		if l, err = net.Listen("tcp4", p.addr()); err == nil {
			_ = l.Close()
			return p, nil
		}
		p.release()
	}
	return nil, fmt.Errorf("reserve a loopback port: %w", err)
}

func (p *port) addr() string { return net.JoinHostPort(loopback, strconv.Itoa(p.number)) }

func (p *port) release() {
	if p != nil {
		_ = p.lock.Close()
	}
}

// listen tries more than once, because a child process holds copies of closed
// listeners between its fork and its exec.
func (p *port) listen() (l net.Listener, err error) {
	err = poll(context.Background(), func(context.Context) error {
		l, err = net.Listen("tcp4", p.addr())
		return err
	})
	return l, err
}

// poll calls try until it succeeds, ctx ends or patience runs out.
func poll(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var last error
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil { // A try that was cut short says little.
			last = err
		}
		if !sleep(ctx, pause) {
			return fmt.Errorf("%w (gave up: %w)", last, context.Cause(ctx))
		}
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
