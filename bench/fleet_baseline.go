package main

import (
	"context"
	"errors"
	"runtime"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
)

// baselineClusters is how many the baseline connects at once, which fills the CPUs.
const baselineClusters = 64

// baseline times each cluster's seven handshakes and nothing else. The servers
// must have no delay yet.
func (f *fleet) baseline(ctx context.Context, clusters []standin.Credentials) error {
	type attempt struct {
		credentials standin.Credentials
		client      *standin.BareClient
		closeAll    func()
	}
	attempts := make([]*attempt, len(clusters))
	for i, c := range clusters {
		attempts[i] = &attempt{credentials: c, closeAll: func() {}}
	}
	if err := each(attempts, runtime.GOMAXPROCS(0), func(a *attempt) (err error) {
		a.client, err = standin.NewBareClient(a.credentials)
		return err
	}); err != nil {
		return err
	}
	defer func() {
		for _, a := range attempts {
			a.closeAll()
		}
	}()
	pause(ctx, settle)

	return f.runPhase(ctx, phase{name: "baseline", run: func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, fleetPatience)
		defer cancel()
		m, err1 := f.startMeter("baseline")
		err2 := each(attempts, baselineClusters, func(a *attempt) (err error) {
			a.closeAll, err = a.client.Connect(ctx)
			return err
		})
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		m.stopClock()
		_, err := m.record(float64(len(attempts)))
		return err
	}})
}
