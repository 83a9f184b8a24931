package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"strings"
	"sync"

	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// calibrate takes a pool through the same phases on stand-ins and on real
// servers, and prints the table that compares them.
func calibrate(ctx context.Context, options fleetOptions, n int) error {
	options.rows, options.idle, options.window = nil, min(options.idle, calibrationWindow), min(options.window, calibrationWindow)
	newFleet := func(name string) *fleet {
		return &fleet{fleetOptions: options, name: "calibrate-" + name, figures: figures{"clusters": float64(n)}}
	}
	light, heavy := newFleet("stand-ins"), newFleet("real")
	if err := light.onStandIns(ctx, n, light.measureForCalibration); err != nil {
		return fmt.Errorf("on stand-ins: %w", err)
	}
	if err := heavy.onRealServers(ctx, n, heavy.measureForCalibration); err != nil {
		return fmt.Errorf("on real servers: %w", err)
	}
	printTables(calibrationTable(light.figures, heavy.figures))
	return nil
}

func (f *fleet) measureForCalibration(ctx context.Context) error {
	calls := &etcdCalls{fleetServers: f.servers, counts: map[string]int{}}
	f.servers = calls
	return f.runPool(ctx, etcdpool.Options{EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(calls.count)}}, []phase{
		{name: "reconnect", run: f.reconnectAfter("reconnect", Cut)},
		{name: "idle", run: func(ctx context.Context) error { return f.rest(ctx, "idle", f.idle) }},
		{name: "calm", run: f.sampleCalm},
	})
}

// onRealServers measures n clusters that all lead to one new rig.
func (f *fleet) onRealServers(ctx context.Context, n int, measure func(context.Context) error) (err error) {
	progress(f.name + ": starting the servers")
	if f.home, err = startRig(ctx, likeStandIns); err != nil {
		return err
	}
	defer f.home.close()
	endpoint, err := f.home.newEndpoint()
	if err != nil {
		return err
	}
	servers := realServers{f.home, Fault{Index: endpoint.Index, RTT: fleetRTT}}
	keys, err := f.home.newKeys(ctx, n+1, f.home, endpoint)
	if err := errors.Join(err, f.home.set(servers.link)); err != nil {
		return err
	}
	f.servers, f.keys, f.spare = servers, keys[:n], keys[n]
	return measure(ctx)
}

// realServers are a rig behind one relay.
type realServers struct {
	rig  *rig
	link Fault
}

// apply can only cut, and cuts all clusters.
func (s realServers) apply(action Action, _ int) error {
	if action != Cut {
		return errors.ErrUnsupported
	}
	s.link.Cut = true
	return s.rig.set(s.link)
}

func (s realServers) tally() (Tally, error) {
	requests, err := s.rig.requests()
	return Tally{Requests: requests}, err
}

// etcdCalls counts the calls to etcd as the pool sends them, since a real etcd
// keeps no log of them. Its counts replace the servers' own.
type etcdCalls struct {
	fleetServers

	mu     sync.Mutex
	counts map[string]int
}

// count is a grpc.UnaryClientInterceptor.
func (e *etcdCalls) count(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	e.mu.Lock()
	e.counts["etcd "+path.Base(method)]++
	e.mu.Unlock()
	return invoke(ctx, method, req, reply, conn, options...)
}

func (e *etcdCalls) tally() (Tally, error) {
	tally, err := e.fleetServers.tally()
	requests := map[string]int{}
	maps.Copy(requests, tally.Requests)
	maps.DeleteFunc(requests, func(kind string, _ int) bool { return strings.HasPrefix(kind, "etcd ") })
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.Copy(requests, e.counts)
	tally.Requests = requests
	return tally, err
}
