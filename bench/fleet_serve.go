package main

import (
	"runtime/debug"
	"time"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
)

const standInCommand = "stand-in"

// StandIns is the child's side of the control API of a process of stand-ins.
// The parent makes one call at a time, and Start first.
type StandIns struct{ fleet *standin.Fleet }

// Action is something that happens to a stand-in.
type Action int

// The actions are those of standin.Cluster.
const (
	Cut Action = iota
	Restart
	Silence
	Recover
)

var actions = map[Action]func(*standin.Cluster){
	Cut: (*standin.Cluster).Cut, Restart: (*standin.Cluster).Restart,
	Silence: (*standin.Cluster).Silence, Recover: (*standin.Cluster).Recover,
}

// Order applies an action to the first Count clusters of a process.
type Order struct {
	Action Action
	Count  int
}

// Tally is what servers have seen and spent so far.
type Tally struct {
	// Requests are by kind.
	Requests map[string]int
	// Clusters and CPU, in seconds, are known only of stand-ins.
	Clusters []standin.Use
	CPU      float64
}

func serveStandIns() error {
	debug.SetGCPercent(200) // They share the CPUs with what is measured.
	return serveParent(&StandIns{})
}

// Start starts the clusters.
func (s *StandIns) Start(options standin.Options, out *[]standin.Credentials) (err error) {
	if s.fleet, err = standin.Start(options); err != nil {
		return err
	}
	for _, c := range s.fleet.Clusters {
		*out = append(*out, c.Credentials)
	}
	return nil
}

// SetRTT sets the delay.
func (s *StandIns) SetRTT(rtt time.Duration, _ *struct{}) error { //nolint:unparam // net/rpc needs the error.
	s.fleet.SetRTT(rtt)
	return nil
}

// Apply carries out an order.
func (s *StandIns) Apply(order Order, _ *struct{}) error { //nolint:unparam // net/rpc needs the error.
	for _, c := range s.fleet.Clusters[:order.Count] {
		actions[order.Action](c)
	}
	return nil
}

// Tally returns the counts so far.
func (s *StandIns) Tally(_ struct{}, out *Tally) error { //nolint:unparam // net/rpc needs the error.
	*out = Tally{Requests: s.fleet.Requests(), CPU: cpuSeconds()}
	for _, c := range s.fleet.Clusters {
		out.Clusters = append(out.Clusters, c.Use())
	}
	return nil
}
